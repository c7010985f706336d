"""The device memory that an engine asks for."""

from trtkit.runtime.loading import LoadedEngine


def context_memory(engine: LoadedEngine) -> int:
    """The bytes that each execution context needs for activations and scratch space."""
    name = "device_memory_size_v2" if hasattr(engine.native, "device_memory_size_v2") else "device_memory_size"
    with engine.device.active():
        return int(getattr(engine.native, name))
