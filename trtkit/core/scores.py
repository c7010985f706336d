"""Accuracy in a task's own terms. These are stored in the engine's record, so a new field needs a default."""

from dataclasses import dataclass, field

# The stand-ins whose limits differ on synthetic samples.
FLIPS, SCORE_ERROR = "the expected share of changed answers", "the error of the scores' logarithms"
MOST_FLIPS = 0.025  # by default. At 0.03, an EfficientNet-B0 that passed changed 4% of other answers


@dataclass(frozen=True)
class Figure:
    """One metric's value, which is None if there was nothing to judge, and the reference model's.

    `low` and `high` are a 95% interval for `value - reference`, or for `value` where there is no `reference`.
    """

    value: float | None
    reference: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Deviation:
    """The error of values that no metric speaks for, over how much they vary between samples.

    `value` is that of them all. `worst` is that of the slice with the index `worst_at`, if one stands out.
    """

    output: str
    value: float
    worst: float = 0.0
    worst_at: str | None = None
    collapsed: bool = False


@dataclass(frozen=True)
class TaskScore:
    """The score of one task: how its `outputs` were read, and how they did.

    `kind` is a value of `--task`, or `metric` for the user's own. `chosen` is `given`, `detected` or `unsure`. `metric`
    names the main figure, which is scored against labels if `labelled`, and `drop` is how much worse it is than the
    reference's, with a 95% interval from `drop_low` to `drop_high`. `judged` counts what that figure rests on: samples,
    boxes or positions. `near_chance` is about the reference, or the model where it stands alone. `other_drops` are
    those of further figures that `--max-drop` holds, and `deviations` hold the values that no figure speaks for.
    A task is `certain` if the user, the labels or the outputs' values leave no other reading. `source` is the
    model's file that names the task, if the user does not. The default gate holds the smooth `stand_ins`, and the
    `unlabelled_drops`, each with how many decisions it counts, which is 0 for a smooth one.
    """

    kind: str
    outputs: tuple[str, ...]
    description: str
    chosen: str
    metric: str | None = None
    higher_is_better: bool = True
    labelled: bool = False
    judged: int = 0
    drop: float | None = None
    collapsed: bool = False
    near_chance: bool = False
    drop_low: float | None = None
    drop_high: float | None = None
    other_drops: dict[str, float] = field(default_factory=dict)
    deviations: tuple[Deviation, ...] = ()
    certain: bool = False
    source: str | None = None
    stand_ins: dict[str, float] = field(default_factory=dict)
    unlabelled_drops: dict[str, tuple[float, int]] = field(default_factory=dict)
    _class_names: tuple[str, ...] = field(default=(), compare=False, repr=False)  # by the labels, for the record
