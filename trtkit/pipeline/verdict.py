"""A candidate with what its check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.results import Accuracy, FormatSummary
from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import Outcome
from trtkit.pipeline.candidate import Candidate
from trtkit.quantization.formats import FORMATS, Format


@dataclass(frozen=True)
class Verdict:
    """A candidate with what its check found. `worst_layers` has the error that each causes alone."""

    candidate: Candidate
    accuracy: Accuracy | None = None
    worst_layers: Mapping[str, float] = field(default_factory=dict)

    @property
    def summaries(self) -> dict[str, FormatSummary]:
        """By the name of each quantized format in the plan."""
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
            repairs=recipe.repairs,
            float_nodes=dict(plan.float_nodes),
            worst_layers=dict(self.worst_layers),
            attention=len(plan.quantized.keys() - work.keys()),
        )


def judged(candidate: Candidate, simulator: Simulator, worst_layers: Mapping[str, float]) -> tuple[Verdict, Outcome]:
    """The candidate's simulation on the samples of its check, which the `simulator` has."""
    samples = candidate.samples
    assert samples is not None
    outcome = simulator.simulate(candidate.typed, "Checking against the float model", intervals=True)
    accuracy = replace(outcome.accuracy, held_out=samples.held_out, helped_choose=samples.helped_choose)
    return Verdict(candidate, accuracy, worst_layers), outcome
