"""The relative L2 error, which judges any tensor: as a whole, and channel by channel."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.results import OutputError
from trtkit.core.shapes import Dims

COLLAPSE_ERROR = 0.35  # an eighth of the output's energy is then noise, far more than rounding leaves in a sound model
DEFAULT_ERROR = 0.1  # what the default gate allows an output of unknown meaning; a cosine of 0.99 is an error of 0.14
LOST_ERROR = 0.9  # a channel that has become all zeros has an error of 1
FAINT = 100  # a channel with this many times less energy than another has a tenth of its size
CHANNEL_SHARE = 10  # the channels' mean error is divided by this in the loss, so that the whole tensor's leads


@dataclass
class RelativeError:
    """The relative L2 error of one tensor, added up by batch. `axis` is that of the channels, if there is one."""

    axis: int | None
    squares: Array = field(default_factory=lambda: np.zeros((4, 1)))
    compared: int = 0
    undefined: int = 0

    def add(self, got: Array, want: Array) -> None:
        self.squares = self.squares + squares(got, want, self.axis)
        finite = np.count_nonzero(np.isfinite(want))
        self.compared += int(finite)
        # Minus infinity is how a model masks a score.
        self.undefined += int(want.size - finite - np.count_nonzero(want == -np.inf)) if finite < want.size else 0

    @property
    def value(self) -> float:
        return float(root_ratio(self.squares[0].sum(), self.squares[1].sum()))

    def beside(self, usual: "RelativeError") -> float:
        """Return the error relative to the size of the `usual` values, if those are larger than its own."""
        least = usual.squares[1].sum() * self.compared / max(usual.compared, 1)
        return float(root_ratio(self.squares[0].sum(), np.maximum(self.squares[1].sum(), least)))

    def loss(self) -> float:
        """Return the squared error with a part for each channel, so that no search trades scores for coordinates."""
        return self.value**2 + float(np.square(np.minimum(_per_channel(*self.squares[:2]), 1)).mean()) / CHANNEL_SHARE

    def summary(self, name: str, count_lost: bool) -> OutputError:
        difference, reference, got, zeros = self.squares
        whole = OutputError(name, self.value, compared=self.compared, undefined=self.undefined)
        if len(reference) < 2:
            return whole
        errors = _per_channel(difference, reference)
        lost = (errors > LOST_ERROR) & (got < reference / FAINT) & count_lost
        # A channel that a ReLU seldom lets through, and then only faintly, may well vanish.
        lost &= (zeros <= 0) | (reference >= reference.mean() / FAINT)
        worst = int(errors.argmax())
        return replace(
            whole, worst_channel=worst, worst_channel_error=float(errors[worst]), lost_channels=int(lost.sum())
        )


def squares(got: Array, want: Array, axis: int | None) -> Array:
    """Return by channel the sums of squares of the difference, `want` and `got`, and `want`'s surplus of zeros."""
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    if got.shape != want.shape:
        return np.array([[math.inf], [1.0], [1.0], [0.0]])
    known = np.isfinite(want)
    want, got = np.where(known, want, 0), np.where(known, got, 0)
    got = np.where(np.isfinite(got), got, math.inf)
    others = tuple(index for index in range(want.ndim) if axis is None or index != axis % want.ndim)
    sums = [np.square(part).sum(others).reshape(-1) for part in (got - want, want, got)]
    return np.stack([*sums, np.where(want == 0, 1, -1).sum(others).reshape(-1)])


def root_ratio(difference: Array, reference: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(difference == 0, 0.0, np.sqrt(difference / reference))


def relative_error(got: Array, want: Array) -> float:
    """Return `|got - want| / |want|`: infinite for another shape, or a NaN or infinity that `want` lacks."""
    difference, reference, *_ = squares(got, want, None)
    return float(root_ratio(difference, reference)[0])


def channel_axis(shape: Dims) -> int | None:
    """Return the likeliest axis of channels. A dynamic one (-1) is never chosen."""
    if len(shape) == 3:
        return min((axis for axis in (2, 1) if shape[axis] > 0), key=lambda axis: shape[axis], default=None)
    if len(shape) == 4 and shape[1] == shape[2] != shape[3] and shape[3] > 0:
        return 3
    return 1 if len(shape) > 1 and shape[1] > 0 else None


def channel_errors(got: Array, want: Array, axis: int) -> Array:
    got, want = (np.moveaxis(side, axis, -1).reshape(-1, want.shape[axis]) for side in (got, want))
    difference, reference, *_ = squares(got, want, 1)
    return _per_channel(difference, reference)


def _per_channel(difference: Array, reference: Array) -> Array:
    # A channel that is all but zero has no size of its own to be wrong by.
    return root_ratio(difference, np.maximum(reference, reference.mean() * 1e-12))
