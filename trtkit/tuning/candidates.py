"""From a choice to a model that is ready to build. Each base is calibrated once, and every change is made to that."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trtkit.builder import reduce_precision
from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import choose_range, with_headroom
from trtkit.core.errors import TrtkitError
from trtkit.core.reasons import Reason
from trtkit.core.record import Target
from trtkit.execution.workload import Workload
from trtkit.graph.passes import PASSES
from trtkit.graph.weights import is_large
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.compile import Built, compile_candidate, target_for
from trtkit.pipeline.optimize import optimize
from trtkit.pipeline.preflight.requirements import choose_tensorrt
from trtkit.pipeline.prepare import prepare
from trtkit.pipeline.restore import fitted_to, restore_tuned, unranged
from trtkit.pipeline.splits import Splits, common_splits
from trtkit.pipeline.storage.recipes import for_original
from trtkit.pipeline.storage.tuned_plan import TUNED_OPTIONS
from trtkit.pipeline.write import save_cache, save_plan
from trtkit.quantization.dialect import dialect_of
from trtkit.quantization.formats import FORMATS, Format
from trtkit.quantization.half_ranges import observed_tensors
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import rescale
from trtkit.runtime.backend import Backend
from trtkit.search.calibration import observe, prefers_gpu
from trtkit.search.fastest import Choice
from trtkit.spec.build import BuildSpec
from trtkit.tuning.background import Background
from trtkit.tuning.bases import spec_of
from trtkit.tuning.journal import Journal

log = logging.getLogger(__name__)


class Candidates:
    """Makes the candidate of each choice. `first` is the prepared model of the base `half`, whose data all share."""

    def __init__(
        self, spec: BuildSpec, backend: Backend, target: Target, journal: Journal, half: str, first: Workload
    ) -> None:
        self.spec, self.backend, self.target, self.dialect = spec, backend, target, dialect_of(backend)
        self.journal, self.half, self.first = journal, half, first
        self._prepared = {half: first}
        self._made: dict[Choice, Candidate] = {}
        self._ahead: dict[Choice, Future[Candidate | None]] = {}
        self.background = Background()

    @cached_property
    def splits(self) -> Splits:
        return common_splits(self.spec, self.first)

    def spec_of(self, choice: Choice) -> BuildSpec:
        spec = spec_of(self.spec, choice.base)
        tuned: dict[str, Any] = {name: int(each) for kind, name in TUNED_OPTIONS.items() for each in choice.names(kind)}
        return replace(spec, options=replace(spec.options, **tuned))

    def target_of(self, choice: Choice) -> Target:
        return target_for(self.first, *choose_tensorrt(self.spec_of(choice)))

    def build(self, choice: Choice, candidate: Candidate) -> Built:
        return compile_candidate(self.spec_of(choice), candidate, self.backend)

    def get(self, choice: Choice) -> Candidate:
        """Return the choice's candidate. Raise GateError for a base that accuracy control cannot hold to the gate."""
        if choice not in self._made:
            self._made[choice] = self._changed(choice) if choice.changes else self._base(choice)
        return replace(self._made[choice])  # a copy, so that its rewritten model is not kept

    def save(self, choice: Choice, candidate: Candidate, path: Path) -> None:
        save_plan(self.spec_of(choice), self.target_of(choice), candidate, str(choice), path)

    @contextmanager
    def preparing(self, bases: Sequence[Choice], in_time: Callable[[], bool]) -> Iterator[None]:
        """Calibrate these bases in the background. What is done by the end is stored, also if it was never built."""

        def reduce(choice: Choice) -> Candidate | None:
            if not in_time():
                return None
            log.info("Calibrating %s in the meantime.", choice)
            spec, workload = self.spec_of(choice), replace(self._optimized(choice.base), gpu=None)
            return self._reduced(replace(spec, precision=replace(spec.precision, calibrate_on="cpu")), workload)

        try:
            for choice in bases if in_time() and self._can_overlap() else ():
                with suppress(TrtkitError):  # which the base's own trial will report
                    if not self.journal.plan(choice.base).is_file() and not self._needs_gpu(choice):
                        self._ahead[choice] = self.background.start(partial(reduce, choice))
            yield
        finally:
            self.background.close()
            left, self._ahead = self._ahead, {}
        for choice, job in left.items():
            if not job.cancelled() and not job.exception() and (candidate := job.result()):
                self._store(choice, candidate)

    def _can_overlap(self) -> bool:
        """Return whether the memory has room for two jobs, and no metric of the user's would be called by both."""
        return not (is_large(self.first.model) or self.spec.task.metric or self.first.beyond_cpu)

    def _needs_gpu(self, choice: Choice) -> bool:
        where = self.spec_of(choice).precision.calibrate_on
        return prefers_gpu(self._prepare(choice.base), self.splits.calibration, where)

    def _prepare(self, base: str) -> Workload:
        if base not in self._prepared:
            workload = prepare(spec_of(self.spec, base), self.backend)
            self._prepared[base] = replace(workload, open_data=self.first.open_data)
        return self._prepared[base]

    def _optimized(self, base: str, skipped: Collection[str] = ()) -> Workload:
        passes = [each for each in PASSES if each.id not in skipped]
        return optimize(spec_of(self.spec, base), self._prepare(base), self.dialect, passes)

    def _base(self, choice: Choice) -> Candidate:
        spec, path = self.spec_of(choice), self.journal.plan(choice.base)
        if path.is_file():
            tuned, recipe, calibration = restore_tuned(spec, workload := self._optimized(choice.base), path)
            return Candidate(workload, recipe, calibration, None).checked_on(self.splits, tuned.used_for)
        job = self._ahead.pop(choice, None)
        self._store(choice, candidate := (job and job.result()) or self._reduced(spec, self._optimized(choice.base)))
        return candidate

    def _reduced(self, spec: BuildSpec, workload: Workload) -> Candidate:
        return reduce_precision(spec, workload, self.dialect, self.target, self.splits).candidate

    def _store(self, choice: Choice, candidate: Candidate) -> None:
        save_cache(self.spec_of(choice), candidate)
        self.save(choice, candidate, path := self.journal.plan(choice.base))
        self.journal.register(path)

    def _changed(self, choice: Choice) -> Candidate:
        spec, base = self.spec_of(choice), self.get(Choice(choice.base))
        skipped, calibration = choice.names("skip"), base.calibration
        workload = self._optimized(choice.base, skipped) if skipped else base.workload
        data, where = self.splits.calibration, spec.precision.calibrate_on
        if skipped and (unseen := [name for name in observed_tensors(workload.model) if name not in calibration.peaks]):
            peaks = observe(workload, workload.model, [], unseen, data, where).peaks
            calibration = replace(calibration, peaks={**calibration.peaks, **peaks})
        recipe = _unsmoothed(_replanned(base.recipe, choice), base.workload, choice.names("unsmooth"))
        recipe = fitted_to(spec, workload, for_original(recipe, base.workload), calibration.peaks)
        if lacking := unranged(workload, recipe):
            model = rescale(workload.model, recipe)
            histograms = observe(workload, model, lacking, [], data, where).histograms
            ranges = {name: _range_of(histogram, FORMATS[choice.base]) for name, histogram in histograms.items()}
            recipe = replace(recipe, ranges={**recipe.ranges, **ranges})
        return Candidate(workload, recipe, calibration, base.splits)


