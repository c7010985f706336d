"""Trying a choice on this machine: in simulation, on a cut-out, and then as an engine that is checked and timed."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace

from trtkit.core.errors import GateError, InputError, TrtkitError
from trtkit.core.record import Record
from trtkit.evaluation.gates import missed, where_checked
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.compiling import Built
from trtkit.pipeline.latency import benched, brief_latency
from trtkit.pipeline.rechecking import candidate_key
from trtkit.pipeline.recording import write_files
from trtkit.pipeline.reuse import inputs_key, outputs_key
from trtkit.pipeline.saved_plan import plan_path, with_plan
from trtkit.pipeline.verdict import Verdict
from trtkit.search.fastest import Change, Choice, Stopwatch, Trial, ms_of
from trtkit.spec.options import QUANTIZED
from trtkit.tuning.candidates import Candidates
from trtkit.tuning.cut_outs import CutOuts
from trtkit.tuning.judging import Judging
from trtkit.tuning.proposals import propose
from trtkit.tuning.timing import Step, steps_of, stopwatch

log = logging.getLogger(__name__)


class EngineTrials:
    """The search's `Trials`. `record` is that of the engine last written."""

    def __init__(self, candidates: Candidates, judging: Judging) -> None:
        self._candidates, self._judging, self._cut_outs = candidates, judging, CutOuts(candidates)
        self._spec, self._journal = candidates.spec, candidates.journal
        self.record: Record | None = None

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
            return Trial(choice, "unpromising", "it quantizes no layer")
        if dropped := self._judging.in_simulation(choice, candidate) or self._cut_outs.refusal(choice, in_time):
            return dropped
        if not in_time():
            return None
        started = time.perf_counter()
        try:
            built = self._candidates.build(choice, candidate)
        except TrtkitError as error:
            return Trial(choice, "failed", str(error))
        seconds, accuracy = time.perf_counter() - started, self._judging.on_engine(candidate, built.engine)
        with benched(candidate.workload, built.engine) as bench:
            trial = Trial(
                choice, "met", "", accuracy, built.precision, len(built.engine), brief_latency(bench), seconds
            )
        if not choice.changes:
            trial = replace(trial, proposals=self._propose(trial, candidate, built.engine))
        if reason := missed(accuracy, self._spec.check):
            # More float for the gate alone makes nothing faster.
            faster = all(ms_of(trial) < ms_of(each) for each in self._journal.trials if each.outcome == "met")
            mends = self._judging.for_the_gate(choice, candidate, accuracy) if faster and not choice.changes else ()
            reason = f"{where_checked(accuracy)}, {reason}"
            return replace(trial, outcome="missed", reason=reason, proposals=(*mends, *trial.proposals))
        self._journal.store_engine(choice, built.engine, built.tensors)
        return trial

    def _propose(self, trial: Trial, candidate: Candidate, engine: bytes) -> tuple[Change, ...]:
        half = self._journal.trial(Choice(self._candidates.half))
        steps: list[list[Step]] = [[], []]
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
        """As `build --plan` would write it, which then finds it up to date."""
        choice, journal = trial.choice, self._journal
        candidate, target = self._candidates.get(choice), self._candidates.target_of(choice)
        assert candidate.samples and trial.accuracy and trial.precision
        # The samples that judge have had a say if they turned down the engine of another form of this base.
        refused = any(
            each.outcome == "missed" and each.size and each.choice.base == choice.base for each in journal.trials
        )
        helped = candidate.samples.helped_choose or (refused and bool(candidate.recipe.plan.quantized))
        candidate = replace(candidate, samples=replace(candidate.samples, helped_choose=helped))
        self._candidates.save(choice, candidate, path := plan_path(self._spec.destination))
        spec = self._candidates.spec_of(choice)
        spec = with_plan(replace(spec, plan=path, precision=replace(spec.precision, calib_cache=None)))
        self.record = write_files(
            spec,
            target,
            Verdict(candidate, replace(trial.accuracy, helped_choose=helped)),
            Built(journal.engine(choice), candidate.portable(), trial.precision, (), None, journal.tensors(choice)),
            trial.latency,
            inputs_key(spec, target, candidate.workload.digest) | outputs_key(spec) | candidate_key(spec, candidate),
        )
