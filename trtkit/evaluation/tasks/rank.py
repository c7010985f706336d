"""A score whose order is what counts, as a reranker's or a reward model's is."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Mean, Metric, Total
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, View


def correlation(got: Array, want: Array) -> Callable[[Array], float]:
    """Return Spearman's correlation as a function of how often each pair counts. Ties share their mean rank.

    A NaN of the model's ranks last. It is 0 if the model's scores are all the same, and NaN if the wanted ones are.
    """
    places = [np.unique(np.where(np.isnan(each), -np.inf, each), return_inverse=True)[1] for each in (got, want)]

    def spearman(counts: Array) -> float:
        tied = [np.bincount(each, counts) for each in places]
        ours, theirs = ((np.cumsum(n) - n / 2 - counts.sum() / 2)[each] for n, each in zip(tied, places, strict=True))
        first, second = counts @ np.square(ours), counts @ np.square(theirs)
        return float(counts @ (ours * theirs) / math.sqrt(first * second) if first else 0) if second else math.nan

    return lambda counts: spearman(counts) if len(counts) and np.ptp(places[1]) else math.nan


class Spearman(Metric):
    """Spearman's correlation of one score for each sample."""

    def measure(self, got: Array, want: Array | float) -> tuple[float, float] | None:
        wanted = float(np.asarray(want).item())
        return None if math.isnan(wanted) else (float(got.item()), wanted)

    def total(self, kept: Sequence[tuple[float, float]]) -> Total:
        table = np.array(kept).reshape(-1, 2)
        spearman = correlation(table[:, 0], table[:, 1])
        return lambda counts: {"spearman": spearman(counts)}


class SpearmanOfLists(Mean):
    """The mean of Spearman's correlation within each sample's list of candidates."""

    names = ("spearman",)

    def measure(self, got: Array, want: Array) -> tuple[float, int] | None:
        known = ~np.isnan(want)
        value = correlation(got[known], want[known])(np.ones(known.sum()))
        return None if math.isnan(value) else (value, 1)


class Rank(Task):
    kind = "rank"
    floor = 0.8
    default_drop = 0.01
    evidence = FEW
    chance = 0.1
    chance_causes = "the tokenizer or the preprocessing, and that a higher label means a higher score"

    def __init__(self, output: str, scores: int) -> None:
        self.outputs = (output,)
        self.description = "a score for each sample" if scores == 1 else "a list of scores for each sample"
        self.with_labels = Spearman() if scores == 1 else None
        self.without_labels = [self.with_labels or SpearmanOfLists()]

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        size = max(part.size for part in output.parts)
        if not output.is_float or not all(0 < part.size == max(part.shape, default=1) for part in output.parts):
            return None
        likely = size == 1 and output.is_named("logit|score|rank|relevan|reward")
        likely = likely and len({part.item() for part in output.parts}) >= FEW
        return cls(output.name, size) if given or likely else None

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        return sample.unpadded(outputs[self.outputs[0]]).ravel()

    def view(self, answer: Array | float, names: ClassNames) -> View:
        return View(" ".join(f"{score:.4g}" for score in np.ravel(answer)[:8]))
