"""A token at each position: a language model, a tagger, or a CTC model that reads text or speech."""

from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.scores import MOST_FLIPS
from trtkit.evaluation.metric import Agreement, Loss, Mean
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.stand_ins import Flips, UnsureFlips
from trtkit.evaluation.task import FEW, ClassNames, Output, Task, Unread, View
from trtkit.evaluation.vectors import (
    WIDEST_EMBEDDING,
    are_probabilities,
    meaning,
    probability_sums,
    rival_logits,
    winners,
)


class PositionAgreement(Mean):
    names = ("agreement",)

    def measure(self, got: Array, want: Array) -> tuple[int, int] | None:
        known, length = want >= 0, min(len(got), len(want))
        agreeing = int(((got[:length] == want[:length]) & known[:length]).sum())
        return (agreeing, int(known.sum()) + len(got) - length) if known.any() else None

    def judged(self, kept: Sequence[tuple[int, int]]) -> int:
        return sum(positions for _, positions in kept)


class Reading(Mean):
    """How much of the two texts is the same once repeats and blanks are gone, as CTC decodes them."""

    names = ("reading",)

    def __init__(self, blank: int) -> None:
        self._blank = blank

    def measure(self, got: Array, want: Array) -> tuple[int, int] | None:
        if (want < 0).any():
            return None
        ours, theirs = _decode(got, self._blank), _decode(want, self._blank)
        same = sum(block.size for block in SequenceMatcher(None, ours, theirs, autojunk=False).get_matching_blocks())
        return same, max(len(ours), len(theirs))


class TokenAgreement(Agreement):
    """The share of positions that have the reference's token."""

    kind = "token"

    def __init__(self, task: Task) -> None:
        self.outputs, self._read = task.outputs, task.read

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        for sample in case.samples:
            yield PositionAgreement().measure(self._read(got, sample), self._read(case.want, sample)) or (0, 0)


class TokenLoss(Loss):
    """How far the logits of each position's likeliest tokens move against each other, over how far apart they lie.

    Much of a language model's L2 error is a shift of all its logits alike, which changes no probability.
    """

    def measure(self, case: Case, got: Arrays) -> Iterator[tuple[float, float]]:
        ours, theirs = case.pair(got, self.outputs[0])
        if ours.shape != theirs.shape or not theirs.size:
            return
        ours, theirs = rival_logits(*(array.reshape(-1, theirs.shape[-1]) for array in (ours, theirs)))
        # Minus infinity is how a model masks a token.
        known = np.isfinite(ours) & np.isfinite(theirs)
        masked = [np.ma.array(each, mask=~known) for each in (ours, theirs)]
        yield float((masked[0] - masked[1]).var(1).filled(0).sum()), float(masked[1].var(1).filled(0).sum())


class Tokens(Task):
    kind = "sequence"
    ragged = True
    evident = True
    picks_a_class = True
    gated = ("reading",)  # nearly all positions are blank, so losing letters hardly moves the agreement
    floor = 0.7
    evidence = FEW
    default_drop = MOST_FLIPS

    def __init__(
        self, output: str, classes: int | None, blank: int | None, certain: bool = True, softmax: bool = False
    ) -> None:
        self.certain, self._softmax = certain or softmax, softmax
        self.outputs, self.classes, self._blank = (output,), classes, blank
        self.without_labels = [PositionAgreement(), *([] if blank is None else [Reading(blank)])]
        self.agreement, self.stand_in = TokenAgreement(self), Flips(self._score_rows) if classes else None
        self.synthetic_stand_in = self.stand_in and UnsureFlips(self._score_rows)
        self.description = f"{classes:,} classes at each position" if classes else "a token at each position"
        self.description += "" if blank is None else f", with {blank} as the blank"

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        shape = output.shape
        if not output.is_float:
            likely = output.padded or output.is_named("token|ids|seq|text|tag")
            return cls(output.name, None, None) if len(shape) == 2 and (given or likely) else None
        if len(shape) < 2 or shape[-1] < 2:
            return None
        by_position = len(shape) == 3 and not output.is_map
        if not (given or (by_position and meaning(output, -1, few_are_classes=output.padded) == "scores")):
            return None
        rows = output.vectors()
        tokens = rows.argmax(1)
        blank = next((index for index in (0, shape[-1] - 1) if 3 * (tokens == index).sum() > len(tokens)), None)
        vocabulary = shape[-1] > WIDEST_EMBEDDING and output.is_named("logit")
        return cls(output.name, shape[-1], blank, certain=vocabulary, softmax=are_probabilities(rows))

    def read(self, outputs: Arrays, sample: Sample) -> Array:
        part = sample.unpadded(outputs[self.outputs[0]])
        return (winners(part, -1) if self.classes else part).ravel().astype(np.int64)

    def _score_rows(self, outputs: Arrays, sample: Sample) -> Array:
        part = sample.unpadded(outputs[self.outputs[0]])
        return part.reshape(-1, part.shape[-1])

    def unread(self, got: Arrays, want: Arrays, sample: Sample, confirmed: bool) -> Iterator[Unread]:
        return probability_sums(self.everything(got, want, sample) if self._softmax and not confirmed else (), -1)

    def search_loss(self, cases: Sequence[Case]) -> Loss | None:
        return TokenLoss(*self.outputs) if self.classes else None

    def collapsed(self, values: Mapping[str, float]) -> bool:
        """Judge by the reading if there is one: losing every letter moves few positions, and a late one is no fault."""
        reading = values.get("reading", np.nan)
        return (values["agreement"] if np.isnan(reading) else reading) < self.floor

    def view(self, answer: Array, names: ClassNames) -> View:
        tokens = answer.tolist() if self._blank is None else _decode(answer, self._blank)
        return View(" ".join(map(str, tokens[:24])) + (" ..." if len(tokens) > 24 else "") or "nothing")


def _decode(tokens: Array, blank: int) -> list[int]:
    return [token for token, _ in groupby(tokens.tolist()) if token != blank]
