"""A pooling plugin with its own kernel. This file can be passed to `--plugin` as it is."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from trtkit.core.errors import InputError
from trtkit.runtime.plugins.base import Plugin, PluginTensor

_THREADS = 256


@functools.cache
def _ptx() -> str:
    return Path(__file__).with_suffix(".ptx").read_text(encoding="ascii")


@dataclass(frozen=True)
class MaxPoolPlugin(Plugin):
    """Pooling of NCHW tensors: the maximum, or with `pType` 1 the average, which does not count padding.

    Sizes are height first. `pads` has two values for both sides, or ONNX's four: top, left, bottom, right.
    """

    kernel_shape: tuple[int, int]
    strides: tuple[int, int]
    pads: tuple[int, ...]
    pType: int = 0

    dtypes = ("float32", "float16", "int8")

    def __post_init__(self) -> None:
        inside = all(0 <= pad < side for pad, side in zip(self.pads, self.kernel_shape * 2, strict=False))
        for name, valid, rule in (
            ("kernel_shape", len(self.kernel_shape) == 2 and min(self.kernel_shape) > 0, "two positive sizes"),
            ("strides", len(self.strides) == 2 and min(self.strides) > 0, "two positive sizes"),
            ("pads", len(self.pads) in (2, 4) and inside, "two or four sizes from 0 to less than the kernel"),
            ("pType", self.pType in (0, 1), "0 for the maximum or 1 for the average"),
        ):
            if not valid:
                raise InputError(f"The field '{name}' of MaxPoolPlugin must be {rule}, not {getattr(self, name)}.")

    @property
    def _all_pads(self) -> tuple[int, ...]:
        return (self.pads * 2)[:4]

    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> list[list[Any]]:
        if [len(shape) for shape in inputs] != [4]:
            raise InputError("MaxPoolPlugin takes one input with four axes.")
        batch, channels, *sizes = inputs[0]
        pads = self._all_pads
        out = [
            (size + pads[axis] + pads[axis + 2] - self.kernel_shape[axis]) // self.strides[axis] + 1
            for axis, size in enumerate(sizes)
        ]
        if any(isinstance(size, int) and size < 1 for size in out):
            raise InputError(f"The field 'kernel_shape' of MaxPoolPlugin, {self.kernel_shape}, exceeds its input.")
        return [[batch, channels, *out]]

    def launch(self, inputs: Sequence[PluginTensor], outputs: Sequence[PluginTensor], stream: int) -> None:
        (x,), (y,) = inputs, outputs
        if count := math.prod(y.shape):
            sizes = (*x.shape[2:], *y.shape[2:], *self.kernel_shape, *self.strides, *self.pads[:2], self.pType)
            arguments: list[np.generic] = [np.uint64(x.pointer), np.uint64(y.pointer), np.int64(count)]
            arguments += [*map(np.int32, sizes), np.float32(x.scale / y.scale)]
            self.run_kernel(_ptx(), f"pool_{x.dtype}", -(-count // _THREADS), _THREADS, arguments, stream)

    def equivalent(self, inputs: Sequence[str], outputs: Sequence[str]) -> list[onnx.NodeProto]:
        op_type = "AveragePool" if self.pType else "MaxPool"
        window: dict[str, Any] = {"kernel_shape": self.kernel_shape, "strides": self.strides, "pads": self._all_pads}
        return [onnx.helper.make_node(op_type, inputs, outputs, **window)]
