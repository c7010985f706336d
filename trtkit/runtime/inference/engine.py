"""The public way to run an engine."""

import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from trtkit.core.errors import TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.shapes import ShapeProfile, TensorSpec
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.runtime.inference.session import Session
from trtkit.spec.options import BackendName, BuilderOptions


class Engine:
    """An engine on a GPU, from a file or from its bytes.

    It runs in the GPU's primary context, so it can be used beside torch. Calls from several threads take turns, unless
    each has its own `context`. With `cuda_graph`, a call whose shapes and addresses have come before is replayed as a
    CUDA graph. That is the default unless there are `plugins`, whose work on the host a replay would skip.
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
        cuda_graph: bool | None = None,
    ) -> None:
        graph = not plugins if cuda_graph is None else cuda_graph
        self._open(load_engine(source, BuilderOptions(backend=backend, device=device, plugins=plugins)), device, graph)

    def _open(self, loaded: LoadedEngine, device: int, cuda_graph: bool) -> None:
        self.inputs, self.outputs, self.profiles = loaded.inputs, loaded.outputs, loaded.profiles
        self._loaded, self._settings, self._lock = loaded, (device, cuda_graph), threading.Lock()
        with loaded.device.active():
            self._session = Session(loaded, device, cuda_graph)
        # This also runs at exit, while CUDA is still there.
        self._close = weakref.finalize(self, loaded.close_after, self._session.close)

    def infer(
        self, feed: Mapping[str, Any], *, outputs: Mapping[str, Any] | None = None, stream: object = None
    ) -> dict[str, Any]:
        """Run once, in a profile that covers the shapes of `feed`. No later call overwrites what is returned.

        Arrays give arrays. If any tensor is on the GPU, by DLPack or `__cuda_array_interface__`, it is used where it is
        and the results are `GpuTensor`s. `outputs` has tensors or arrays to write into, which are then returned.
        With a `stream`, results on the GPU are queued there and the call does not wait for them.
        """
        return self._infer(feed, outputs or {}, stream, to_host=False)

    def _infer(
        self, feed: Mapping[str, Any], outputs: Mapping[str, Any], stream: object, to_host: bool
    ) -> dict[str, Any]:
        with self._lock, self._loaded.device.active():
            self._require_open()
            return self._session.run(feed, outputs, stream, to_host)

    def context(self) -> "Engine":
        """Return another execution context of this engine, for another thread or stream. Close each separately."""
        other = object.__new__(type(self))
        with self._lock, self._loaded.device.active():
            self._require_open()
            other._open(self._loaded.for_another_context(), *self._settings)
        return other

    def _require_open(self) -> None:
        if not self._close.alive:
            raise TrtkitError("This engine has been closed.")

    def close(self) -> None:
        """Free the GPU's memory now, rather than when the object is collected."""
        with self._lock:
            self._close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
