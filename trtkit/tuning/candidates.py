"""From a choice to a model that is ready to build. Each base is calibrated once, and every change is made to that."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import choose_range, with_headroom
from trtkit.core.record import Target
from trtkit.execution.workload import Workload
from trtkit.graph.passes import PASSES
from trtkit.pipeline.candidate import Candidate, reduce_precision, save_cache
from trtkit.pipeline.checking import check_in_simulation, checks_on_engine
from trtkit.pipeline.compiling import Built, compile_candidate, target_for
from trtkit.pipeline.optimizing import optimize
from trtkit.pipeline.preparation import prepare
from trtkit.pipeline.replaying import fitted_to, judging_samples, save_plan, saved_recipe, unranged
from trtkit.pipeline.requirements import choose_tensorrt
from trtkit.pipeline.sample_sets import SampleSets
from trtkit.pipeline.saved_plan import TUNED_OPTIONS, read_plan
from trtkit.pipeline.translation import for_original
from trtkit.quantization.dialect import dialect_of
from trtkit.quantization.formats import FORMATS, Format
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale
from trtkit.runtime.backend import Backend
from trtkit.search.calibration import observe
from trtkit.search.fastest import Choice
from trtkit.spec.build import BuildSpec
from trtkit.tuning.bases import spec_of
from trtkit.tuning.journal import Journal

REASON = "`trtkit tune` chose float"


class Candidates:
    """`first` is the prepared model of the base `half`. All bases share its data."""

    def __init__(
        self, spec: BuildSpec, backend: Backend, target: Target, journal: Journal, half: str, first: Workload
    ) -> None:
        self.spec, self.backend, self.target, self.dialect = spec, backend, target, dialect_of(backend)
        self.journal, self.half, self.first = journal, half, first
        self._prepared = {half: first}
        self._made: dict[Choice, Candidate] = {}

    @cached_property
    def samples(self) -> SampleSets:
        return judging_samples(self.spec, self.first)

    def spec_of(self, choice: Choice) -> BuildSpec:
        spec = spec_of(self.spec, choice.base)
        tuned: dict[str, Any] = {name: int(each) for kind, name in TUNED_OPTIONS.items() for each in choice.names(kind)}
        return replace(spec, options=replace(spec.options, **tuned))

    def target_of(self, choice: Choice) -> Target:
        return target_for(self.first, *choose_tensorrt(self.spec_of(choice)))

    def build(self, choice: Choice, candidate: Candidate) -> Built:
        return compile_candidate(self.spec_of(choice), candidate, self.backend)

    def get(self, choice: Choice) -> Candidate:
        """A base that misses the gate in simulation, whichever layers return to float, raises GateError."""
        if choice not in self._made:
            self._made[choice] = self._changed(choice) if choice.changes else self._base(choice)
        return replace(self._made[choice])  # a copy, so that its rewritten model is not kept

    def save(self, choice: Choice, candidate: Candidate, path: Path) -> None:
        assert candidate.samples is not None
        parts = candidate.workload, candidate.recipe, candidate.calibration, candidate.samples
        save_plan(path, str(choice), self.spec_of(choice), self.target_of(choice), *parts)

    def _optimized(self, base: str, skipped: Collection[str] = ()) -> Workload:
        spec = spec_of(self.spec, base)
        if base not in self._prepared:
            self._prepared[base] = replace(prepare(spec, self.backend), open_data=self.first.open_data)
        return optimize(spec, self._prepared[base], self.dialect, [each for each in PASSES if each.name not in skipped])

    def _base(self, choice: Choice) -> Candidate:
        spec, workload, path = self.spec_of(choice), self._optimized(choice.base), self.journal.plan(choice.base)
        if path.is_file():
            saved = read_plan(path)
            samples = replace(self.samples, held_out=saved.split is not None, helped_choose=saved.helped_choose)
            return Candidate(workload, *saved_recipe(spec, workload, path, saved), samples)
        candidate = reduce_precision(spec, workload, self.dialect)
        own = candidate.samples
        assert own is not None
        # A cache may have been calibrated on any of the samples.
        samples = replace(self.samples, held_out=own.held_out, helped_choose=own.helped_choose)
        candidate = replace(candidate, samples=samples)
        candidate = check_in_simulation(spec, candidate, checks_on_engine(spec, candidate, self.target)).candidate
        save_cache(spec, candidate)
        self.save(choice, candidate, path)
        self.journal.vouch_for(path)
        return candidate

    def _changed(self, choice: Choice) -> Candidate:
        spec, base = self.spec_of(choice), self.get(Choice(choice.base))
        skipped, calibration = choice.names("skip"), base.calibration
        workload = self._optimized(choice.base, skipped) if skipped else base.workload
        data, where = self.samples.calibration, spec.precision.calibrate_on
        if skipped and (unseen := [name for name in observed_tensors(workload.model) if name not in calibration.peaks]):
            peaks = observe(workload, workload.model, [], unseen, data, where).peaks
            calibration = replace(calibration, peaks={**calibration.peaks, **peaks})
        recipe = _unsmoothed(_replanned(base.recipe, choice), base.workload, choice.names("unsmooth"))
        recipe = fitted_to(spec, workload, for_original(recipe, base.workload), calibration.peaks)
        if lacking := unranged(workload, recipe):
            model = rescale(workload.model, recipe.smoothing, recipe.value_channels)
            histograms = observe(workload, model, lacking, [], data, where).histograms
            ranges = {name: _range_of(histogram, FORMATS[choice.base]) for name, histogram in histograms.items()}
            recipe = replace(recipe, ranges={**recipe.ranges, **ranges})
        return Candidate(workload, recipe, calibration, base.samples)


def _range_of(histogram: Histogram, format: Format) -> float:
    return choose_range(histogram, "mse") if format.dtype.is_integer() else with_headroom(histogram.peak, format)


def _replanned(recipe: Recipe, choice: Choice) -> Recipe:
    plan, added = recipe.plan, choice.names("quantize")
    plan = replace(
        plan,
        quantized={**plan.quantized, **dict.fromkeys(added, FORMATS[choice.base])},
        float_nodes={name: reason for name, reason in plan.float_nodes.items() if name not in added},
    )
    return replace(recipe, plan=plan.with_float(dict.fromkeys(choice.names("float"), REASON)))


def _unsmoothed(recipe: Recipe, workload: Workload, names: Collection[str]) -> Recipe:
    """The repairs of the layers that read these tensors go too, since they were made for the rescaled weights."""
    readers = {name for name, layer in workload.layers.items() if layer.input in names}
    return replace(
        recipe,
        smoothing={name: each for name, each in recipe.smoothing.items() if name not in names},
        weights={name: each for name, each in recipe.weights.items() if name not in readers},
        biases={name: each for name, each in recipe.biases.items() if name not in readers},
        scales={name: each for name, each in recipe.scales.items() if name not in readers},
    )
