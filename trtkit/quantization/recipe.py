"""Everything that calibration decides. With the float model it gives the quantized one, without any data."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.arrays import Array
from trtkit.core.reasons import Reason
from trtkit.quantization.plan import Plan


@dataclass(frozen=True)
class Recipe:
    """A plan with its ranges and corrections. `method` names the way in which the ranges were found.

    `ranges` has the largest magnitude that each quantized tensor keeps. `smoothing` has SmoothQuant's scales, by which
    each channel of a tensor is divided, and `shifts` what is then taken from each channel, or one number for all. The
    range of such a tensor is under its rescaled name. For one that attention computes, `value_channels` has the channel
    of the value projection that each of its own comes from. `weights` has the weights rounded by GPTQ, and `biases` the
    corrections to add, both by node. Where FP8 or INT4 weights were so rounded, `scales` has those that were fitted to
    them, by output channel.
    """

    plan: Plan
    method: str = "given"
    ranges: Mapping[str, float] = field(default_factory=dict)
    smoothing: Mapping[str, Array] = field(default_factory=dict)
    value_channels: Mapping[str, Array] = field(default_factory=dict)
    weights: Mapping[str, Array] = field(default_factory=dict)
    biases: Mapping[str, Array] = field(default_factory=dict)
    scales: Mapping[str, Array] = field(default_factory=dict)
    shifts: Mapping[str, Array] = field(default_factory=dict)

    @property
    def rescaled(self) -> list[str]:
        """Return the tensors that are scaled or shifted."""
        return list(dict.fromkeys([*self.smoothing, *self.shifts]))

    @property
    def corrections(self) -> tuple[str, ...]:
        """Return which of SmoothQuant, GPTQ and bias correction it has, by their names in a result's JSON."""
        parts = {"channel rescaling": self.rescaled, "weight rounding": self.weights, "bias correction": self.biases}
        return tuple(name for name, part in parts.items() if part)

    def with_float(self, names: Iterable[str], reason: Reason = Reason.GATE) -> "Recipe":
        """Return the recipe with these nodes left unquantized. The default reason is for one that is only measured."""
        return replace(self, plan=self.plan.with_float(names, reason))
