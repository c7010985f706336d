"""A picture, such as a restored or enlarged one, or a map of depths."""

import math
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Decibels
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.vectors import EMBEDDING_NAMES, SCORE_NAMES


class Psnr(Decibels):
    """PSNR in decibels, from the mean squared error of all pictures. `span` is the distance from black to white."""

    names = ("psnr",)

    def __init__(self, span: float) -> None:
        self._span = span

    def measure(self, got: Array, want: Array) -> tuple[float, int] | None:
        known = np.isfinite(want)
        if not known.any():
            return None
        squares = np.square((got[known] - want[known].astype(np.float64)) / self._span).sum()
        return (float(squares) if np.isfinite(squares) else math.inf), int(known.sum())


class Image(Task):
    kind = "image"
    held_whole = True
    floor = 20.0
    default_drop = 0.0063  # 44 dB. At 47 dB, EFDN lost 0.065 of its 28 dB against 25 true pictures

    def __init__(self, output: str, span: float) -> None:
        self.outputs, self.without_labels = (output,), (Psnr(span),)
        self.description = f"values that span {span:.3g}"

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        if len(output.shape) < 2 or not all(output.shape) or not (given or _looks_like_a_picture(output)):
            return None
        values = output.vectors()
        values = values[np.isfinite(values)]
        low, high = np.quantile(values, (0.001, 0.999)) if values.size else (0, 1)
        # A network overshoots black and white a little. Anything else is measured against its own span.
        for black, white in ((0, 1), (-1, 1), (0, 255)):
            span = white - black
            if black - span / 5 <= low and black + span / 4 <= high <= white + span / 5:
                return cls(output.name, span)
        return cls(output.name, float(high - low) or 1.0)

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        return sample.part(outputs[self.outputs[0]])


def _looks_like_a_picture(output: Output) -> bool:
    shape = output.shape
    if output.is_named(f"{EMBEDDING_NAMES}|{SCORE_NAMES}") or shape[0] != 1:
        return False
    if len(shape) == 3:
        return output.is_map
    if len(shape) != 4 or not (shape[1] in (1, 3) or shape[3] in (1, 3)):
        return False
    height, width = shape[2:] if shape[1] in (1, 3) else shape[1:3]
    return min(height, width) >= 8 and (output.canvas is None or 2 * width >= output.canvas[0])
