"""Telling scores for classes from an embedding, and reading them."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal

import numpy as np

from trtkit.core.arrays import Array
from trtkit.evaluation.task import Output, Unread

EMBEDDING_NAMES = "emb|feat|pool|hidden|descr|latent|cls_?token"
SCORE_NAMES = "logit|prob|class|cls|score|softmax"
REGRESSION_NAMES = "box|offset|coord|landmark|point|delta|regress"
RIVALS = 10  # the likeliest classes that a loss watches; the others are too far behind to win
IMAGENET_WIDTHS = (1000, 1001)  # without and with a background class
WIDEST_EMBEDDING = 8192  # what is wider is taken for a vocabulary
ROUND_WIDTH = 32  # layers come in multiples of this, and sets of classes seldom do
FEW_CLASSES = 50  # a narrower vector of an odd width is likelier a set of classes than a layer
LARGEST_LOGIT = 100  # a softmax saturates long before this, so larger values are the likes of coordinates


def are_probabilities(rows: Array) -> bool:
    """Return whether each row sums to 1, or is the logarithm of one that does."""
    if not rows.size or rows.shape[1] < 2:
        return False
    rows = np.exp(rows) if rows.max() <= 0 else rows
    return bool(rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=0.01))


def probability_sums(values: Iterable[Unread], axis: int | None) -> Iterator[Unread]:
    """Yield the sums of probabilities, or of their exponentials. They show a class that is ruined but wins as often."""
    for name, got, want in values:
        if got.shape == want.shape and want.size:
            with np.errstate(over="ignore"):
                ours, theirs = (np.exp(each) if want.max() <= 0 else each for each in (got, want))
            yield name, ours.sum(axis, np.float64, keepdims=True), theirs.sum(axis, np.float64, keepdims=True)


def meaning(output: Output, axis: int, few_are_classes: bool) -> Literal["scores", "embedding"] | None:
    """Return what the vectors along an axis are, or None if unclear. Logits have no mark, so the width counts."""
    width = output.shape[axis]
    if width < 2 or not output.is_float:
        return None
    rows = output.vectors(axis)
    if are_probabilities(rows):
        return "scores"
    if not output.is_named("logit") and (output.is_named(EMBEDDING_NAMES) or have_unit_length(rows)):
        return "embedding"
    if output.is_named(REGRESSION_NAMES):
        return None
    if output.is_named(SCORE_NAMES):
        return "scores"
    signed = rows.size > 0 and rows.min() < 0
    if signed and (width in IMAGENET_WIDTHS or width > WIDEST_EMBEDDING):
        return "scores"
    if width > ROUND_WIDTH and width % ROUND_WIDTH == 0:
        return "embedding"
    if signed and width >= 5 and (_have_a_winner(rows) or (few_are_classes and width < FEW_CLASSES and width % 8)):
        return "scores"
    return "embedding" if width == ROUND_WIDTH else None


def have_unit_length(rows: Array) -> bool:
    """Return whether each row has been normalized."""
    return rows.size > 0 and bool(np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01))


def _have_a_winner(rows: Array) -> bool:
    """Return whether one value, and not always the same, stands out more than among as many normal numbers."""
    if np.abs(rows).max() > LARGEST_LOGIT:
        return False
    lead = (rows.max(1) - rows.mean(1)) / (rows.std(1) + 1e-12)
    return bool(np.median(lead) > math.sqrt(2 * math.log(rows.shape[1]))) and len(set(rows.argmax(1))) > 1


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def winners(scores: Array, axis: int) -> Array:
    """Return the class with the highest score, or -1 where there is a NaN."""
    return np.where(np.isnan(scores.max(axis)), -1, scores.argmax(axis))


def rival_logits(got: Array, want: Array) -> tuple[Array, Array]:
    """Return both tables' logits for the classes that are likeliest in each row of `want`."""
    rivals = np.argpartition(-want, min(RIVALS, want.shape[1]) - 1, axis=1)[:, :RIVALS]
    ours, theirs = (np.take_along_axis(each, rivals, axis=1).astype(np.float64) for each in (got, want))
    if want.min() >= 0 and np.allclose(want.sum(1, np.float64), 1, atol=1e-3):
        return np.log(np.maximum(ours, 1e-20)), np.log(np.maximum(theirs, 1e-20))
    return ours, theirs
