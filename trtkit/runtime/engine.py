"""The public way to run an engine."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import ArrayLike, NDArray

from trtkit.core.errors import TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.options import BackendName
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.runtime.execution import Execution
from trtkit.runtime.loading import load_engine


class Engine:
    """An engine on a GPU, from a file or from the bytes of a plan.

    It runs in the GPU's primary context, so it can be used beside torch. Calls from several threads take turns.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[ShapeProfile, ...]

    def __init__(
        self,
        source: PathLike | bytes,
        *,
        backend: BackendName = "auto",
        device: int = 0,
        plugins: Sequence[PathLike] = (),
    ) -> None:
        loaded = load_engine(source, backend, device, plugins)
        self.inputs, self.outputs, self.profiles = loaded.inputs, loaded.outputs, loaded.profiles
        with loaded.device.active():
            self._execution = Execution(loaded)
        self._lock = threading.Lock()
        # This also runs at exit, while CUDA is still there.
        self._close = weakref.finalize(self, _release, self._execution)

    def infer(self, feed: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Run once, in a profile that covers the shapes of `feed`. The arrays returned are the caller's."""
        execution = self._execution
        with self._lock, execution.device.active():
            if not self._close.alive:
                raise TrtkitError("This engine has been closed.")
            execution.choose_profile(feed)
            execution.bind(feed)
            execution.upload()
            execution.enqueue()
            execution.download()
            return execution.results()

    def close(self) -> None:
        """Free the GPU's memory now, rather than when the object is collected."""
        with self._lock:
            self._close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _release(execution: Execution) -> None:
    try:
        with execution.device.active():
            execution.close()
    finally:
        execution.engine.close()
