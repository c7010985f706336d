"""The first and the last token of an answer within a text, as extractive question answering gives them."""

from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.scores import MOST_FLIPS
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.stand_ins import Flips, UnsureFlips
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, View
from trtkit.evaluation.tasks.sequence import PositionAgreement, TokenAgreement
from trtkit.evaluation.vectors import winners


class Span(Task):
    kind = "span"
    evident = True
    picks_a_class = True
    floor = 0.7
    evidence = FEW
    # Half a classifier's, since an answer changes with either end. At 0.007, DistilBERT changed 1.2% of 253 answers.
    default_drop = MOST_FLIPS / 2
    description = "the tokens at which an answer starts and ends"
    without_labels = (PositionAgreement(),)

    def __init__(self, start: str, end: str) -> None:
        self.outputs = start, end
        self.agreement = TokenAgreement(self)
        self.stand_in, self.synthetic_stand_in = Flips(self._score_rows), UnsureFlips(self._score_rows)

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        if not (output.is_float and len(output.shape) == 2):
            return None
        alike = [other for other in others if other.is_float and other.shape == output.shape]
        named = [other for other in alike if output.is_named("^start_(logit|score|prob)") and other.is_named("^end_")]
        ends = named or (alike if given else [])
        return cls(output.name, ends[0].name) if ends else None

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        return winners(self._score_rows(outputs, sample), 1)

    def _score_rows(self, outputs: Arrays, sample: Sample) -> Array:
        return np.stack([sample.unpadded(outputs[name]).ravel() for name in self.outputs])

    def view(self, answer: Array, names: ClassNames) -> View:
        return View(f"tokens {answer[0]} to {answer[1]}")
