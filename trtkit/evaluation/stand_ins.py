"""Smooth stand-ins for counted answers, which tell on a few samples what a task's metric would need thousands for."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.scores import FLIPS, SCORE_ERROR
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, compare
from trtkit.evaluation.boxes.precision import Criterion
from trtkit.evaluation.metric import StandIn
from trtkit.evaluation.sample import Sample

RIVALS = 4  # classes behind the winner
CLOSE = 0.25  # of the winners' mean lead: the weight of a rival that is this much further behind falls by e
PRIOR = 8  # decisions that stand for the close calls which a few samples may lack
# Close calls for each unit of logit. ResNet-18 and EfficientNet-B0 have 0.18 and 0.17 on ImageNet's photographs. Harder
# data has more, but a close call is as often turned right as wrong, so they are not held against the model.
MOST_CLOSE_CALLS = 0.2
LAST_RIVAL = 6  # logits behind the winner, which is about where an ImageNet classifier has it
LEAST_PROBABILITY = 1e-4  # half precision keeps few digits of a smaller one, and no answer depends on it

SEEN = 0.1  # a box with a lower score is seldom right, and has little weight in mAP
BEST_BOXES = 20  # behind so many in its picture, the same goes for any box that is not confident. A DETR gives hundreds
ENOUGH_BOXES = 2 * 8 * CONFIDENT**2  # in squared scores: eight barely confident boxes on each side, or one sure one
LIKELIEST = 100  # candidates in a picture, as many as COCO scores
LEAST_SCORE = 1e-6  # near the least that FP16 holds


class Flips(StandIn):
    """The share of winners that can be expected to change: how many are close calls, times how far those move.

    `scores` gives a sample's rows of class scores. ResNet-18 and EfficientNet-B0 were quantized more or less finely, so
    that they changed 2% to 10% of 400 answers, and this was within a third of that. At 3% they lost 0.5 to 1.5 points
    of top-1. KL divergence was no guide: it was then 0.009 for the one and 0.07 for the other. For DistilBERT on SST-2
    it is 1.7% where 0.7% changed.
    """

    def __init__(self, scores: Callable[[Arrays, Sample], Array]) -> None:
        self._scores = scores

    def measure(self, got: Arrays, want: Arrays, sample: Sample, answers: tuple[Any, Any]) -> Array:
        """Return a row for each decision: whether it changed, the winner's leads, and how far each of those moved."""
        ours, theirs = self._scores(got, sample), self._scores(want, sample)
        ours = ours if ours.shape == theirs.shape else np.full_like(theirs, np.nan)
        known, count = np.isfinite(theirs.max(1)), min(RIVALS + 1, theirs.shape[1])
        best = np.argpartition(-theirs, count - 1, axis=1)[:, :count]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(theirs, best, 1), 1, kind="stable"), 1)
        pair = np.stack([np.take_along_axis(each, best, 1)[known] for each in (ours, theirs)]).astype(np.float64)
        if theirs.size and theirs.min() >= 0 and np.allclose(theirs.sum(1, np.float64), 1, atol=0.01):
            pair = np.log(np.maximum(pair, LEAST_PROBABILITY))
        with np.errstate(invalid="ignore"):
            now, leads = pair[..., :1] - pair[..., 1:]
            moved = np.where(np.isfinite(leads), np.abs(now - leads), 0)  # minus infinity masks a class
        return np.column_stack([(ours.argmax(1) != theirs.argmax(1))[known], leads, moved])

    def values(self, kept: Sequence[Array]) -> dict[str, float]:
        changed, leads, moved = _columns(kept)
        lead = leads[:, 0]
        if not lead.size or not (mean := lead.mean()):
            return {}
        rivals = np.exp((lead[:, np.newaxis] - leads) / (CLOSE * mean))
        moves = (rivals * moved).sum(1) / rivals.sum(1) / 2  # half of them are towards the winner
        # A kernel for the density of leads at zero. It is exact if they are distributed exponentially, as in the prior.
        kernel, count = np.exp(-lead / (CLOSE * mean)) * (1 + CLOSE) / (CLOSE * mean), len(lead) + PRIOR
        close = (np.minimum(kernel * moves, 0.5).sum() + PRIOR * np.median(moves) / mean) / count
        # Scores with a smaller lead may be no logits. Their unit is then taken from how far the last rival is behind.
        unit = 1 if mean >= 1 else min(np.median(leads[:, -1]) / LAST_RIVAL, 1)
        close *= min(MOST_CLOSE_CALLS * count / (kernel.sum() + PRIOR / mean) / max(unit, 1e-30), 1)
        clear = (changed * (lead > 2 * CLOSE * mean)).mean()
        return {FLIPS: float(close + clear) if np.isfinite(moved).all() else math.inf}


