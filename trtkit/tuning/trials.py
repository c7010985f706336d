"""Trying a choice on this machine: in simulation, on a cut-out, and then as an engine that is checked and timed."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from trtkit.core.errors import GateError, InputError, TrtkitError
from trtkit.core.names import listing
from trtkit.core.reasons import FOR_A_GATE
from trtkit.core.record import Record
from trtkit.core.results import Accuracy, Split
from trtkit.evaluation.gates import missed, where_checked
from trtkit.execution.onnx_runner import CannotRun
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.compile import Built
from trtkit.pipeline.engine_miss import after_narrow_miss
from trtkit.pipeline.latency import benched, brief_latency
from trtkit.pipeline.reuse import build_key
from trtkit.pipeline.storage.tuned_plan import plan_path, with_plan
from trtkit.pipeline.validate import Validator, checks_on_engine
from trtkit.pipeline.write import write_files
from trtkit.profiling.results import Layer
from trtkit.search.fastest import Change, Choice, Stopwatch, Trial, ms_of
from trtkit.spec.options import QUANTIZED
from trtkit.tuning.candidates import Candidates
from trtkit.tuning.cut_outs import CutOuts
from trtkit.tuning.proposals import propose
from trtkit.tuning.timing import steps_of, stopwatch

log = logging.getLogger(__name__)

NO_WORSE = 1.1  # times the loss without the change; the engine's own check then decides, so this only saves builds


class EngineTrials:
    """Runs the search's trials with the build's own steps. `record` is that of the engine last written."""

    def __init__(self, candidates: Candidates, validator: Validator) -> None:
        self._candidates, self._validator, self._cut_outs = candidates, validator, CutOuts(candidates)
        self._spec, self._journal = candidates.spec, candidates.journal
        self.record: Record | None = None

    def preparing(self, bases: Sequence[Choice], in_time: Callable[[], bool]) -> AbstractContextManager[None]:
        return self._candidates.preparing(bases, in_time)

    def run(self, choice: Choice, in_time: Callable[[], bool]) -> Trial | None:
        log.info("Trying %s.", choice)
        started = time.perf_counter()
        try:
            trial = self._run(choice, in_time)
        except GateError as error:
            accuracy = error.result.get("accuracy") if isinstance(error.result, dict) else None
            reason = f"in simulation, {missed(accuracy, self._spec.check)}" if accuracy else str(error)
            trial = Trial(choice, "missed", reason, accuracy)
        except TrtkitError as error:
            # What stops the plainest candidate is a fault of the options or the data, which would stop them all.
            if isinstance(error, InputError) and choice == Choice(self._candidates.half):
                raise
            trial = Trial(choice, "failed", str(error))
        return trial and replace(trial, seconds=trial.seconds or time.perf_counter() - started)

    def _run(self, choice: Choice, in_time: Callable[[], bool]) -> Trial | None:
        candidate = self._candidates.get(choice)
        if choice.base in QUANTIZED and not candidate.recipe.plan.quantized:
            if any(each.reason in FOR_A_GATE for each in candidate.recipe.plan.float_nodes.values()):
                return Trial(choice, "missed", "in simulation, the gate leaves no layer quantized")
            return Trial(choice, "unpromising", "it quantizes no layer")
        if dropped := self._simulated_miss(choice, candidate) or self._cut_outs.refusal(choice, in_time):
            return dropped
        if not in_time():
            return None
        started = time.perf_counter()
        try:
            built = self._candidates.build(choice, candidate)
        except TrtkitError as error:
            return Trial(choice, "failed", str(error))
        seconds, verdict = time.perf_counter() - started, self._check(candidate, built.engine)
        accuracy = verdict.accuracy
        assert accuracy is not None
        with self._candidates.background.paused():
            with benched(candidate.workload, built.engine) as bench:
                latency = brief_latency(bench)
            trial = Trial(choice, "met", "", accuracy, built.precision, len(built.engine), latency, seconds)
            if not choice.changes:
                trial = replace(trial, proposals=self._propose(trial, candidate, built.engine))
        if reason := missed(accuracy, self._spec.check):
            # More float for the gate alone makes nothing faster.
            faster = all(ms_of(trial) < ms_of(each) for each in self._journal.trials if each.outcome == "met")
            for_gate = self._for_the_gate(choice, verdict) if faster and not choice.changes else ()
            reason = f"{where_checked(accuracy)}, {reason}"
            return replace(trial, outcome="missed", reason=reason, proposals=(*for_gate, *trial.proposals))
        self._journal.store_engine(choice, built.engine, built.tensors)
        return trial

    def _simulated_miss(self, choice: Choice, candidate: Candidate) -> Trial | None:
        """Return the trial, if a change that can cost accuracy misses the gate on the selection samples."""
        check, risky = self._spec.check, choice.changes and choice.changes[-1].kind in ("quantize", "unsmooth")
        if not (risky and self._candidates.first.checked):
            return None

        def miss(accuracy: Accuracy) -> str | None:
            lacks_boxes = check.min_agreement is not None and accuracy.agreement is None
            return None if lacks_boxes else missed(accuracy, check)

        try:
            simulator = self._validator.simulator(self._candidates.splits.selection)
            outcome = simulator.simulate(candidate.typed)
            if not (reason := miss(outcome.accuracy)):
                return None
            before = simulator.simulate(self._candidates.get(choice.parent).typed)
        except CannotRun:
            return None
        # These samples may be harder than those on which the gate was met without the change.
        if miss(before.accuracy) and outcome.loss <= NO_WORSE * before.loss:
            return None
        return Trial(choice, "missed", f"in simulation, {reason}", outcome.accuracy)

    def _check(self, candidate: Candidate, engine: bytes) -> Verdict:
        verdict, target = Verdict(candidate), self._candidates.target
        if not checks_on_engine(self._spec, candidate, target):
            verdict = self._validator.in_simulation(candidate)
        return self._validator.judge(verdict, engine, target)

    def _for_the_gate(self, choice: Choice, verdict: Verdict) -> tuple[Change, ...]:
        """Return accuracy control's answer to a base's engine that missed the gate, as a change to try."""
        candidate, quantized = verdict.candidate, verdict.candidate.recipe.plan.quantized
        if not (verdict.accuracy and verdict.accuracy.ran_on == "engine" and quantized and candidate.workload.checked):
            return ()
        with suppress(CannotRun):
            simulated = self._validator.in_simulation(candidate)
            if safer := after_narrow_miss(self._candidates.spec_of(choice), simulated, verdict, self._validator):
                layers = tuple(name for name in quantized if name not in safer.candidate.recipe.plan.quantized)
                return (Change("float", layers, f"{listing(layers, 1)} in float for the gate"),)
        return ()

    def _propose(self, trial: Trial, candidate: Candidate, engine: bytes) -> tuple[Change, ...]:
        half = self._journal.trial(Choice(self._candidates.half))
        steps: list[list[Layer]] = [[], []]
        if candidate.recipe.plan.quantized and half and half.outcome == "met":
            try:
                steps = [
                    steps_of(candidate.workload, engine, trial),
                    steps_of(self._candidates.get(half.choice).workload, self._journal.engine(half.choice), half),
                ]
            except TrtkitError as error:
                log.warning("The search goes on without the layers' times: %s", error)
        return propose(self._candidates.spec_of(trial.choice), candidate, self._candidates.dialect, *steps)

    def stopwatch(self, choice: Choice) -> Stopwatch:
        return stopwatch(self._candidates.first, self._journal.engine(choice))

    def remember(self, trial: Trial) -> None:
        self._journal.add(trial)

    def keep(self, trial: Trial) -> None:
        """Write the trial's engine as `build --plan` would, which then finds it up to date."""
        choice, journal = trial.choice, self._journal
        candidate, target = self._candidates.get(choice), self._candidates.target_of(choice)
        assert trial.accuracy and trial.precision
        # The test samples have had a say if they turned down the engine of another form of this base.
        refused = any(
            each.outcome == "missed" and each.size and each.choice.base == choice.base for each in journal.trials
        )
        used_for = candidate.used_for | Split.of(selection=refused and bool(candidate.recipe.plan.quantized))
        candidate = candidate.checked_on(self._candidates.splits, used_for)
        self._candidates.save(choice, candidate, path := plan_path(self._spec.destination))
        spec = self._candidates.spec_of(choice)
        spec = with_plan(replace(spec, plan=path, precision=replace(spec.precision, calib_cache=None)))
        self.record = write_files(
            spec,
            target,
            Verdict(candidate, trial.accuracy.on_samples(used_for)),
            Built(journal.engine(choice), candidate.portable(), trial.precision, (), None, journal.tensors(choice)),
            trial.latency,
            build_key(spec, target, candidate.workload.digest),
        )
