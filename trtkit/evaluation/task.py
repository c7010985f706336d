"""What outputs mean, and the metrics that judge them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Size
from trtkit.evaluation.metric import Metric
from trtkit.evaluation.sample import Sample

FEW = 8  # near-ties flip under any rounding, so fewer decisions than this prove nothing


@dataclass(frozen=True)
class Output:
    """An output as a few samples show it. Each of the `parts` is a batch of one; a `padded` one has lost its padding.

    `canvas` is the size of the input, if that is a picture.
    """

    name: str
    parts: Sequence[Array]
    canvas: Size | None = None
    padded: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.parts[0].shape)

    @property
    def is_float(self) -> bool:
        return bool(self.parts[0].dtype.kind == "f")

    @property
    def is_map(self) -> bool:
        """Whether it has one value for each pixel of the input, as a depth map has, and no axis of channels."""
        return len(self.shape) == 3 and self.canvas == (self.shape[2], self.shape[1])

    def is_named(self, pattern: str) -> bool:
        return bool(re.search(pattern, self.name.lower()))

    def vectors(self, axis: int = -1, limit: int = 1 << 20) -> Array:
        """Rows along an axis, from all over the parts, with about `limit` numbers in all. None has a NaN."""
        width = self.shape[axis]
        tables = [np.moveaxis(part, axis, -1).reshape(-1, width) for part in self.parts if part.shape[axis] == width]
        rows = np.concatenate([table[:: 1 + table.size * len(tables) // limit] for table in tables]).astype(np.float64)
        return np.asarray(rows[~np.isnan(rows).any(1)])


@dataclass(frozen=True)
class View:
    """An answer as a report shows it. Boxes are corners from 0 to 1, with captions. A `mask` holds classes."""

    text: str = ""
    boxes: Sequence[tuple[Sequence[float], str]] = ()
    mask: Array | None = None


class ClassNames(dict[int, str]):
    def __missing__(self, index: int) -> str:
        return str(index)


class Task(ABC):
    """One meaning of one or more outputs. It reads them into an answer for each sample, which its metrics judge.

    The first metric of `without_labels` is the main one, and under `floor` it means a collapse, if it rests on
    `evidence` samples, boxes or positions. `classes` is how many the outputs can name, if that is known. The outputs of
    a `ragged` task may differ in shape from the reference's. An `evident` task shows in the values or the name, and is
    no mere guess from a shape.
    """

    kind: ClassVar[str]
    ragged: ClassVar[bool] = False
    floor: ClassVar[float]
    evidence: ClassVar[int] = 1
    outputs: tuple[str, ...]
    description: str
    evident: bool = False
    classes: int | None = None
    with_labels: Metric | None = None
    without_labels: Sequence[Metric] = ()

    @classmethod
    @abstractmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> "Task | None":
        """The task, if `output` looks like it, with any `others` that it needs. If `given`, it only has to fit."""

    @abstractmethod
    def read(self, outputs: Arrays, sample: Sample) -> Any:
        """The sample's answer, from the outputs for its batch."""

    def collapsed(self, values: Mapping[str, float]) -> bool:
        """Whether the figures without labels say that the model has collapsed."""
        return next(iter(values.values())) < self.floor

    def chance(self) -> float:
        """The main figure with labels under which a model is hardly better than guessing."""
        return -np.inf

    def view(self, answer: Any, names: ClassNames) -> View:
        """An answer, or a label."""
        return View()
