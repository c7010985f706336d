"""What `evaluate` returns."""

from dataclasses import dataclass, field
from pathlib import Path

from trtkit.core.scores import Figure, TaskScore
from trtkit.evaluation.task import View


@dataclass(frozen=True)
class ClassLoss:
    """One class's share in the figure `metric`, on `count` samples or boxes."""

    metric: str
    index: int
    name: str
    value: float
    reference: float | None
    count: int


@dataclass(frozen=True)
class SampleLoss:
    """The figure `metric` on one sample. `answers` has the `model`, `reference` and `label` in words."""

    metric: str
    name: str
    value: float
    reference: float | None
    answers: dict[str, str]
    _views: dict[str, View] = field(default_factory=dict, compare=False, repr=False)
    _picture: Path | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class Evaluation:
    """A model's scores. `ran_on` is `simulation` or `engine`, `mask` marked padding, and `missed` tells of the gate.

    `worst_classes` and `worst_samples` lost most against the reference or, with none, scored lowest.
    """

    model: str
    ran_on: str
    reference: str | None
    reference_ran_on: str | None
    data: str
    samples: int
    labels: str | None
    mask: str | None
    tasks: tuple[TaskScore, ...]
    metrics: dict[str, Figure]
    max_drop: float | None
    missed: str | None
    worst_classes: tuple[ClassLoss, ...]
    worst_samples: tuple[SampleLoss, ...]
