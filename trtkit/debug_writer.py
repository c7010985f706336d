"""A debug listener that writes each tensor to disk as it arrives."""

import shlex
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.names import suggest
from trtkit.core.serialization import to_json
from trtkit.data.tensor_files import encoding
from trtkit.data.tensor_files.encoding import SUFFIXES, FileFormat
from trtkit.data.tensor_files.folder import file_stem, older_dump, write_inputs
from trtkit.data.tensor_files.summary import FILE_KEYS, FORMAT, INPUTS, SUMMARY, VERSION, DumpedTensor, describe
from trtkit.runtime.callbacks import Guard
from trtkit.runtime.dtypes import numpy_type
from trtkit.runtime.inference.debug_tensors import copy_tensor, listen, make_listener

HOW_TO_MARK = "Build it again with `trtkit build --debug-tensor GLOB` or `--debug-unfused`"
_ASSIGNED: dict[str, FileFormat] = {".npy": "npy", ".str": "text", ".txt": "text"}
# Often enough to outlast a crash of the process, and not for each tensor, which would take quadratic time.
_SECONDS_BETWEEN_SUMMARIES = 1.0


class DebugWriter:
    """Writes tensors and `tensor_summary.json` into a folder, replacing trtkit's previous dump there.

        with DebugWriter("dump") as writer:
            writer.attach(context)
            context.execute_async_v3(stream)

    `formats` holds any of `npy`, `raw` and `text`; with none, only the summary is written. `assigned` gives tensors a
    file of their own as well, which is `npy` or text if its name ends in `.npy` or `.txt`, and raw otherwise.
    `metadata` goes into the summary. TensorRT swallows exceptions, so one from a callback is raised by `close`.
    """

    def __init__(
        self,
        folder: PathLike,
        *,
        formats: Iterable[str] = ("npy",),
        assigned: Mapping[str, PathLike] | None = None,
        engine_name: str = "",
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        self.folder = Path(folder)
        self.tensors: list[DumpedTensor] = []
        self._formats = check_formats(formats)
        self._assigned = {name: Path(path) for name, path in (assigned or {}).items()}
        targets = [path.resolve() for path in (*self._assigned.values(), self.folder / SUMMARY, self.folder / INPUTS)]
        if len(set(targets)) < len(targets):
            raise InputError("An assigned file is already taken by another tensor or by the summary. Choose another.")
        self._metadata = {
            "title": "Tensor Summary Report",
            "time_generated": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "engine_name": engine_name,
            "command_line": shlex.join(sys.argv),
            **(metadata or {}),
        }
        self._older = older_dump(self.folder)
        self._saved_at: float | None = None
        self._closed = False
        self._listeners: list[Any] = []
        self._guard = Guard()
        self._process = self._guard.wrap(self._copy_and_write, on_failure=False)

    def attach(self, context: Any) -> None:
        """Listen to an `IExecutionContext`, with all its debug tensors on. The writer must outlive its last run."""
        self._listeners.append(listen(context, self.process_debug_tensor))

    def listener(self, trt: Any) -> Any:
        """Return this writer as an `IDebugListener` of the module `trt`, for `set_debug_listener`."""
        self._listeners.append(make_listener(trt, self.process_debug_tensor))
        return self._listeners[-1]

    def process_debug_tensor(self, addr: int, location: Any, type: Any, shape: Any, name: str, stream: int) -> bool:
        """Write a tensor for TensorRT. It never raises, and does nothing after a failure or once closed."""
        return not self._closed and bool(self._process(addr, location, type, shape, name, stream))

    def _copy_and_write(self, address: int, location: Any, data_type: Any, dims: Any, name: str, stream: int) -> bool:
        dtype, shape = numpy_type(data_type), tuple(dims)
        data = copy_tensor(int(address), location.name == "HOST", dtype, shape, int(stream))
        self._write(name, encoding.from_bytes(data, dtype, shape), data)
        return True

    def write(self, name: str, array: ArrayLike) -> None:
        """Add a tensor that is already in numpy, such as an output."""
        array = np.asarray(array)
        if not encoding.is_numeric(array.dtype):
            raise InputError(f"'{name}' holds {array.dtype}, and only numbers can be dumped.")
        self._write(name, array, None)

    def write_inputs(self, feed: Mapping[str, ArrayLike]) -> None:
        """Keep the inputs with the dump, so that `compare` can run its other side on them."""
        self._begin()
        write_inputs(self.folder, {name: np.asarray(array) for name, array in feed.items()})
        self._metadata["inputs"] = INPUTS

    def _write(self, name: str, array: Array, data: Array | None) -> None:
        self._begin()
        values = encoding.widen(array)

        def save(path: Path, kind: FileFormat) -> None:
            with files.atomic(path) as file:
                if kind == "npy":
                    np.save(file, values)
                elif kind == "text":
                    encoding.write_text(file, values)
                else:
                    file.write((encoding.to_bytes(array) if data is None else data).data)

        stem = file_stem(len(self.tensors), name)
        widened = "" if values is array else "_to_float" if values.dtype.kind == "f" else "_to_int8"
        own = {kind: f"{stem}{widened if kind == 'npy' else ''}{SUFFIXES[kind]}" for kind in self._formats}
        written = {FILE_KEYS[kind]: file_name for kind, file_name in own.items()}
        try:
            for kind, file_name in own.items():
                save(self.folder / file_name, kind)
            if target := self._assigned.get(name):
                save(target, _ASSIGNED.get(target.suffix.lower(), "raw"))
                written["assigned"] = str(target)
            entry = DumpedTensor(name, array.shape, encoding.type_name(array.dtype), describe(values), written)
        except BaseException:
            # The next dump could not tell that a file missing from the summary is ours.
            for file_name in own.values():
                with suppress(OSError):
                    (self.folder / file_name).unlink()
            raise
        self.tensors.append(entry)
        if time.monotonic() - (self._saved_at or 0) > _SECONDS_BETWEEN_SUMMARIES:
            self._save_summary(complete=False)

    def _begin(self) -> None:
        """Remove the older dump at the first write, so that it stays until there is something to replace it."""
        if self._closed:
            raise TrtkitError("This DebugWriter has been closed.")
        if self._saved_at is None:
            try:
                for path in self._older:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise TrtkitError(f"Cannot remove the older dump's {error.filename}: {error.strerror}.") from error
            self._older = []
            self._save_summary(complete=False)

    def _save_summary(self, complete: bool, error: str | None = None) -> None:
        metadata = {**self._metadata, "complete": complete, "error": error}
        summary = {"format": FORMAT, "version": VERSION, "metadata": metadata, "tensors": self.tensors}
        files.write(self.folder / SUMMARY, to_json(summary))
        self._saved_at = time.monotonic()

    def close(self) -> None:
        """Finish the summary. Raises what went wrong in a callback, or that an expected tensor never came."""
        if self._closed:
            return
        try:
            self._guard.check()
            seen = dict.fromkeys(tensor.name for tensor in self.tensors)
            if not seen:
                raise InputError(
                    f"No debug tensor arrived: the engine did not run, or has none marked. {HOW_TO_MARK}, "
                    "or call mark_debug on the network's tensors."
                )
            for name in self._assigned:
                if name not in seen:
                    raise InputError(f"No tensor '{name}' arrived for its assigned file. {suggest(name, seen)}")
        except BaseException as error:
            self._abandon(error)
            raise
        self._closed = True
        self._save_summary(complete=True)

    def _abandon(self, error: BaseException) -> None:
        if not self._closed and not self._older:
            with suppress(TrtkitError):  # a full disk must not hide the first error
                self._save_summary(complete=False, error=str(error) or type(error).__name__)
        self._closed = True

    def __enter__(self) -> "DebugWriter":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._abandon(error)


def check_formats(formats: Iterable[str]) -> list[FileFormat]:
    """Return the named formats in a fixed order, and fail on an unknown one."""
    wanted = [formats] if isinstance(formats, str) else list(formats)
    for name in wanted:
        if name not in SUFFIXES:
            raise InputError(f"'{name}' is not a format. Choose from {', '.join(SUFFIXES)}.")
    return [kind for kind in SUFFIXES if kind in wanted]
