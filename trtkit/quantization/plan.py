"""Which format each layer computes in, and why."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.reasons import InFloat, Reason
from trtkit.quantization.formats import INT8, Format


@dataclass(frozen=True)
class Plan:
    """A format for each layer. Placement, the user's globs and accuracy control edit it. The default is all FP32.

    `quantized` has the format of each layer that gets Q/DQ pairs, and `float_nodes` the reason for each that is left
    out. Float arithmetic is in `half`, if there is one, except in `fp32_nodes`, which also has the reasons. In an
    `implicit` plan, TensorRT's own calibrator chooses the INT8 layers. With `half_io`, the inputs and outputs are FP16.
    In a `sparse` plan, weights with the 2:4 pattern keep it when they are rounded.

    Layers have the names that they have in the user's model, and an attention block that of its first product. Only
    `fp32_nodes` names nodes of the optimized model, since the parts of one node may differ there.
    """

    quantized: Mapping[str, Format] = field(default_factory=dict)
    float_nodes: Mapping[str, InFloat] = field(default_factory=dict)
    half: Format | None = None
    fp32_nodes: Mapping[str, str] = field(default_factory=dict)
    implicit: bool = False
    half_io: bool = False
    sparse: bool = False

    @property
    def needs_ranges(self) -> bool:
        """Return whether there is anything to calibrate. For weights alone, that is their rounding."""
        return bool(self.quantized) or self.implicit

    @property
    def formats(self) -> set[Format]:
        """Return the quantized formats."""
        return {INT8} if self.implicit else set(self.quantized.values())

    @property
    def weights_only(self) -> bool:
        """Return whether the plan quantizes weights and no activation, so that it can do without data."""
        return bool(self.quantized) and all(format.weights_only for format in self.formats)

    def only(self, format: Format) -> "Plan":
        return replace(self, quantized={name: own for name, own in self.quantized.items() if own is format})

    def share(self, work: Mapping[str, float]) -> float:
        """Return the quantized part of the multiply-adds, which `work` gives by layer."""
        return sum(count for name, count in work.items() if name in self.quantized) / (sum(work.values()) or 1)

    def with_float(self, names: Iterable[str], reason: Reason, detail: str = "") -> "Plan":
        """Return the plan with these nodes left unquantized, all for one reason."""
        return self.with_reasons(dict.fromkeys(names, InFloat(reason, detail)))

    def with_reasons(self, reasons: Mapping[str, InFloat]) -> "Plan":
        """Return the plan with these nodes left unquantized, each for its own reason."""
        quantized = {name: format for name, format in self.quantized.items() if name not in reasons}
        return replace(self, quantized=quantized, float_nodes={**self.float_nodes, **reasons})
