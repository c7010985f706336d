"""Making an execution context, with the device memory that it asks for."""

from typing import Any

from trtkit.core.errors import TrtkitError
from trtkit.runtime.inference.loading import LoadedEngine
from trtkit.runtime.log import cause, collect_errors


def context_memory(engine: LoadedEngine) -> int:
    """Return the bytes that each execution context needs for activations and scratch space."""
    name = "device_memory_size_v2" if hasattr(engine.native, "device_memory_size_v2") else "device_memory_size"
    with engine.device.active():
        return int(getattr(engine.native, name))


def eager_config(engine: LoadedEngine) -> Any:
    """Return RTX's settings for running specialized kernels from the first call, or None on other backends.

    By default a fallback kernel runs while the right one compiles (see the docstring of RTX's
    DynamicShapesKernelSpecializationStrategy). A check would judge that kernel, and a CUDA graph keep it for good.
    """
    if engine.backend.can.runtime_cache:
        jit = engine.native.create_runtime_config()
        strategies = engine.backend.trt.DynamicShapesKernelSpecializationStrategy
        jit.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return jit
    return None


def create_context(engine: LoadedEngine, jit: Any = None) -> tuple[Any, int]:
    """Create a context. Return it with the memory that the caller must free after it, or 0 if it has its own."""
    jit, scratch = jit or eager_config(engine), 0
    with collect_errors() as errors:
        context = engine.native.create_execution_context(*([jit] if jit else []))
        # Only this refusal tells that an engine was built with BuilderFlag.REQUIRE_USER_ALLOCATION.
        if engine.backend.can.runtime_cache and context is None and any("USER_MANAGED" in error for error in errors):
            errors.clear()
            strategies = engine.backend.trt.ExecutionContextAllocationStrategy
            jit.set_execution_context_allocation_strategy(strategies.USER_MANAGED)
            if (context := engine.native.create_execution_context(jit)) is not None:
                scratch = engine.device.allocate(size := context_memory(engine))
                context.set_device_memory(scratch, size)
            jit.set_execution_context_allocation_strategy(strategies.STATIC)  # the settings may be used again
    if context is None:
        raise TrtkitError(f"{engine.backend} cannot run this engine on {engine.gpu}: {cause(errors)}.")
    return context, scratch
