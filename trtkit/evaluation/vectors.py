"""Telling scores for classes from an embedding, and reading them."""

import math
from typing import Literal

import numpy as np

from trtkit.core.arrays import Array
from trtkit.evaluation.task import Output

EMBEDDING_NAMES = "emb|feat|pool|hidden|descr|latent|cls_?token"
SCORE_NAMES = "logit|prob|class|cls|score|softmax"
REGRESSION_NAMES = "box|offset|coord|landmark|point|delta|regress"
RIVALS = 10


def are_probabilities(rows: Array) -> bool:
    """Whether each row sums to 1, or is the logarithm of one that does."""
    if not rows.size or rows.shape[1] < 2:
        return False
    rows = np.exp(rows) if rows.max() <= 0 else rows
    return bool(rows.min() >= 0 and np.allclose(rows.sum(1), 1, atol=0.01))


def meaning(output: Output, axis: int, few_are_classes: bool) -> Literal["scores", "embedding"] | None:
    """What the vectors along an axis are, or None if that is unclear. Logits have no mark, so the width counts."""
    width = output.shape[axis]
    if width < 2 or not output.is_float:
        return None
    rows = output.vectors(axis)
    if are_probabilities(rows):
        return "scores"
    if not output.is_named("logit") and (output.is_named(EMBEDDING_NAMES) or _have_unit_length(rows)):
        return "embedding"
    if output.is_named(REGRESSION_NAMES):
        return None
    if output.is_named(SCORE_NAMES):
        return "scores"
    signed = rows.size > 0 and rows.min() < 0
    # ImageNet's classes, or a vocabulary.
    if signed and (width in (1000, 1001) or width > 8192):
        return "scores"
    # Layers come in round widths, and sets of classes seldom do.
    if width >= 64 and width % 32 == 0:
        return "embedding"
    if signed and width >= 5 and (_have_a_winner(rows) or (few_are_classes and width < 50 and width % 8)):
        return "scores"
    return "embedding" if width == 32 else None


def _have_unit_length(rows: Array) -> bool:
    return rows.size > 0 and bool(np.allclose(np.linalg.norm(rows, axis=1), 1, atol=0.01))


def _have_a_winner(rows: Array) -> bool:
    """Whether a value stands out more than the largest of as many normal numbers would, and not always the same one."""
    if np.abs(rows).max() > 100:  # such as coordinates
        return False
    lead = (rows.max(1) - rows.mean(1)) / (rows.std(1) + 1e-12)
    return bool(np.median(lead) > math.sqrt(2 * math.log(rows.shape[1]))) and len(set(rows.argmax(1))) > 1


def winners(scores: Array, axis: int) -> Array:
    """The class with the highest score, or -1 where there is a NaN."""
    return np.where(np.isnan(scores.max(axis)), -1, scores.argmax(axis))


def rival_logits(got: Array, want: Array) -> tuple[Array, Array]:
    """Both tables' logits for the classes that are likeliest in each row of `want`."""
    rivals = np.argpartition(-want, min(RIVALS, want.shape[1]) - 1, axis=1)[:, :RIVALS]
    ours, theirs = (np.take_along_axis(each, rivals, axis=1).astype(np.float64) for each in (got, want))
    if want.min() >= 0 and np.allclose(want.sum(1, np.float64), 1, atol=1e-3):
        return np.log(np.maximum(ours, 1e-20)), np.log(np.maximum(theirs, 1e-20))
    return ours, theirs
