"""A vector for each sample, or for each of its tokens."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Mean, Metric, Total
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Pair, Task, Unread
from trtkit.evaluation.tasks.rank import correlation
from trtkit.evaluation.vectors import EMBEDDING_NAMES, meaning

NEIGHBOURS = 10


class Cosine(Mean):
    names = ("cosine",)
    counts_hits = False

    def measure(self, got: Array, want: Array) -> tuple[float, int] | None:
        known = np.isfinite(want).all(1) & want.any(1)
        if not known.any():
            return None
        same = float((_unit(got[known]) * _unit(want[known])).sum()) if got.shape == want.shape else 0.0
        return same, int(known.sum())


class Neighbours(Metric):
    """The share of each sample's nearest samples that the reference finds too. Tokens are averaged."""

    limit = 1000  # every pair is compared, and the vectors have to be kept

    def measure(self, got: Array, want: Array) -> Array | None:
        if not (want.any() and np.isfinite(want).all()):
            return None
        ours = got if got.shape == want.shape else np.zeros_like(want)
        return _unit(np.stack([ours.mean(0), want.mean(0)])).astype(np.float32)

    def total(self, kept: Sequence[Array]) -> Total:
        # Among few samples, nearly all are one another's ten nearest.
        count = min(NEIGHBOURS, len(kept) // 4)
        if not count or len({pair.shape for pair in kept}) > 1:
            return lambda counts: {"neighbours": math.nan}
        got, want = (_nearest(vectors, count) for vectors in np.stack(kept, 1))
        shares = (got[:, :, np.newaxis] == want[:, np.newaxis]).sum((1, 2)) / count
        shares[[not pair[0].any() for pair in kept]] = 0
        return lambda counts: {"neighbours": float(counts @ shares / counts.sum())}


class PairSpearman(Metric):
    """Spearman's correlation of the pairs' cosines with their labels, as STS is scored. Tokens are averaged."""

    def measure(self, got: Array, want: Pair) -> tuple[Array, Pair]:
        return _unit(got.mean(0, keepdims=True))[0].astype(np.float32), want

    def total(self, kept: Sequence[tuple[Array, Pair]]) -> Total:
        pairs = _pairs(kept)
        cosines = np.array([kept[first][0] @ kept[second][0] for first, second in pairs])
        spearman = correlation(cosines, np.array([kept[first][1].score for first, _ in pairs]))
        # A pair counts as often as its first half was drawn.
        firsts = [first for first, _ in pairs]
        return lambda counts: {"spearman": spearman(counts[firsts])}

    def judged(self, kept: Sequence[tuple[Array, Pair]]) -> int:
        return len(_pairs(kept))


class Embed(Task):
    """Vectors. The tokens of a text, which an attention mask marks, are `pooled` into their mean."""

    kind = "embed"
    floor = 0.9
    default_drop = 0.01
    chance = 0.1
    chance_causes = "the tokenizer, and that a higher label means a closer pair"
    with_labels = PairSpearman()
    without_labels = (Cosine(), Neighbours())

    def __init__(self, output: str, width: int, by_token: bool, pooled: bool = False) -> None:
        self.outputs, self.by_token, self._pooled = (output,), by_token, pooled
        self.description = f"{width:,} values for each {'token' if by_token else 'sample'}"
        self.description += ", pooled by their mean" if pooled else ""

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape, size = output.shape, math.prod(output.shape)
        if not output.is_float or size < 2:
            return None
        if len(shape) == 3 and shape[2] > 1:
            if output.is_map and not (given or output.is_named(EMBEDDING_NAMES)):
                return None
            likely = meaning(output, -1, few_are_classes=False) == "embedding"
            return cls(output.name, shape[2], by_token=True, pooled=output.padded) if given or likely else None
        likely = size in shape[1:] and meaning(output, shape.index(size), few_are_classes=False) == "embedding"
        return cls(output.name, size, by_token=False) if given or likely else None

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        vectors = self._vectors(outputs, sample)
        return vectors.mean(0, keepdims=True) if self._pooled else vectors

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        """Yield the directions: where all vectors point much the same way, one for every input has a fine cosine."""
        yield self.outputs[0], _unit(self.read(got, sample)), _unit(self.read(want, sample))
        if self._pooled:  # some embedders take the first token instead
            yield self.outputs[0], _unit(self._vectors(got, sample)[:1]), _unit(self._vectors(want, sample)[:1])

    def _vectors(self, outputs: Arrays, sample: Sample) -> Array:
        array = outputs[self.outputs[0]]
        vectors = sample.unpadded(array).reshape(-1, array.shape[-1]) if self.by_token else sample.part(array).ravel()
        return np.atleast_2d(vectors).astype(np.float64)


def _pairs(kept: Sequence[tuple[Array, Pair]]) -> list[tuple[int, int]]:
    """Return the places of the two halves of each pair that has both."""
    firsts: dict[int, int] = {}
    places = ((firsts.setdefault(pair.number, place), place) for place, (_, pair) in enumerate(kept))
    return [(first, second) for first, second in places if first != second]


def _unit(vectors: Array) -> Array:
    """Scale vectors to length 1. One with no direction becomes zero, which is like no other."""
    with np.errstate(all="ignore"):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(np.isfinite(unit).all(1, keepdims=True), unit, 0)


def _nearest(vectors: Array, count: int) -> Array:
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1, kind="stable")[:, :count]
