"""The accuracy of candidates. The float model runs once on each set of samples, for all of them."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

from trtkit.core.names import listing
from trtkit.core.results import Accuracy
from trtkit.evaluation.check import Simulator, engine_evaluator
from trtkit.evaluation.evaluator import Evaluator, Outcome
from trtkit.evaluation.gates import missed
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.onnx_runner import CannotRun
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.checking import checks_on_engine
from trtkit.pipeline.mending import is_narrow_miss, with_margin
from trtkit.pipeline.verdict import judged
from trtkit.search.fastest import Change, Choice, Trial
from trtkit.tuning.candidates import Candidates

NO_WORSE = 1.1  # of the loss


class Judging:
    """`stack` closes the float model."""

    def __init__(self, candidates: Candidates, stack: ExitStack) -> None:
        self._candidates, self._stack = candidates, stack
        self._spec, self._samples = candidates.spec, candidates.samples

    def on_engine(self, candidate: Candidate, engine: bytes) -> Accuracy:
        """Where `build` would: on the engine, unless the outputs lie past NMS or the like."""
        samples = candidate.samples
        assert samples is not None
        if checks_on_engine(self._spec, candidate, self._candidates.target):
            with EngineRunner(engine, self._spec.options) as runner:
                accuracy = self._for_engines.evaluate(runner, "Checking the engine", intervals=True).accuracy
            return replace(accuracy, held_out=samples.held_out, helped_choose=samples.helped_choose)
        simulated = judged(candidate, self._for_simulations, {})[0].accuracy
        assert simulated is not None
        return simulated

    def for_the_gate(self, choice: Choice, candidate: Candidate, on_engine: Accuracy) -> tuple[Change, ...]:
        """The change with which `build` would go on, after a base's engine has missed the gate."""
        if on_engine.ran_on != "engine" or not (candidate.recipe.plan.quantized and candidate.workload.checked):
            return ()
        spec = self._candidates.spec_of(choice)
        try:
            simulated = judged(candidate, self._for_simulations, {})[0]
            if not is_narrow_miss(spec, simulated, on_engine):
                return ()
            safer = with_margin(spec, simulated, self._for_simulations, on_engine)
        except CannotRun:
            return ()
        if safer is None:
            return ()
        left = safer.candidate.recipe.plan.quantized
        layers = tuple(name for name in candidate.recipe.plan.quantized if name not in left)
        return (Change("float", layers, f"{listing(layers, 1)} in float for the gate"),)

    @cached_property
    def _for_engines(self) -> Evaluator:
        assert self._samples.judge is not None
        evaluator = engine_evaluator(self._candidates.first, self._samples.judge, self._spec.check, self._spec.task)
        return self._stack.enter_context(evaluator)

    @cached_property
    def _for_simulations(self) -> Simulator:
        assert self._samples.judge is not None
        return Simulator.for_check(self._candidates.first, self._samples.judge, self._spec.check, self._spec.task)

    @cached_property
    def _for_choosing(self) -> Simulator:
        assert self._samples.choose is not None
        return Simulator.for_check(self._candidates.first, self._samples.choose, self._spec.check, self._spec.task)

    def in_simulation(self, choice: Choice, candidate: Candidate) -> Trial | None:
        """The trial, if a change that can cost accuracy misses the gate on the samples that choose."""
        check = self._spec.check
        if not choice.changes or choice.changes[-1].kind not in ("quantize", "unsmooth"):
            return None
        if not self._candidates.first.checked:
            return None

        def miss(outcome: Outcome) -> str | None:
            lacks_boxes = check.min_agreement is not None and outcome.accuracy.agreement is None
            return None if lacks_boxes else missed(outcome.accuracy, check)

        try:
            outcome = self._for_choosing.simulate(candidate.typed)
            if not (reason := miss(outcome)):
                return None
            before = self._for_choosing.simulate(self._candidates.get(choice.parent).typed)
        except CannotRun:
            return None
        # These samples may be harder than those on which the gate was met without the change.
        if miss(before) and outcome.loss <= NO_WORSE * before.loss:
            return None
        return Trial(choice, "missed", f"in simulation, {reason}", outcome.accuracy)
