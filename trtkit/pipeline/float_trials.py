"""Trying a candidate with some of its layers returned to float."""

from collections.abc import Mapping
from dataclasses import replace

from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import Outcome
from trtkit.pipeline.candidate import Candidate, recalibrated
from trtkit.pipeline.verdict import Verdict, judged
from trtkit.quantization.rewrite import typed_model
from trtkit.search.ranges import samples_to_search
from trtkit.search.sensitivity import Layers, Ranking
from trtkit.spec.build import BuildSpec

RANKING_SAMPLES = 8
DEAR = 1e10  # multiply-adds per sample, from which half as many rank the layers


class FloatTrials:
    """Measured on the samples that choose. `returned` has the layers that went to float before, with their errors."""

    def __init__(
        self,
        spec: BuildSpec,
        candidate: Candidate,
        simulator: Simulator,
        ranker: Simulator,
        returned: Mapping[str, float],
    ) -> None:
        self.spec, self.candidate, self.returned = spec, candidate, returned
        self._simulator, self._ranker = simulator, ranker
        self.ranking = Ranking(ranker, candidate.recipe)
        self._outcomes: dict[frozenset[str], Outcome] = {}

    @classmethod
    def of(cls, spec: BuildSpec, candidate: Candidate, checked: Simulator) -> "FloatTrials":
        """With the tasks of the check that found the candidate wanting."""
        workload, samples, tasks = candidate.workload, candidate.samples, checked.tasks
        assert samples is not None and samples.choose is not None
        data, work = samples.choose, sum(workload.work.values())
        if not spec.check.gated:
            tasks = tasks and tasks.without_labels()
            data = data.split(samples_to_search(work))[0]
        simulator = Simulator.for_check(workload, data, spec.check, tasks)
        ranking = data.split(RANKING_SAMPLES // 2 if work > DEAR else RANKING_SAMPLES)[0]
        return cls(spec, candidate, simulator, Simulator.for_search(workload, ranking, spec.check.mask), {})

    def outcome(self, layers: Layers) -> Outcome:
        if (key := frozenset(layers)) not in self._outcomes:
            recipe = self.candidate.recipe.with_float(dict.fromkeys(layers, ""))
            self._outcomes[key] = self._simulator.simulate(typed_model(self.candidate.workload.model, recipe))
        return self._outcomes[key]

    def share(self, layers: Layers) -> float:
        """Of INT8."""
        return self.candidate.recipe.plan.with_float(dict.fromkeys(layers, "")).share(self.candidate.workload.work)

    def allowed(self, layers: Layers) -> bool:
        return self.share(layers) >= max(self.spec.check.min_int8_share, 1e-12)

    def after(self, layers: Layers, reason: str) -> "FloatTrials":
        """With these in float for good. Their error drowned all else, so ranges and repairs are searched for again."""
        first = replace(self.candidate, recipe=self.candidate.recipe.with_float(dict.fromkeys(layers, reason)))
        options = [
            FloatTrials(self.spec, each, self._simulator, self._ranker, self._errors(layers))
            for each in (first, recalibrated(self.spec, first) if first.recipe.method == "auto" else None)
            if each
        ]
        return min(options, key=lambda each: each.outcome([]).loss)

    def verdict(self, layers: Layers, reason: str, simulator: Simulator, helped_choose: bool = False) -> Verdict:
        """On the samples that judge, which the `simulator` has."""
        samples, recipe = self.candidate.samples, self.candidate.recipe.with_float(dict.fromkeys(layers, reason))
        assert samples is not None
        helped_choose |= samples.helped_choose or samples.choose is samples.judge
        samples = replace(samples, check=samples.judge, helped_choose=helped_choose)
        return judged(replace(self.candidate, recipe=recipe, samples=samples), simulator, self._errors(layers))[0]

    def with_worst_layers(self, verdict: Verdict) -> Verdict:
        return replace(verdict, worst_layers=dict(list(self._errors(list(self.ranking.errors)).items())[:5]))

    def _errors(self, layers: Layers) -> dict[str, float]:
        errors = self.ranking.errors
        return {**self.returned, **{name: errors[name] for name in layers if name in errors}}
