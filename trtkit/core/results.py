"""What a build measures. These are stored in the engine's record, so a new field needs a default."""

from dataclasses import dataclass, field, replace
from enum import IntFlag
from typing import Literal

from trtkit.core.reasons import InFloat, Reason
from trtkit.core.scores import Figure, TaskScore

RangeSource = Literal["data", "synthetic data", "random data", "cache", "given ranges", "the weights"]


class Split(IntFlag):
    """What samples are used for. Under a gate each has one use, and a figure says so where its own had more."""

    TEST = 1
    CALIBRATION = 2
    SELECTION = 4  # of the layers that return to float

    @classmethod
    def of(cls, calibration: bool = False, selection: bool = False) -> "Split":
        """Return the uses of test samples that may have had these others."""
        return cls(cls.TEST | cls.CALIBRATION * calibration | cls.SELECTION * selection)


@dataclass(frozen=True)
class OutputError:
    """One output's error against the reference.

    Errors are relative L2, `|got - want| / |want|`, and infinite for a NaN or infinity that the reference lacks.

    Under `--max-error`, `low` and `high` are a 95% interval for the error. `agreement` rests on so many `decisions`.
    Of the reference's values, `compared` were finite, and `undefined` were NaN or plus infinity.
    """

    name: str
    error: float
    worst_channel: int | None = None
    worst_channel_error: float | None = None
    lost_channels: int = 0
    low: float | None = None
    high: float | None = None
    agreement: float | None = None
    decisions: int = 0
    compared: int | None = None
    undefined: int = 0


@dataclass(frozen=True)
class Accuracy:
    """A comparison with the float model.

    `ran_on` is `simulation` or `engine`. `agreement` is the worst output's, and `agreement_kind` is `top-1`, `boxes` or
    `token`. `held_out` says that the samples played no part in calibration, and `helped_choose` that they had a say in
    which layers are float. `shapes` lists the shapes at which the engine was run, or the ends of the profiles that
    were simulated, and `collapsed_at` is one at which it goes wrong. Where several conventions of preprocessing
    are left, the figures are of the worst `convention`, and `others` has those of the rest, on the same samples.
    """

    ran_on: str
    samples: int
    held_out: bool
    error: float
    outputs: tuple[OutputError, ...]
    agreement: float | None = None
    agreement_kind: str | None = None
    collapsed: bool = False
    shapes: tuple[str, ...] = ()
    tasks: tuple[TaskScore, ...] = ()
    metrics: dict[str, Figure] = field(default_factory=dict)
    helped_choose: bool = False
    collapsed_at: str | None = None
    synthetic: bool = False  # trtkit made the samples
    convention: str | None = None
    others: "tuple[Accuracy, ...]" = ()  # quoted whole, or Python 3.10 leaves the inner name a string

    @property
    def each(self) -> tuple["Accuracy", ...]:
        """The figures under each convention, the worst first."""
        return replace(self, others=()), *self.others

    @property
    def used_for(self) -> Split:
        return Split.of(calibration=not self.held_out, selection=self.helped_choose)

    def on_samples(self, used_for: Split) -> "Accuracy":
        """Return the same figures, as measured on samples that had these uses."""
        held_out, others = Split.CALIBRATION not in used_for, tuple(each.on_samples(used_for) for each in self.others)
        return replace(self, held_out=held_out, helped_choose=Split.SELECTION in used_for, others=others)


@dataclass(frozen=True)
class Limit:
    """A figure that a gate holds, where less is better, with the `most` that it allows."""

    name: str
    value: float
    most: float


@dataclass(frozen=True)
class Gate:
    """A gate that was met: the `default` one or the user's. `nearest` is the figure with the least room to spare.

    `first_miss` says how it was missed before layers returned to a wider type.
    """

    default: bool
    nearest: Limit | None = None
    first_miss: str | None = None


@dataclass(frozen=True)
class FormatSummary:
    """What runs in one quantized format.

    `share` is its part of the weighted layers' multiply-adds; TensorRT's calibrator tells none. `reasons` has the
    weighted layers that are left in float, and `float_nodes` the same in words. `worst_layers` has the output error
    that each layer causes alone; it is measured only after a collapse or a missed gate. `repairs` names the corrections
    that calibration made, and `attention` counts the attention blocks in the format. Where an INT8 engine could be
    inspected, `engine_share` is the part that it runs in INT8 kernels, and `unknown_share` the part that may run in
    them, but whose kernels TensorRT does not show.
    """

    method: str
    source: str
    samples: int
    layers: int | None
    share: float | None
    repairs: tuple[str, ...] = ()
    float_nodes: dict[str, str] = field(default_factory=dict)
    worst_layers: dict[str, float] = field(default_factory=dict)
    attention: int = 0
    reasons: dict[str, Reason] = field(default_factory=dict)
    engine_share: float | None = None
    unknown_share: float | None = None

    def __post_init__(self) -> None:
        if not self.reasons:  # the records of trtkit 0.1 and 0.2 have only the words
            reasons = {name: InFloat.migrated(words).reason for name, words in self.float_nodes.items()}
            object.__setattr__(self, "reasons", reasons)


def summaries_of(result: object) -> dict[str, FormatSummary]:
    """Return the summaries that a record, or the result of `quantize`, has in `int8`, `fp8` and `int4`."""
    return {name: summary for name in ("int8", "fp8", "int4") if (summary := getattr(result, name))}


@dataclass(frozen=True)
class Sparsity:
    """How many `layers` have weights with the 2:4 pattern, of the `total` that have weights."""

    layers: int
    total: int


@dataclass(frozen=True)
class BuildLatency:
    """The median time of one query at the first profile's optimum, with no transfers, from a brief run."""

    median_ms: float
    gpu: str
    shapes: dict[str, str]
    cuda_graph: bool
