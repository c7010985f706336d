"""The array types that every package passes around."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Arrays = Mapping[str, Array]
"""Tensors by name: a model's inputs, or what it computes."""


def peak(array: Array) -> float:
    """Return the largest finite magnitude."""
    largest = max(float(array.max(initial=0)), -float(array.min(initial=0)))
    return largest if np.isfinite(largest) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