def _range_of(histogram: Histogram, format: Format) -> float:
    return choose_range(histogram, "mse") if format.dtype.is_integer() else with_headroom(histogram.peak, format)


def _replanned(recipe: Recipe, choice: Choice) -> Recipe:
    plan, added = recipe.plan, choice.names("quantize")
    plan = replace(
        plan,
        quantized={**plan.quantized, **dict.fromkeys(added, FORMATS[choice.base])},
        float_nodes={name: reason for name, reason in plan.float_nodes.items() if name not in added},
    )
    return replace(recipe, plan=plan.with_float(choice.names("float"), Reason.TUNED))


def _unsmoothed(recipe: Recipe, workload: Workload, names: Collection[str]) -> Recipe:
    """Drop SmoothQuant for these tensors, and their readers' corrections, which were for the rescaled weights."""
    readers = {name for name, layer in workload.layers.items() if layer.input in names}
    return replace(
        recipe,
        smoothing={name: each for name, each in recipe.smoothing.items() if name not in names},
        shifts={name: each for name, each in recipe.shifts.items() if name not in names},
        weights={name: each for name, each in recipe.weights.items() if name not in readers},
        biases={name: each for name, each in recipe.biases.items() if name not in readers},
        scales={name: each for name, each in recipe.scales.items() if name not in readers},
    )
