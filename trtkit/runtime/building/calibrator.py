"""TensorRT's own INT8 calibrator, which 8.6 and 10 have."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import numpy as np

from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.runtime.backend import Backend
from trtkit.runtime.callbacks import Guard, implement
from trtkit.runtime.cuda.contexts import open_device
from trtkit.runtime.cuda.device import Device, current_device
from trtkit.runtime.dtypes import spec_of

Algorithm = Literal["entropy2", "entropy", "minmax"]

# The base class, and what a cache's header calls it.
_ALGORITHMS = {
    "entropy2": ("IInt8EntropyCalibrator2", "EntropyCalibration2"),
    "entropy": ("IInt8EntropyCalibrator", "EntropyCalibration"),
    "minmax": ("IInt8MinMaxCalibrator", "MinMaxCalibration"),
}


def require_calibrator(backend: Backend) -> None:
    backend.require(
        backend.can.native_calibrator,
        "a calibrator of its own (--calibrator native)",
        "Use the default, --calibrator explicit, which trtkit.build and trtkit.quantize do on every version",
    )


def cache_header(backend: Backend, algorithm: Algorithm) -> str:
    """Return the first line of a calibration cache for this TensorRT, which may refuse a cache with another."""
    major, minor, patch = map(int, backend.version.split(".")[:3])
    return f"TRT-{major * (1000 if major < 10 else 10000) + minor * 100 + patch}-{_ALGORITHMS[algorithm][1]}"


def network_inputs(network: Any) -> list[TensorSpec]:
    """Return the inputs of a network, and fail if the native calibrator cannot feed them."""
    tensors = [network.get_input(index) for index in range(network.num_inputs)]
    if not tensors:
        raise InputError("The network has no inputs. Parse the model before attaching the calibrator.")
    for tensor in tensors:
        if tensor.is_shape_tensor:
            raise UnsupportedError(
                f"Input '{tensor.name}' holds a shape, which the native calibrator cannot feed. "
                "Use the default, --calibrator explicit."
            )
    return list(map(spec_of, tensors))


def tensor_names(network: Any) -> set[str]:
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    tensors = [layer.get_output(index) for layer in layers for index in range(layer.num_outputs)]
    return {tensor.name for tensor in (*tensors, *map(network.get_input, range(network.num_inputs)))}


def optimum_shapes(network: Any, profile: Any) -> dict[str, Dims]:
    """Return the shape of every input, from one of TensorRT's optimization profiles where it is dynamic."""
    shapes = {}
    for spec in network_inputs(network):
        if -1 not in spec.shape:
            shapes[spec.name] = spec.shape
        elif profile is not None and (ranges := profile.get_shape(spec.name)):
            shapes[spec.name] = tuple(ranges[1])
        else:
            raise InputError(
                f"Input '{spec.name}' is {show(spec.shape)}. Pass attach() the optimization profile that sizes it."
            )
    return shapes


class _Buffers:
    """Device memory for one feed, made in the first callback, when the builder's context is sure to be current."""

    def __init__(self, device: int | None, cleanup: ExitStack) -> None:
        self._index, self._cleanup = device, cleanup
        self._device: Device | None = None
        self._stream = 0
        self._pointers: dict[str, int] = {}

    def upload(self, feed: Arrays) -> dict[str, int]:
        if self._device is None:
            self._device = current_device() if self._index is None else open_device(self._index, "Calibrating")
            with self._device.active():
                self._stream = self._device.create_stream()
            self._cleanup.callback(self._free, self._device)
        with self._device.active():
            for name, array in feed.items():
                if name not in self._pointers:
                    self._pointers[name] = self._device.allocate(array.nbytes)
                self._device.upload(self._pointers[name], array, self._stream)
            self._device.synchronize(self._stream)  # TensorRT reads on a stream of its own
        return self._pointers

    def _free(self, device: Device) -> None:
        with device.active():
            for pointer in self._pointers.values():
                device.free(pointer)
            device.free_stream(self._stream)


@contextmanager
def calibrating(
    backend: Backend,
    builder: Any,
    network: Any,
    config: Any,
    *,
    algorithm: Algorithm,
    shapes: Mapping[str, Dims],
    feeds: Iterator[Arrays],
    cache: str | None,
    on_cache: Callable[[str], None],
    device: int | None,
) -> Iterator[None]:
    """Attach a calibrator for the build inside the block.

    Every feed has exactly `shapes`, which must be the optimum of the build's first profile. `on_cache` is called at the
    end of the block, and only if TensorRT calibrated and nothing failed. With no `device`, buffers go into the context
    that the builder runs in, which need not be a primary one.
    """
    require_calibrator(backend)
    inputs = network_inputs(network)
    if dynamic := [spec.name for spec in inputs if -1 in spec.shape]:
        # 8.6 reads out of bounds when this differs from the build's own optimum.
        profile = builder.create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, shapes[name], shapes[name], shapes[name])
        if not config.set_calibration_profile(profile):
            raise TrtkitError(f"{backend} refused to calibrate at these shapes: {dict(shapes)}.")
    guard = Guard()
    written: list[bytes] = []
    with ExitStack() as cleanup:
        buffers = _Buffers(device, cleanup)

        def get_batch(names: list[str]) -> list[int] | None:
            feed = next(feeds, None)
            if feed is None:
                return None
            # 8.6 has made INT64 inputs INT32.
            pointers = buffers.upload({spec.name: np.ascontiguousarray(feed[spec.name], spec.dtype) for spec in inputs})
            return [pointers[name] for name in names]

        stored = None if cache is None else cache.encode()
        methods: dict[str, Callable[..., Any]] = {
            "get_batch_size": lambda: 1,  # the batch is part of the shapes
            "get_batch": guard.wrap(get_batch),
            "read_calibration_cache": lambda: stored,
            "write_calibration_cache": guard.wrap(lambda memory: written.append(bytes(memory))),
        }
        calibrator = implement(getattr(backend.trt, _ALGORITHMS[algorithm][0]), methods)
        config.set_flag(backend.trt.BuilderFlag.INT8)
        config.int8_calibrator = calibrator
        cleanup.callback(setattr, config, "int8_calibrator", None)
        with guard.watching():
            yield
    if written:
        on_cache(written[-1].decode(errors="replace"))
