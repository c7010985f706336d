"""A smooth stand-in for the tokens that a model picks at each position, which a search can follow on a few samples.

Much of a language model's L2 error is a shift of all its logits alike, which changes no probability.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trtkit.core.arrays import Array
from trtkit.evaluation.recognition import find_tasks
from trtkit.evaluation.task import Output
from trtkit.evaluation.tasks.sequence import Tokens
from trtkit.evaluation.vectors import rival_logits


def find_token_scores(outputs: Sequence[Output]) -> list[str]:
    """The outputs that have scores for classes at each position."""
    return [task.outputs[0] for task in find_tasks(outputs, {}) if isinstance(task, Tokens) and task.classes]


@dataclass
class TokenLoss:
    """How far the logits of each position's likeliest tokens move against each other, over how far apart they lie."""

    moved: float = 0.0
    spread: float = 0.0

    def add(self, got: Array, want: Array) -> None:
        if got.shape != want.shape or not want.size:
            return
        ours, theirs = rival_logits(*(array.reshape(-1, want.shape[-1]) for array in (got, want)))
        # Minus infinity is how a model masks a token.
        known = np.isfinite(ours) & np.isfinite(theirs)
        ours, theirs = (np.ma.array(each, mask=~known) for each in (ours, theirs))
        self.moved += float((ours - theirs).var(1).filled(0).sum())
        self.spread += float(theirs.var(1).filled(0).sum())

    @property
    def value(self) -> float:
        return self.moved / self.spread if self.spread else 0.0
