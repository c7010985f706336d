"""Arrays that stay on disk: `.npy` and `.npz` files, and a temporary file for data that can be read only once."""

import io
import math
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.files import DAMAGED_ARRAY
from trtkit.core.shapes import Dims

MAX_SPOOL_BYTES = 64 << 30


@dataclass(frozen=True)
class DiskArray:
    """A C-ordered array within a file. It is read, not mapped: mapped pages would add up in the resident memory."""

    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: Dims

    def read(self, item: int, out: Array, pieces: int = 1) -> None:
        """Fill the contiguous `out` with that many equal pieces, from the nth."""
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + item * out.nbytes // pieces)
                size = file.readinto(out.reshape(-1).view(np.uint8).data)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from error
        if size != out.nbytes:
            raise InputError(f"{self.path} changed while it was being read. Run the command again.")


class Spool:
    """A temporary file, made on first use and removed with this object."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._size = 0

    def keep(self, array: Array) -> DiskArray:
        # The bytes are copied only once they are known to be within the limit.
        return self.append(map(np.ndarray.tobytes, [array]), array.dtype, array.shape)

    def append(self, blocks: Iterable[bytes], dtype: np.dtype[Any], shape: Dims) -> DiskArray:
        offset = self._size
        if offset + math.prod(shape) * dtype.itemsize > MAX_SPOOL_BYTES:
            raise InputError(f"The data is over the limit of {MAX_SPOOL_BYTES >> 30} GiB. Give fewer samples.")
        try:
            if self._path is None:
                self._path = Path(tempfile.mkdtemp(prefix="trtkit-"), "samples")
                weakref.finalize(self, shutil.rmtree, self._path.parent, ignore_errors=True)
            with self._path.open("ab") as file:
                self._size += sum(map(file.write, blocks))
        except OSError as error:
            raise TrtkitError(
                f"Cannot keep the data in a temporary file: {error.strerror}. Point TMPDIR at a disk with more room."
            ) from error
        return DiskArray(self._path, offset, dtype, shape)


def open_arrays(path: Path, spool: Spool) -> DiskArray | dict[str, DiskArray]:
    """The array in a `.npy` file, or the named arrays in a `.npz` file."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            if not is_zip:
                return _open_npy(file, path.stat().st_size, spool, path)
            arrays = {}
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    with archive.open(member) as stream:
                        arrays[member.filename.removesuffix(".npy")] = _open_npy(stream, member.file_size, spool, None)
            return arrays
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except DAMAGED_ARRAY as error:
        raise InputError(f"Cannot use {path}: {error}. Write it with numpy.save or numpy.savez.") from error


def _open_npy(file: IO[bytes], size: int, spool: Spool, path: Path | None) -> DiskArray:
    npy: Any = np.lib.format
    magic = file.read(npy.MAGIC_LEN)
    if not magic.startswith(npy.MAGIC_PREFIX):
        raise ValueError("it is not in numpy's format")
    old = npy.read_magic(io.BytesIO(magic)) == (1, 0)
    shape, fortran, dtype = npy.read_array_header_1_0(file) if old else npy.read_array_header_2_0(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"it holds {'pickled objects' if dtype.hasobject else dtype}, not plain numbers")
    needed = math.prod(shape) * dtype.itemsize
    if min(shape, default=0) < 0 or file.tell() + needed > size:
        raise ValueError("it is cut short")
    if fortran:
        return spool.keep(np.frombuffer(file.read(needed), dtype).reshape(shape, order="F"))
    if path is None:
        return spool.append(iter(lambda: file.read(1 << 20), b""), dtype, shape)
    return DiskArray(path, file.tell(), dtype, shape)
