"""A vector for each sample, or for each of its tokens."""

import math
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.evaluation.metric import Mean, Metric, Total
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.vectors import EMBEDDING_NAMES, meaning

NEIGHBOURS = 10


class Cosine(Mean):
    names = ("cosine",)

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


class Embed(Task):
    kind = "embed"
    floor = 0.9
    default_drop = 0.01
    without_labels = (Cosine(), Neighbours())

    def __init__(self, output: str, width: int, by_token: bool) -> None:
        self.outputs, self._by_token = (output,), by_token
        self.description = f"{width:,} values for each {'token' if by_token else 'sample'}"

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape, size = output.shape, math.prod(output.shape)
        if not output.is_float or size < 2:
            return None
        if len(shape) == 3 and shape[2] > 1:
            if output.is_map and not (given or output.is_named(EMBEDDING_NAMES)):
                return None
            likely = meaning(output, -1, few_are_classes=False) == "embedding"
            return cls(output.name, shape[2], by_token=True) if given or likely else None
        likely = size in shape[1:] and meaning(output, shape.index(size), few_are_classes=False) == "embedding"
        return cls(output.name, size, by_token=False) if given or likely else None

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        array = outputs[self.outputs[0]]
        vectors = sample.unpadded(array).reshape(-1, array.shape[-1]) if self._by_token else sample.part(array).ravel()
        return np.atleast_2d(vectors).astype(np.float64)


def _unit(vectors: Array) -> Array:
    """Scale vectors to length 1. One with no direction becomes zero, which is like no other."""
    with np.errstate(all="ignore"):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.where(np.isfinite(unit).all(1, keepdims=True), unit, 0)


def _nearest(vectors: Array, count: int) -> Array:
    similarity = vectors @ vectors.T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity, axis=1, kind="stable")[:, :count]
