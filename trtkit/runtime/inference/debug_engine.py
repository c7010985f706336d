"""Running an engine and handing over its debug tensors, one at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trtkit.core.files import PathLike
from trtkit.core.shapes import Dims
from trtkit.runtime.cuda.device import Bytes
from trtkit.runtime.dtypes import numpy_type
from trtkit.runtime.inference.debug_listener import copy_tensor, listen
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import load_engine
from trtkit.spec.build import built_with
from trtkit.spec.options import BuilderOptions

Sink = Callable[[str, np.dtype[Any], Dims, Callable[[], Bytes]], None]
"""Takes a tensor's name, type and shape, and a function that copies its bytes, valid until the sink returns."""


class DebugEngine:
    """An engine whose debug tensors arrive through the listener, or as outputs on TensorRT 8.6, which has none."""

    def __init__(self, path: PathLike, options: BuilderOptions) -> None:
        self.loaded = load_engine(path, options.backend, options.device, options.plugins)
        self._listener: Any = None
        with self.loaded.device.active():
            self._execution = Execution(self.loaded)

    def run(self, feed: Mapping[str, ArrayLike], sink: Sink) -> set[str]:
        """Run once, and return the names that the listener reported. The sink gets those, then the other outputs."""
        execution, record = self._execution, self.loaded.record
        heard: set[str] = set()

        def hand_over(name: str, address: int, on_host: bool, dtype: np.dtype[Any], shape: Dims, stream: int) -> None:
            sink(name, dtype, shape, lambda: copy_tensor(address, on_host, dtype, shape, stream))

        def process(address: int, location: Any, data_type: Any, shape: Any, name: str, stream: int) -> bool:
            heard.add(name)
            hand_over(name, address, location.name == "HOST", numpy_type(data_type), tuple(shape), stream)
            return True

        with execution.device.active():
            execution.choose_profile(feed)
            execution.bind(feed)
            if self.loaded.backend.can.debug_listener:
                unfused = record is None or built_with(record).options.debug_unfused
                self._listener = listen(execution.context, execution.guard.wrap(process, on_failure=False), unfused)
            execution.upload()
            with execution.guard.watching():
                execution.enqueue()
                execution.device.synchronize(execution.stream)
            # The record lists the marked tensors in the order of the graph, which the outputs are not in.
            for name in dict.fromkeys([*(record.debug_tensors if record else ()), *execution.outputs]):
                if name in execution.outputs and name not in heard:
                    out = execution.outputs[name]
                    address = out.host().ctypes.data if out.on_host and out.nbytes else out.pointer
                    hand_over(name, address, out.on_host, out.dtype, out.shape, execution.stream)
        return heard

    def close(self) -> None:
        try:
            with self.loaded.device.active():
                self._execution.close()
        finally:
            self.loaded.close()
