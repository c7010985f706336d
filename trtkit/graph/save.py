"""Writing a model, to keep or for TensorRT's parser."""

import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import onnx_ir as ir

from trtkit.core import files, scratch
from trtkit.graph.weights import data_files, initializers, is_big, reference

# Protobuf stops at 2 GiB, and the graph needs some of that.
_FILE_LIMIT = (1 << 31) - (1 << 26)
# Serialising in memory holds two more copies of the weights.
_MEMORY_LIMIT = 1 << 29
_ALIGNMENT = 64  # of each weight in a data file: a cache line, so that mapped arrays are aligned


def save_model(model: ir.Model, path: files.PathLike, limit: int = _FILE_LIMIT) -> None:
    """Write atomically. Weights that were external, or that pass `limit` bytes, go into `<path>.data`."""
    if _is_external(model, limit):
        _save_with_data(model, Path(path))
    else:
        files.write(path, _to_bytes(model))


@contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | Path]:
    """Yield the model as bytes or, if it is large or has external weights, as a file that lasts for the block."""
    if not _is_external(model, _MEMORY_LIMIT):
        yield _to_bytes(model)
        return
    with scratch.temporary() as folder:
        path = Path(folder, "model.onnx")
        _save_with_data(model, path)
        yield path


def _to_bytes(model: ir.Model) -> bytes:
    data: bytes = ir.serde.serialize_model(model).SerializeToString()
    return data


def _is_external(model: ir.Model, limit: int) -> bool:
    size = sum(tensor.nbytes for _, tensor in initializers(model) if is_big(tensor))
    return size > (0 if data_files(model) else limit)


def _save_with_data(model: ir.Model, path: Path) -> None:
    model = model.clone()
    data_path = _data_path(model, path)
    # Neither file replaces an older one until both are written.
    with files.atomic(path) as graph_file, files.atomic(data_path) as data_file:
        for value, tensor in initializers(model):
            if is_big(tensor):
                data_file.write(bytes(-data_file.tell() % _ALIGNMENT))
                value.const_value = reference(tensor, data_path.name, data_file.tell())
                data_file.write(tensor.tobytes())
        graph_file.write(_to_bytes(model))
        graph_file.flush()
    # Readers look for the weights beside the name that they were given, which may be a link in another folder.
    if not os.path.lexists(nearby := path.with_name(data_path.name)):
        with suppress(OSError):
            nearby.symlink_to(os.path.relpath(data_path, path.parent.resolve()))


def _data_path(model: ir.Model, path: Path) -> Path:
    """Return a name that replaces none of the model's own weights, and means no other file beside `path`."""
    numbered = (f".{count}.data" for count in itertools.count(2))
    candidates = (files.sidecar(path, suffix) for suffix in itertools.chain([".data"], numbered))
    return next(
        each
        for each in candidates
        if each.resolve() not in data_files(model)
        and (not (nearby := path.with_name(each.name)).exists() or nearby.resolve() == each.resolve())
    )
