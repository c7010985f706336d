"""How far one set of outputs is from another."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.results import Accuracy, OutputError
from trtkit.core.shapes import Dims
from trtkit.evaluation import boxes

COLLAPSE_ERROR = 0.35
COLLAPSE_AGREEMENT = {"top-1": 0.8, "boxes": 0.5}
RIVALS = 10


def _squares(got: Array, want: Array, axis: int | None) -> Array:
    """For each channel: sums of squares of the difference, of `want` and of `got`, and `want`'s surplus of zeros."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape:
        return np.array([[math.inf], [1.0], [1.0], [0.0]])
    known = np.isfinite(want)
    want, got = np.where(known, want, 0), np.where(known, got, 0)
    got = np.where(np.isfinite(got), got, math.inf)
    others = tuple(index for index in range(want.ndim) if axis is None or index != axis % want.ndim)
    sums = [np.square(part).sum(others).reshape(-1) for part in (got - want, want, got)]
    return np.stack([*sums, np.where(want == 0, 1, -1).sum(others).reshape(-1)])


def _ratio(difference: Array, reference: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference == 0, 0.0, np.sqrt(difference / reference))


def relative_error(got: Array, want: Array) -> float:
    """`|got - want| / |want|`. It is infinite for another shape, or a NaN or infinity that `want` lacks."""
    difference, reference, *_ = _squares(got, want, None)
    return float(_ratio(difference, reference)[0])


def channel_axis(shape: Dims) -> int | None:
    """The likeliest axis of channels. A dynamic one (-1) is never chosen."""
    if len(shape) == 3:
        return min((axis for axis in (2, 1) if shape[axis] > 0), key=lambda axis: shape[axis], default=None)
    if len(shape) == 4 and shape[1] == shape[2] != shape[3] and shape[3] > 0:
        return 3
    return 1 if len(shape) > 1 and shape[1] > 0 else None


def channel_errors(got: Array, want: Array) -> Array | None:
    axis = channel_axis(want.shape)
    if axis is None or got.shape != want.shape:
        return None
    difference, reference, *_ = _squares(got, want, axis)
    return _per_channel(difference, reference)


def _per_channel(difference: Array, reference: Array) -> Array:
    # A channel that is all but zero has no size of its own to be wrong by.
    return _ratio(difference, np.maximum(reference, reference.mean() * 1e-12))


def is_class_scores(name: str, shape: Dims) -> bool:
    flat = len(shape) >= 2 and shape[1] > 1 and all(size == 1 for size in shape[2:])
    return flat and not re.search("embed|feat|pool|hidden|box", name.lower())


@dataclass
class Tally:
    """Accumulates a comparison batch by batch. `shapes` has each output's shape, with -1 where it varies."""

    shapes: Mapping[str, Dims]
    samples: int = 0
    squares: dict[str, Array] = field(default_factory=dict)
    agreement_kind: str | None = None
    agreeing: int = 0
    judged: int = 0
    rivalry: float = 0.0

    def add(self, got: Mapping[str, Array], want: Mapping[str, Array], count: int, mask: Array | None = None) -> None:
        self.samples += count
        whole = []
        for name, shape in self.shapes.items():
            ours, theirs = got[name], want[name]
            axis = channel_axis(shape)
            if ours.shape == theirs.shape and mask is not None and theirs.shape[: mask.ndim] == mask.shape:
                ours, theirs = ours[mask != 0], theirs[mask != 0]
                axis = -1 if theirs.ndim > 1 and shape[-1] > 0 else None
            elif theirs.dtype.kind == "f" and ours.shape == theirs.shape:
                whole.append(name)
            self.squares[name] = self.squares.get(name, 0) + _squares(ours, theirs, axis)
        # One output is judged for agreement. By shape alone, a regression looks like class scores too.
        for name in sorted(whole, key=lambda name: not re.search("logit|prob|class|cls|score", name.lower())):
            if self._judge(name, got[name], want[name]):
                break

    def _judge(self, name: str, got: Array, want: Array) -> bool:
        if is_class_scores(name, self.shapes[name]):
            got, want = (array.reshape(len(array), -1).astype(np.float64) for array in (got, want))
            kind, agreeing, judged = "top-1", int((got.argmax(1) == want.argmax(1)).sum()), len(want)
            self.rivalry += _rivalry(got, want)
        elif boxes.is_detection_head(want):
            kind, (agreeing, judged) = "boxes", boxes.match(got, want)
        else:
            return False
        self.agreement_kind = kind
        self.agreeing += agreeing
        self.judged += judged
        return True

    def loss(self) -> float:
        """What calibration minimizes. Every channel counts, so that scores are not traded away for coordinates."""
        total = 0.0
        for difference, reference, *_ in self.squares.values():
            whole = float(_ratio(difference.sum(), reference.sum())) ** 2
            total += whole + float(np.square(np.minimum(_per_channel(difference, reference), 1)).mean()) / 10
        if self.agreement_kind == "top-1" and math.isfinite(total):
            # Most of the L2 error lies in classes that never matter. The geometric mean weighs both views alike.
            return math.sqrt(total * (self.rivalry / self.judged + 1e-12))
        return total

    def accuracy(self, ran_on: str, held_out: bool, shapes: Sequence[str] = ()) -> Accuracy:
        outputs = tuple(self._output(name) for name in self.squares)
        error = max(output.error for output in outputs)
        agreement = self.agreeing / self.judged if self.judged else None
        collapsed = error > COLLAPSE_ERROR or any(output.lost_channels for output in outputs)
        # Near-ties flip under any rounding, so a few samples or a small error prove no collapse.
        if agreement is not None and self.agreement_kind and self.judged >= 8 and error > 0.02:
            collapsed |= agreement < COLLAPSE_AGREEMENT[self.agreement_kind]
        kind = self.agreement_kind if self.judged else None
        return Accuracy(ran_on, self.samples, held_out, error, outputs, agreement, kind, collapsed, tuple(shapes))

    def _output(self, name: str) -> OutputError:
        difference, reference, got, zeros = self.squares[name]
        error = float(_ratio(difference.sum(), reference.sum()))
        if len(reference) < 2:
            return OutputError(name, error)
        errors = _per_channel(difference, reference)
        # A class's score may well vanish when none of a few samples is near that class.
        vanished = (errors > 0.9) & (got < reference / 100) & (not is_class_scores(name, self.shapes[name]))
        # So may a channel that a ReLU seldom lets through, and then only faintly.
        vanished &= (zeros <= 0) | (reference >= reference.mean() / 100)
        return OutputError(name, error, int(errors.argmax()), float(errors.max()), int(vanished.sum()))


def _rivalry(got: Array, want: Array) -> float:
    """Summed over samples: how much the logits of the likeliest classes move against each other.

    This is what KL divergence and agreement follow, but those rest on the few samples that are close calls.
    """
    if want.min() >= 0 and np.allclose(want.sum(1), 1, atol=1e-3):
        got, want = np.log(np.maximum(got, 1e-20)), np.log(np.maximum(want, 1e-20))
    with np.errstate(invalid="ignore"):
        moved = np.take_along_axis(got - want, np.argsort(-want, axis=1)[:, :RIVALS], axis=1)
        return float(np.nansum(moved.var(1)))