def _columns(kept: Sequence[Array]) -> list[Array]:
    table = np.concatenate([each for each in kept if each.shape[1] == kept[0].shape[1]])
    table = table[np.isfinite(table[:, 1])]
    return [table[:, 0], *np.hsplit(table[:, 1:], 2)]


class UnsureFlips(Flips):
    """The same for synthetic samples, where nearly every call is close. Real data is taken to have the usual share."""

    def values(self, kept: Sequence[Array]) -> dict[str, float]:
        moved = _columns(kept)[2]
        return {FLIPS: float(np.nan_to_num(MOST_CLOSE_CALLS * moved.mean() / 2, nan=math.inf))} if moved.size else {}


class ScoreError(StandIn):
    """The relative error of the logarithms of the likeliest candidates' scores, which needs no box in the samples."""

    def __init__(self, scores: Callable[[Arrays, Sample], Array]) -> None:
        self._scores = scores

    def measure(self, got: Arrays, want: Arrays, sample: Sample, answers: tuple[Any, Any]) -> tuple[float, float]:
        ours, theirs = (np.log(np.maximum(self._scores(each, sample), LEAST_SCORE)) for each in (got, want))
        best = np.argsort(-np.maximum(ours, theirs))[:LIKELIEST]
        return float(np.square(ours - theirs)[best].sum()), float(np.maximum(np.square(theirs[best]), 1).sum())

    def values(self, kept: Sequence[tuple[float, float]]) -> dict[str, float]:
        error, size = np.sum(kept, 0).tolist()
        return {SCORE_ERROR: math.sqrt(error / size)} if size else {}


class BoxChange(StandIn):
    """The squared errors of matched boxes' scores and overlaps, over the squares of the scores, by each criterion.

    A box that the other side lacks is wrong by its whole score. docs/gates.md has the mAP that was lost at each figure.
    """

    def __init__(self, criteria: Sequence[Criterion]) -> None:
        self._criteria = criteria

    def measure(self, got: Arrays, want: Arrays, sample: Sample, answers: tuple[Boxes, Boxes]) -> Array:
        """Return the sum of the errors by each criterion, and then that of the squared scores."""
        sums = np.zeros(len(self._criteria) + 1)
        for first, second in (answers, answers[::-1]):
            least = np.clip(np.sort(first.scores)[-BEST_BOXES:].min(initial=1), SEEN, CONFIDENT)
            seen, others = first[first.scores >= least], second[second.scores >= SEEN / 4]
            squares = np.square(seen.scores.astype(np.float64))
            for index, criterion in enumerate(self._criteria):
                lost = 1 - compare(others, seen, criterion.similarity).clip(0, 1)
                # mAP's thresholds span 0.5 to 1, so an overlap of 0.5 is as bad as the loss of the whole score.
                errors = np.square(others.scores[:, np.newaxis] - seen.scores) + 4 * squares * np.square(lost)
                sums[index] += np.minimum(errors.min(0, initial=np.inf), squares)[~criterion.ignored(seen)].sum()
            sums[-1] += squares.sum()
        return sums

    def values(self, kept: Sequence[Array]) -> dict[str, float]:
        *errors, squares = np.sum(kept, 0).tolist()
        names = [f"the change of the {'masks' if each.name == 'mask_map' else 'boxes'}" for each in self._criteria]
        return {name: error / squares for name, error in zip(names, errors, strict=True) if squares >= ENOUGH_BOXES}
