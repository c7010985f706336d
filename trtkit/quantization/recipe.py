"""Everything that calibration decides. With the float model it gives the quantized one, without any data."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trtkit.core.arrays import Array


@dataclass(frozen=True)
class Recipe:
    """`ranges` and `factors` are by tensor, the rest by node.

    A tensor with `factors` is divided by them channel by channel, and its range is under its new name. `codes` are
    INT8 weights where they are not simply the nearest, and `biases` are corrections to add.
    """

    method: str
    ranges: Mapping[str, float]
    float_nodes: Mapping[str, str] = field(default_factory=dict)
    factors: Mapping[str, Array] = field(default_factory=dict)
    codes: Mapping[str, Array] = field(default_factory=dict)
    biases: Mapping[str, Array] = field(default_factory=dict)

    @property
    def repairs(self) -> tuple[str, ...]:
        parts = {"channel rescaling": self.factors, "weight rounding": self.codes, "bias correction": self.biases}
        return tuple(name for name, part in parts.items() if part)
