"""What a build measures. These are stored in the engine's record, so a new field needs a default."""

from dataclasses import dataclass, field

from trtkit.core.scores import Figure, TaskScore

# Why trtkit itself left a layer unquantized. Records and calibration caches store these.
GATE_REASON = "returned to float to meet the gate"
RETRY_REASON = f"{GATE_REASON}, which fewer layers had missed"


def mend_reason(formats: str) -> str:
    return f"returned to float, since {formats} lost too much accuracy"


@dataclass(frozen=True)
class OutputError:
    """Errors are relative L2, `|got - want| / |want|`, and infinite for a NaN or infinity that the reference lacks.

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
    were simulated, and `collapsed_at` is one at which it goes wrong.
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


@dataclass(frozen=True)
class FormatSummary:
    """What runs in one quantized format.

    `share` is its part of the weighted layers' multiply-adds; TensorRT's calibrator tells none. `float_nodes` maps the
    weighted layers left in float to the reason. `worst_layers` maps layers to the output error that each causes alone;
    it is measured only after a collapse or a missed gate. `attention` counts the attention blocks in the format.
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


def summaries_of(result: object) -> dict[str, FormatSummary]:
    """Those that a record, or the result of `quantize`, has in its fields `int8`, `fp8` and `int4`."""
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
