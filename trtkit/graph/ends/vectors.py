"""The back ends of a classifier and an embedder. No value in them grows large, so any precision may hold them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from trtkit.graph.ends.tensors import FLOAT, INT32, Tensor

Pooling = Literal["cls", "max", "mean", "weightedmean", "lasttoken"]
_LOWEST, _FAINTEST = -6e4, 1e-4  # within FP16's normal numbers


@dataclass(frozen=True)
class VectorHead:
    """An `output` with `width` values for each sample or, with a `pooling`, for each token that the `mask` leaves.

    The `activation` makes scores into probabilities.
    """

    output: str
    width: int
    activation: Literal["Softmax", "Sigmoid", "Exp"] | None = None
    pooling: Pooling | None = None
    mask: str | None = None


def add_best_classes(scores: Tensor, head: VectorHead, count: int, batch: Any) -> None:
    """Give the likeliest classes. A lone score is that of the second of two."""
    op, scores = scores.op, scores.cast(FLOAT).reshape(-1, head.width)
    scores = op(head.activation, scores) if head.activation else scores
    best, classes = (op.join([1 - scores, scores]) if head.width == 1 else scores).top(count)
    op.give("classes", classes.cast(FLOAT), [batch, count])
    op.give("scores", best, [batch, count])


def add_embedding(vectors: Tensor, mask: Tensor | None, head: VectorHead, batch: Any) -> None:
    """Give each sample's vector, at unit length."""
    op, vectors = vectors.op, vectors.cast(FLOAT)
    if head.pooling == "cls":
        vectors = vectors.slice(0, 1, axis=1)
    elif head.pooling:
        places = op.count(vectors.size(1)).unsqueeze(0) + 1
        weights = places.at_most(1) if mask is None else mask.cast(INT32)
        if head.pooling == "weightedmean":
            weights *= places
        elif head.pooling == "lasttoken":
            weights = (weights * places).equals((weights * places).reduce("Max", 1, keep=True)).cast(INT32)
        real, shares = (weights > 0).unsqueeze(2), weights.cast(FLOAT).unsqueeze(2)
        if head.pooling == "max":
            vectors = real.where(vectors, _LOWEST).reduce("Max", 1)
        else:
            shares /= shares.reduce("Max", 1, keep=True).at_least(1)
            vectors = (real.where(vectors, 0) * shares).reduce("Mean", 1)
    vectors = op("Reshape", vectors, np.array([-1, head.width], np.int64))
    vectors /= op("Abs", vectors).reduce("Max", 1, keep=True).at_least(_FAINTEST)
    length = op("Sqrt", (vectors * vectors).reduce("Sum", 1, keep=True))
    op.give("embedding", vectors / length.at_least(_FAINTEST), [batch, head.width])
