"""Arrays that stay on disk: `.npy` and `.npz` files, and a temporary file for data that can be read only once."""

import io
import math
import weakref
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from trtkit.core import scratch
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.files import DAMAGED_ARRAY, reading
from trtkit.core.shapes import Dims

MAX_SPOOL_BYTES = 64 << 30  # so that an endless iterable of large arrays stops filling the disk
_BLOCK_BYTES = 64 << 20  # bounds the memory that copying an array takes


@dataclass(frozen=True)
class DiskArray:
    """A C-ordered array within a file. It is read, not mapped: mapped pages would add up in the resident memory."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: Dims

    def read(self, item: int, out: Array, pieces: int = 1) -> None:
        """Fill the contiguous `out` with that many equal pieces, from the nth."""
        with reading(self.path) as file:
            file.seek(self.offset + item * out.nbytes // pieces)
            size = file.readinto(out.reshape(-1).view(np.uint8).data)
        if size != out.nbytes:
            raise InputError(f"{self.path} changed while it was being read. Run the command again.")

    def load(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self.read(0, array)
        return array


class Spool:
    """A temporary file, made on first use and removed with this object."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._size = 0

    def keep(self, array: Array) -> DiskArray:
        """Store an array a few rows at a time, so that no second copy is held, and only if it is within the limit."""
        rows = np.atleast_1d(array)
        step = max(1, _BLOCK_BYTES * len(rows) // max(1, rows.nbytes))
        blocks = (rows[start : start + step].tobytes() for start in range(0, len(rows), step))
        return self.append(blocks, array.dtype, array.shape)

    def require_room(self, size: int) -> None:
        if self._size + size > MAX_SPOOL_BYTES:
            raise InputError(f"The data is over the limit of {MAX_SPOOL_BYTES >> 30} GiB. Give fewer samples.")

    def append(self, blocks: Iterable[bytes], dtype: np.dtype[Any], shape: Dims) -> DiskArray:
        offset = self._size
        self.require_room(math.prod(shape) * dtype.itemsize)
        try:
            if self._path is None:
                self._path = scratch.new_folder() / "samples"
                weakref.finalize(self, scratch.remove, self._path.parent)
            with self._path.open("ab") as file:
                self._size += sum(map(file.write, blocks))
        except OSError as error:
            raise TrtkitError(
                f"Cannot keep the data in a temporary file: {error.strerror}. Point TMPDIR at a disk with more room."
            ) from error
        return DiskArray(self._path, offset, dtype, shape)


def open_arrays(path: Path, spool: Spool, names: Collection[str]) -> DiskArray | dict[str, DiskArray | None]:
    """Open the array in a `.npy` file, or the arrays in a `.npz` file. Any not among `names` is left unread."""
    try:
        with reading(path) as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            if is_zip:
                with zipfile.ZipFile(file) as archive:
                    return _open_npz(archive, spool, names)
            header = _read_header(file, path.stat().st_size, "it")
            return _reordered(DiskArray(path, file.tell(), header.dtype, header.shape), header, spool)
    except DAMAGED_ARRAY as error:
        raise InputError(f"Cannot use {path}: {error}. Write it with numpy.save or numpy.savez.") from error


def _open_npz(archive: zipfile.ZipFile, spool: Spool, names: Collection[str]) -> dict[str, DiskArray | None]:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    wanted = [name for name in members if name in names or list(members) == ["arr_0"]]
    spool.require_room(sum(members[name].file_size for name in wanted))
    arrays: dict[str, DiskArray | None] = dict.fromkeys(members)
    for name in wanted:
        with archive.open(members[name]) as stream:
            header = _read_header(stream, members[name].file_size, f"its '{name}'")
            spool.require_room(header.size * (2 if header.fortran else 1))
            stored = spool.append(iter(partial(stream.read, 1 << 20), b""), header.dtype, header.shape)
            arrays[name] = _reordered(stored, header, spool)
    return arrays


class _Header(NamedTuple):
    shape: Dims
    fortran: bool
    dtype: np.dtype[Any]

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _read_header(file: IO[bytes], size: int, subject: str) -> _Header:
    npy: Any = np.lib.format
    magic = file.read(npy.MAGIC_LEN)
    if not magic.startswith(npy.MAGIC_PREFIX):
        raise ValueError(f"{subject} is not in numpy's format")
    old = npy.read_magic(io.BytesIO(magic)) == (1, 0)
    header = _Header(*(npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)))
    if header.dtype.kind not in "biuf":
        held = "pickled objects" if header.dtype.hasobject else header.dtype
        raise ValueError(f"{subject} holds {held}, not plain numbers")
    if min(header.shape, default=0) < 0 or file.tell() + header.size > size:
        raise ValueError(f"{subject} is cut short")
    return header


def _reordered(stored: DiskArray, header: _Header, spool: Spool) -> DiskArray:
    """Return the array in C order. One in Fortran order has no sample in one piece, so it is copied."""
    if not (header.fortran and header.size):
        return stored
    spool.require_room(header.size)
    return spool.keep(np.memmap(stored.path, stored.dtype, "r", stored.offset, stored.shape, "F"))
