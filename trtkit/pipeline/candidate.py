"""What the steps hand on: one way to build a model, and what its check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx_ir as ir

from trtkit.core.results import Accuracy, FormatSummary, Gate, RangeSource, Split
from trtkit.data.dataset import Dataset
from trtkit.evaluation.gates import missed, nearest_limit, nothing_compared
from trtkit.execution.workload import Workload
from trtkit.graph.origins import origins_of
from trtkit.graph.parser_forms import for_every_parser
from trtkit.pipeline.splits import Splits
from trtkit.pipeline.storage.cache import CachedCalibration
from trtkit.quantization.existing import is_timing_only, mark_timing_only
from trtkit.quantization.formats import FORMATS, Format
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import portable_model, typed_model
from trtkit.quantization.smoothing import rescaled_name
from trtkit.spec.options import Check


@dataclass(frozen=True)
class Calibration:
    """Where a recipe's ranges came from, and from how many `samples`.

    `peaks` has the largest magnitude of each tensor that may go to half precision, where that was measured.
    """

    source: RangeSource
    samples: int = 0
    peaks: Mapping[str, float] = field(default_factory=dict)
    cached: CachedCalibration | None = None


@dataclass(frozen=True)
class Candidate:
    """One way to build a model. `splits` is None for an FP32 build with nothing to check."""

    workload: Workload
    recipe: Recipe
    calibration: Calibration
    splits: Splits | None

    @property
    def check_data(self) -> Dataset | None:
        return self.splits.check if self.splits else None

    @property
    def used_for(self) -> Split:
        """Return what the samples of its check have been used for."""
        return self.splits.used_for if self.splits else Split.TEST

    def checked_on(self, splits: Splits, used_for: Split) -> "Candidate":
        """Return the candidate with the test samples of `splits` for its check, which have had these uses."""
        return replace(self, splits=replace(splits, check=splits.test, used_for=used_for))

    @property
    def timing_only(self) -> bool:
        return self.calibration.source == "random data" or is_timing_only(self.workload.model)

    @property
    def fp32_nodes(self) -> dict[str, str]:
        """Return the user's nodes that are kept out of half precision, with the reasons."""
        return origins_of(self.workload.model).by_original(self.recipe.plan.fp32_nodes)

    @cached_property
    def typed(self) -> ir.Model:
        """Return the model for strong typing."""
        return self._finished(typed_model(self.workload.model, self.recipe))

    def portable(self) -> ir.Model:
        """Return the model for the builder's precision flags."""
        return self._finished(portable_model(self.workload.model, self.recipe))

    def _finished(self, model: ir.Model) -> ir.Model:
        plan, setting = self.recipe.plan, self.workload.setting
        kept = {*setting.kept, *map(rescaled_name, setting.kept)}
        setting = replace(setting, kept=kept, half=plan.half is not None, fp32_nodes=plan.fp32_nodes)
        setting = replace(setting, before_int8=False, own_pairs=bool(plan.quantized))
        for each in self.workload.late_passes:
            model = each.apply(model, setting)[0]
        if self.timing_only:
            mark_timing_only(model)
        return for_every_parser(model)


@dataclass(frozen=True)
class Verdict:
    """A candidate with what its check found.

    `worst_layers` has the error that each causes alone. `first_miss` says how the gate was missed before layers
    returned to a wider type.
    """

    candidate: Candidate
    accuracy: Accuracy | None = None
    worst_layers: Mapping[str, float] = field(default_factory=dict)
    first_miss: str | None = None

    def is_gated(self, check: Check) -> bool:
        """Return whether a gate holds it. An engine for timing has no default one."""
        return self.accuracy is not None and (check.gated or (check.gate and not self.candidate.timing_only))

    def missed(self, check: Check) -> str | None:
        """Return how it misses its gate, if it does. Where nothing can be compared, only FP32 meets the default."""
        if not (self.accuracy and self.is_gated(check)):
            return None
        plan = self.candidate.recipe.plan
        trivial = check.by_default and nothing_compared(self.accuracy) and not (plan.needs_ranges or plan.half)
        return None if trivial else missed(self.accuracy, check)

    def gate(self, check: Check) -> Gate | None:
        """Return the gate that it has met, if it had one."""
        if not (self.accuracy and self.is_gated(check)):
            return None
        return Gate(check.by_default, nearest_limit(self.accuracy, check), self.first_miss)

    @property
    def summaries(self) -> dict[str, FormatSummary]:
        """Return a summary of each quantized format in the plan, by its name."""
        formats = self.candidate.recipe.plan.formats
        return {name: self._summary(format) for name, format in FORMATS.items() if format in formats}

    def _summary(self, format: Format) -> FormatSummary:
        recipe, calibration = self.candidate.recipe, self.candidate.calibration
        plan = recipe.plan.only(format)
        work = {} if plan.implicit else self.candidate.workload.work
        return FormatSummary(
            method="native" if plan.implicit else recipe.method,
            source=calibration.source,
            samples=calibration.samples,
            layers=None if plan.implicit else len(plan.quantized.keys() & work.keys()),
            share=None if plan.implicit else plan.share(work),
            repairs=recipe.corrections,
            float_nodes={name: str(each) for name, each in plan.float_nodes.items()},
            reasons={name: each.reason for name, each in plan.float_nodes.items()},
            worst_layers=dict(self.worst_layers),
            attention=len(plan.quantized.keys() - work.keys()),
        )
