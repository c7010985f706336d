"""The outputs whose L2 error says little of their task, so that a search follows another loss for them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trtkit.core.arrays import Arrays
from trtkit.core.shapes import Dims, TensorSpec
from trtkit.data.dataset import Batch
from trtkit.evaluation.box_loss import BoxLoss, find_head
from trtkit.evaluation.boxes.layout import Layout
from trtkit.evaluation.judge import seen_outputs
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.tally import Tally
from trtkit.evaluation.token_loss import TokenLoss, find_token_scores


@dataclass(frozen=True)
class Focus:
    """`head` is the layout of a detector's candidates, and `tokens` are the outputs with scores at each position."""

    head: Layout | None = None
    tokens: Sequence[str] = ()

    @classmethod
    def of(
        cls, batches: Sequence[Batch], answers: Sequence[Arrays], inputs: Sequence[TensorSpec], mask: str | None
    ) -> "Focus":
        if head := find_head(batches, answers, inputs):
            return cls(head)
        return cls(tokens=find_token_scores(seen_outputs(batches, answers, inputs, mask)))

    def tally(self, shapes: Mapping[str, Dims], scorecard: Scorecard | None = None) -> Tally:
        boxes = BoxLoss(self.head) if self.head else None
        return Tally(shapes, scorecard, boxes, {name: TokenLoss() for name in self.tokens})
