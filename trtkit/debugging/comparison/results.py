"""What a comparison finds. Errors are relative L2, and infinite where a NaN or an infinity is on one side only."""

from dataclasses import dataclass, field
from typing import Literal

from trtkit.core.shapes import Dims


@dataclass(frozen=True)
class TensorDifference:
    """One tensor, on the sample where it differs most. Each pair holds the reference's value, then the other side's.

    On the sample that was traced, `inherited_error` is the worst error among the node's inputs, and `added_error`
    what the node adds to them. `module` is torch's path for the node.
    """

    name: str
    shapes: tuple[Dims, Dims]
    error: float
    largest_difference: float
    cosine: float | None
    worst_channel: int | None
    worst_channel_error: float | None
    nan: tuple[int, int]
    inf: tuple[int, int]
    node: str | None = None
    op_type: str | None = None
    inherited_error: float | None = None
    added_error: float | None = None
    module: str | None = None


@dataclass(frozen=True)
class Suspect:
    """A source of error: the node that makes `tensor`, or the Q/DQ pair that rounds it.

    `output_error` is what this source alone does to the reference's outputs. `hidden_nodes` come just before the node
    and their results were not compared, so the cause may be any of them. A pair has its `format`, the range that
    it keeps in `int8_range`, also if that is FP8, and the `largest_value` that it was given.
    """

    tensor: str
    node: str | None
    op_type: str | None
    cause: Literal["node", "quantization"]
    added_error: float
    output_error: float | None = None
    hidden_nodes: tuple[str, ...] = ()
    int8_range: float | None = None
    largest_value: float | None = None
    format: str | None = None


@dataclass(frozen=True)
class Remedy:
    """Options for `build` or `quantize` that helped in simulation, with the `nodes` that they change.

    `metric` is the task's figure against the reference, or `error`, and goes from `before` to `after`. `errors` has the
    worst output's, before and after.
    """

    flags: tuple[str, ...]
    nodes: tuple[str, ...]
    metric: str
    before: float
    after: float
    errors: tuple[float, float]


@dataclass(frozen=True)
class Histograms:
    """The finite values of one tensor on both sides, counted in equal bins from `low` to `high`."""

    tensor: str
    low: float
    high: float
    reference: tuple[int, ...]
    other: tuple[int, ...]


@dataclass(frozen=True)
class Comparison:
    """What `compare` found. `error` is any tensor's worst. `first_wrong` is None if none stands out or a gate is met.

    With `measured`, each node was run again on both sides' inputs. Without, the blame is inferred from where the
    error jumps. `suspects` has the largest sources, the worst first.

    Of the `remedies_tried`, `remedies` has those that helped, the best first. `untried_because` says why none could be
    tried. `unchecked_outputs` has the outputs that were not compared, each with the reason.
    """

    reference: str
    other: str
    data: str
    samples: int | None
    traced_sample: str | None
    error: float
    max_error: float | None
    first_wrong: Suspect | None
    measured: bool
    suspects: tuple[Suspect, ...]
    tensors: tuple[TensorDifference, ...]
    only_in_reference: tuple[str, ...]
    only_in_other: tuple[str, ...]
    remedies: tuple[Remedy, ...] = ()
    remedies_tried: int = 0
    untried_because: str | None = None
    unchecked_outputs: dict[str, str] = field(default_factory=dict)
    _histograms: tuple[Histograms, ...] = field(default=(), repr=False)
