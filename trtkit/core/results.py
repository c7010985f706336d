"""What a build measures. These are stored in the engine's record, so a new field needs a default."""

from dataclasses import dataclass, field

from trtkit.core.scores import Figure, TaskScore


@dataclass(frozen=True)
class OutputError:
    """Errors are relative L2, `|got - want| / |want|`, and infinite for a NaN or infinity that the reference lacks."""

    name: str
    error: float
    worst_channel: int | None = None
    worst_channel_error: float | None = None
    lost_channels: int = 0


@dataclass(frozen=True)
class Accuracy:
    """A comparison with the float model.

    `ran_on` is `simulation` or `engine`, and `agreement_kind` is `top-1` or `boxes`. `held_out` says that the samples
    played no part in calibration. `shapes` lists the shapes at which the engine was run.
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


@dataclass(frozen=True)
class Int8Summary:
    """`share` is the part of the weighted layers' multiply-adds that runs in INT8; TensorRT's calibrator tells none.

    `float_nodes` maps the weighted layers left out to the reason. `worst_layers` maps layers to the output error that
    each causes alone; it is measured only after a collapse or a missed gate. `attention` counts the attention
    blocks in INT8.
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


@dataclass(frozen=True)
class BuildLatency:
    """The median time of one query at the first profile's optimum, with no transfers, from a brief run."""

    median_ms: float
    gpu: str
    shapes: dict[str, str]
    cuda_graph: bool
