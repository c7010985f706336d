"""Whether a rewritten model still gives its original's answers."""

import logging
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.shapes import Dims
from trtkit.graph.edit import input_specs
from trtkit.graph.ops import is_random

log = logging.getLogger(__name__)

# Of an output's largest magnitude. FP32 rounds at 6e-8, so this leaves room for sums in another order, layer on layer.
TOLERANCE = 1e-3
QUIETEST_CHANNEL = 1e-3  # of the same. A channel below that may be the rounding error of larger values that cancel
MIN_CHANNEL = 32  # elements; fewer may all be near zero by chance
USUAL_SIZE = 64  # of a dynamic axis: small, and a multiple of the stride of 32 that most CNNs have


class OutputCheck:
    """Compares rewritings of the `original` with it, by what `run` returns for each model.

    The original runs once, when it is first needed. If it cannot, nothing is compared, unless the fault is one of
    the user's `real_data`. `subject` names the rewritten model in a note. See `changed_output` for `by_channel`.
    """

    def __init__(
        self,
        original: ir.Model,
        run: Callable[[ir.Model], Arrays],
        subject: str,
        *,
        by_channel: bool = False,
        real_data: bool = False,
    ) -> None:
        self._original, self._run, self._subject = original, run, subject
        self._by_channel, self._real_data = by_channel, real_data

    def fault(self, rewritten: ir.Model) -> str | None:
        """Return what the rewrite does wrong, such as "changes 'y'", or None if nothing shows."""
        if self._expected is None:
            return None
        try:
            name = changed_output(self._run(rewritten), self._expected, self._by_channel)
        except TrtkitError as error:
            return f"breaks the model: {str(error).rstrip('.')}"
        return name and f"changes '{name}'"

    def is_within(self, rewritten: ir.Model, limit: float) -> bool:
        """Return whether the outputs can be compared, and each one's relative L2 error is at most `limit`."""
        if not self._expected:
            return False
        got, norm = self._run(rewritten), np.linalg.norm
        pairs = ((np.asarray(got[name], float), np.asarray(want, float)) for name, want in self._expected.items())
        return all(ours.shape == want.shape and norm(ours - want) <= limit * norm(want) for ours, want in pairs)

    @cached_property
    def _expected(self) -> Arrays | None:
        try:
            if any(map(is_random, self._original.graph.all_nodes())):
                raise TrtkitError("Its outputs are random.")
            return self._run(self._original)
        except TrtkitError as error:
            if self._real_data and isinstance(error, InputError):
                raise
            log.info("The %s model is not compared with the original. %s", self._subject, error)
            return None


def seeded_feed(model: ir.Model, shapes: Mapping[str, Dims] | None = None) -> Arrays:
    """Return inputs that nearly any model takes, at `shapes` if those are given."""
    random, feed = np.random.default_rng(0), {}
    for spec in input_specs(model):
        usual = tuple(size if size >= 0 else USUAL_SIZE if axis else 1 for axis, size in enumerate(spec.shape))
        shape = shapes[spec.name] if shapes else usual
        feed[spec.name] = (random.uniform(0, 1, shape) if "float" in spec.dtype else np.ones(shape)).astype(spec.dtype)
    return feed


def changed_output(got: Arrays, expected: Arrays, by_channel: bool = False) -> str | None:
    """Return the first output that differs by more than rounding explains.

    `by_channel` holds each channel to its own size, so that a detector's boxes cannot hide a change in its scores.
    """
    for name, want in expected.items():
        if isinstance(want, np.ndarray) and want.dtype.kind in "fiub":
            ours, slack = got[name], TOLERANCE * _sizes(want, by_channel)
            if ours.shape != want.shape or not np.isclose(ours, want, rtol=0, atol=slack, equal_nan=True).all():
                return name
    return None


def _sizes(array: Array, by_channel: bool) -> Array:
    """Return for each element the largest magnitude of the tensor, or of the quietest channel that it lies in."""
    magnitudes = np.where(np.isfinite(array), np.abs(array.astype(np.float32)), 0)
    sizes = whole = np.asarray(magnitudes.max(initial=0))
    for axis, count in enumerate(array.shape if by_channel else ()):
        if array.size >= MIN_CHANNEL * count > 0:
            others = tuple(index for index in range(array.ndim) if index != axis)
            sizes = np.minimum(sizes, magnitudes.max(others, keepdims=True))
    return np.asarray(np.maximum(sizes, whole * QUIETEST_CHANNEL))
