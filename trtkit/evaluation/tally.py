"""The metrics of all of a model's outputs, added up together."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from trtkit.core.arrays import Array, Arrays
from trtkit.core.results import Accuracy, OutputError
from trtkit.core.scores import TaskScore
from trtkit.core.shapes import Dims
from trtkit.evaluation.agreement import Agreement, find_agreements, is_class_scores
from trtkit.evaluation.box_loss import BoxLoss
from trtkit.evaluation.error import COLLAPSE_ERROR, RelativeError, channel_axis
from trtkit.evaluation.intervals import figures_of
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.scorecard import Scorecard
from trtkit.evaluation.task import FEW
from trtkit.evaluation.tasks.tensor import Error
from trtkit.evaluation.token_loss import TokenLoss

SLIGHT_ERROR = 0.02  # near-ties flip under any rounding, so decisions that differ under this error prove no collapse
REPLACED = 0.9  # the part of an output's L2 loss that its task's own loss stands in for
_PICKS_A_CLASS = ("classify", "sequence", "segment")


@dataclass
class Tally:
    """Accumulates a comparison batch by batch. `shapes` has each output's shape, with -1 where it varies.

    `scorecard` has the tasks' metrics, and `corners` the comparisons at the ends of the profiles, by their shapes.
    """

    shapes: Mapping[str, Dims]
    scorecard: Scorecard | None = None
    boxes: BoxLoss | None = None
    tokens: Mapping[str, TokenLoss] = field(default_factory=dict)
    samples: int = 0
    errors: dict[str, RelativeError] = field(default_factory=dict)
    agreements: dict[str, Agreement] = field(default_factory=dict)
    corners: dict[str, "Tally"] = field(default_factory=dict)
    by_sample: dict[str, list[tuple[float, float]]] = field(default_factory=lambda: defaultdict(list))

    def add(self, got: Arrays, want: Arrays, count: int, mask: Array | None = None) -> None:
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
            self.errors.setdefault(name, RelativeError(axis)).add(ours, theirs)
            if name in self.tokens:
                self.tokens[name].add(ours, theirs)
        tasks = self.scorecard.judge.tasks if self.scorecard else {}
        self.agreements = self.agreements or find_agreements(whole, self.shapes, want, tasks)
        for name in self.agreements.keys() & whole:
            self.agreements[name].add(got[name], want[name])

    def add_samples(self, samples: Iterable[Sample], got: Arrays, want: Arrays) -> None:
        """Keep each sample's part in the errors, which gives them intervals."""
        for sample in samples:
            for name in self.shapes:
                if part := Error().measure(sample.unpadded(got[name]), sample.unpadded(want[name])):
                    self.by_sample[name].append(part)

    def loss(self) -> float:
        """What calibration minimizes."""
        total = sum(error.loss() for error in self.errors.values())
        if not math.isfinite(total):
            return total
        if self.boxes:
            # A head may hold masks or keypoints too, so its error still counts a little.
            own = sum(self.errors[name].loss() for name in self.boxes.layout.outputs)
            return self.boxes.value + total - REPLACED * own
        # Callers may use the unlikely tokens' scores too.
        total += sum(each.value - REPLACED * self.errors[name].loss() for name, each in self.tokens.items())
        first = next(iter(self.agreements.values()), None)
        return first.loss(total) if first else total

    def accuracy(self, ran_on: str, held_out: bool, intervals: bool = False) -> Accuracy:
        tasks, metrics = self.scorecard.summary(intervals) if self.scorecard else ((), {})
        tasks = tuple(replace(task, collapsed=False) if self._is_slight(task) else task for task in tasks)
        decided = self.scorecard.decided() if self.scorecard else set()
        by_output = {name: task for task in tasks if task.kind != "metric" for name in task.outputs}
        outputs = [self._output(name, by_output.get(name), intervals) for name in self.errors]
        # Tensors that go into NMS or the like are judged with the outputs that come of it, where those have a task.
        inner = self.errors.keys() - by_output.keys() if decided - self.errors.keys() else set()
        collapsed = any(task.collapsed for task in tasks) or any(
            math.isinf(output.error) or (output.name not in decided | inner and self._looks_collapsed(output))
            for output in outputs
        )
        broken = [label for label, corner in self.corners.items() if self._breaks_at(corner)]
        outputs = [self._with_corners(output) for output in outputs]
        worst = min((each for each in outputs if each.agreement is not None), key=_agreement, default=None)
        return Accuracy(
            ran_on,
            self.samples,
            held_out,
            max(output.error for output in outputs),
            tuple(outputs),
            agreement=worst.agreement if worst else None,
            agreement_kind=(self.agreements[worst.name].kind if worst.name in self.agreements else "token")
            if worst
            else None,
            collapsed=collapsed or bool(broken),
            shapes=tuple(self.corners),
            tasks=tasks,
            metrics=metrics,
            collapsed_at=next(iter(broken), None),
        )

    def _is_slight(self, task: TaskScore) -> bool:
        errors = [self.errors[name].value for name in task.outputs if name in self.errors]
        return task.kind in _PICKS_A_CLASS and max(errors, default=math.inf) <= SLIGHT_ERROR

    def _output(self, name: str, task: TaskScore | None, intervals: bool) -> OutputError:
        # A class's score may well vanish when none of a few samples is near that class.
        scores = is_class_scores(name, self.shapes[name]) or (task is not None and task.kind in _PICKS_A_CLASS)
        output = self.errors[name].summary(name, count_lost=not scores)
        if name in self.agreements:
            output = replace(output, agreement=self.agreements[name].value, decisions=self.agreements[name].judged)
        elif task and task.kind == "sequence" and self.scorecard:
            agreement, positions = self.scorecard.without_labels(name)
            output = replace(output, agreement=agreement if positions else None, decisions=positions)
        if intervals and name in self.by_sample:
            figure = figures_of(Error(), self.by_sample[name], None, intervals)["error"]
            output = replace(output, low=figure.low, high=figure.high)
        return output

    def _looks_collapsed(self, output: OutputError) -> bool:
        """For an output that no task's figure judges."""
        floor = self.agreements[output.name].floor if output.name in self.agreements else 0
        disagrees = output.decisions >= FEW and output.error > SLIGHT_ERROR and _agreement(output) < floor
        return output.error > COLLAPSE_ERROR or output.lost_channels > 0 or disagrees

    def _breaks_at(self, corner: "Tally") -> bool:
        """A lone sample is no fair judge of a task, so its error must also be far above that of the samples."""
        return any(
            error.value > max(COLLAPSE_ERROR, 4 * self.errors[name].value) for name, error in corner.errors.items()
        )

    def _with_corners(self, output: OutputError) -> OutputError:
        worst = max((corner.errors[output.name].value for corner in self.corners.values()), default=0)
        return replace(output, error=worst, low=None, high=None) if worst > output.error else output


def _agreement(output: OutputError) -> float:
    return 1 if output.agreement is None else output.agreement
