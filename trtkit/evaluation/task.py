"""What outputs mean, and the metrics that judge them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.data.samples import Size, is_cache
from trtkit.evaluation.metric import Agreement, Loss, Metric, StandIn
from trtkit.evaluation.sample import Case, Sample

FEW = 8  # near-ties flip under any rounding, so fewer decisions than this prove nothing

Unread = tuple[str, Array, Array]
"""An output's name, with values of the model and the same of the reference. The first axis counts alike things."""


@dataclass(frozen=True)
class Pair:
    """The label of both samples of the pair `number`: how alike they are, on any scale."""

    number: int
    score: float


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

    @property
    def is_cache(self) -> bool:
        """Whether it is named as a decoder's keys and values are, which only the next step reads."""
        return is_cache(self.name)

    def vectors(self, axis: int = -1, limit: int = 1 << 20) -> Array:
        """Return rows along an axis from all over the parts, about `limit` numbers in all. None has a NaN."""
        width = self.shape[axis]
        tables = [np.moveaxis(part, axis, -1).reshape(-1, width) for part in self.parts if part.shape[axis] == width]
        rows = np.concatenate([table[:: 1 + table.size * len(tables) // limit] for table in tables]).astype(np.float64)
        return np.asarray(rows[~np.isnan(rows).any(1)])


@dataclass(frozen=True)
class View:
    """An answer as a report shows it. Boxes are corners from 0 to 1, with captions. A `mask` holds classes.

    A rotated box has x and y for each of its four corners. `lines` have them for both ends, and may be mere points.
    """

    text: str = ""
    boxes: Sequence[tuple[Sequence[float], str]] = ()
    mask: Array | None = None
    lines: Sequence[Sequence[float]] = ()


class ClassNames(dict[int, str]):
    def __missing__(self, index: int) -> str:
        return str(index)


class Task(ABC):
    """One meaning of one or more outputs: how they are found, read, scored, searched for and drawn."""

    kind: ClassVar[str]  # its name for --task
    ragged: ClassVar[bool] = False  # its outputs may differ in shape from the reference's
    picks_a_class: ClassVar[bool] = False  # its answers are winners, which a slight error can change
    has_boxes: ClassVar[bool] = False  # its error is that of coordinates, and says nothing of its scores
    # It can be detected beside a detector, whose other outputs are mostly masks' prototypes or its raw levels.
    beside_boxes: ClassVar[bool] = False
    held_whole: ClassVar[bool] = False  # its metric is a mean error, which one ruined slice hardly moves
    floor: ClassVar[float]  # the main figure without labels under which it has collapsed
    evidence: ClassVar[int] = 1  # how many samples, boxes or positions it takes to show that
    # What the default gate allows its `stand_in`, or else its main figure without labels. There every changed answer
    # counts as a loss, though many turn right.
    default_drop: ClassVar[float] = 0.05
    # What to check if the reference scores near chance.
    chance_causes: ClassVar[str] = "the preprocessing (--preprocess, --mean, --std, --bgr) and the labels' class order"

    outputs: tuple[str, ...]
    description: str
    evident: bool = False  # it shows in the values or the name, and is no mere guess from a shape
    # The values leave no other reading, as a Softmax's do. Else its metric excuses nothing until it is confirmed.
    certain: bool = False
    classes: int | None = None  # how many the outputs can name, if that is known
    chance: float = -np.inf  # the main figure with labels under which a model is hardly better than guessing
    with_labels: Metric | None = None
    without_labels: Sequence[Metric] = ()  # the main one first
    gated: Sequence[str] = ()  # further figures whose drop --max-drop holds
    agreement: Agreement | None = None
    stand_in: StandIn | None = None
    synthetic_stand_in: StandIn | None = None  # in its place, where samples that hold no object need another

    @classmethod
    @abstractmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> "Task | None":
        """Return the task if `output` looks like it, with any `others` it needs. If `given`, it only has to fit."""

    @classmethod
    def is_a(cls, kind: str) -> bool:
        """Return whether the task is of this kind or extends it, and so takes its labels."""
        return any(vars(each).get("kind") == kind for each in cls.__mro__)

    def read(self, outputs: Arrays, sample: Sample) -> Any:
        """Return the sample's answer, from the outputs for its batch. By default that is its values as they are."""
        return sample.unpadded(outputs[self.outputs[0]])

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the sample's values that the main metric does not speak for, which a gate holds by their error.

        A task is `confirmed` if the user or the labels name it. One that is neither that nor `certain` is not asked.
        """
        return self.everything(got, want, sample) if self.held_whole else iter(())

    def everything(self, got: Arrays, want: Arrays, sample: Sample) -> Iterator[Unread]:
        """Yield all the sample's values in the task's outputs."""
        for name in self.outputs:
            ours, theirs = (np.atleast_2d(sample.unpadded(each[name])) for each in (got, want))
            yield (name, ours, theirs) if len(theirs) == 1 else (name, ours[np.newaxis], theirs[np.newaxis])

    def search_loss(self, cases: Sequence[Case]) -> Loss | None:
        """Return the loss that a search on these samples should follow, or None if the outputs' error will do."""
        return None

    def collapsed(self, values: Mapping[str, float]) -> bool:
        """Return whether the figures without labels say that the model has collapsed."""
        return next(iter(values.values())) < self.floor

    def view(self, answer: Any, names: ClassNames) -> View:
        """Return an answer, or a label, as a report draws it."""
        return View()
