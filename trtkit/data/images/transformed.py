"""A folder of pictures as the samples of one input, through the user's own function."""

import logging
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import suggest
from trtkit.core.scripts import users_code
from trtkit.core.shapes import TensorSpec, show
from trtkit.data.arrays.feeds import as_numbers
from trtkit.data.images.folder import PictureFiles
from trtkit.data.images.picture import open_picture
from trtkit.data.samples import batch_inputs, dtype_of, is_float, repeat_to
from trtkit.spec.transforms import describe_transform

log = logging.getLogger(__name__)

# Loaders run a transform in several processes, so it need not expect several threads.
_turn = threading.Lock()


class TransformedPictures(PictureFiles):
    """Pictures through a function, from Pillow's RGB picture to a tensor of one shape or a mapping with one."""

    def __init__(self, source: Path, transform: Callable[[Any], Any], spec: TensorSpec) -> None:
        super().__init__(source)
        self._transform, self._spec = transform, spec
        # Three axes may be one picture, with its channels first.
        self.batched = bool(batch_inputs([spec])) and (len(spec.shape) != 3 or spec.shape[0] != 3)
        first = self._tensor(0)
        self.shape = first.shape
        if not np.array_equal(first, self._tensor(0), equal_nan=is_float(first.dtype)):
            log.warning("The preprocessing is random, so no result will repeat. Give the one for evaluation.")
        if first.dtype == np.uint8 and is_float(dtype_of(spec)):
            log.warning("The preprocessing gives uint8 for '%s'. It is used with no normalisation.", spec.name)

    def fill(self, index: int, out: Array) -> None:
        """Write the function's tensor. There is no placement, since only the function knows where the picture went."""
        array, label = self._tensor(index), self.label(index)
        if array.shape != self.shape:
            raise InputError(
                f"The preprocessing gives {show(array.shape)} for {label}, and {show(self.shape)} for "
                f"{self.label(0)}. Make it resize every picture to one size."
            )
        values = repeat_to(array, out.shape, label)
        with np.errstate(invalid="ignore", over="ignore"):
            out[...] = values
        if not (np.isfinite(out).all() if is_float(out.dtype) else np.array_equal(out, values)):
            raise InputError(f"The preprocessing gives values for {label} that the {out.dtype} input cannot hold.")

    def describe(self) -> str:
        return describe_transform(self._transform)

    def _tensor(self, index: int) -> Array:
        """Return what the function makes of a picture, as a batch of one."""
        picture, label, spec = open_picture(self._paths[index], "RGB"), self.label(index), self._spec
        with _turn, users_code():
            try:
                result = self._transform(picture)
            except TrtkitError:
                raise
            except (Exception, SystemExit) as error:
                raise TrtkitError(f"The preprocessing failed on {label}: {type(error).__name__}: {error}") from error
            if isinstance(result, Mapping) and spec.name not in result:
                raise InputError(f"The preprocessing gives nothing for '{spec.name}'. {suggest(spec.name, result)}")
            result = result[spec.name] if isinstance(result, Mapping) else result
            given = as_numbers(result, f"the preprocessing of {label}").copy()  # it may use its buffer again
        wanted = (1, *spec.shape[1:]) if self.batched else spec.shape
        array = given[np.newaxis] if given.ndim == len(wanted) - 1 else given
        if array.ndim != len(wanted) or any(a not in (-1, b) for a, b in zip(wanted, array.shape, strict=True)):
            raise InputError(
                f"The preprocessing gives {show(given.shape)} for {label}, but the input '{spec.name}' is "
                f"{show(spec.shape)}. Check its size, and whether the channels come first."
            )
        return array
