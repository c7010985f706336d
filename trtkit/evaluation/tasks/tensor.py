"""An output of unknown meaning."""

import math
from collections.abc import Mapping, Sequence

from trtkit.core.arrays import Array
from trtkit.core.shapes import show
from trtkit.evaluation.error import COLLAPSE_ERROR, DEFAULT_ERROR, squares
from trtkit.evaluation.metric import Mean
from trtkit.evaluation.task import Output, Task


class Error(Mean):
    """The relative L2 error of all samples together."""

    names = ("error",)
    higher_is_better = False
    perfect: float | None = 0.0
    counts_hits = False

    def measure(self, got: Array, want: Array) -> tuple[float, float] | None:
        difference, reference = squares(got, want, None)[:2, 0].tolist()
        # Where the reference is all zeros, any difference is an infinite error, and none is no evidence.
        return (difference, reference or math.ulp(0)) if difference or reference else None

    def finish(self, mean: float) -> float:
        return math.sqrt(mean)


class Tensor(Task):
    kind = "tensor"
    beside_boxes = True
    ragged = True
    held_whole = True
    default_drop = DEFAULT_ERROR
    without_labels = (Error(),)

    def __init__(self, output: Output) -> None:
        self.outputs, self.description = (output.name,), show(output.shape)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task:
        return cls(output)

    def collapsed(self, values: Mapping[str, float]) -> bool:
        return values["error"] > COLLAPSE_ERROR
