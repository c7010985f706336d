"""Labels of the objects in pictures, whatever files they came from, and classes that are all off by one."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from trtkit.core.errors import InputError
from trtkit.evaluation.boxes.annotation import Annotation, boxes_of
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes, box_overlap, compare
from trtkit.evaluation.grids import DRAWN_SIDE, WHOLE, at_most
from trtkit.evaluation.labels.labels import Labels, require_class
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.task import FEW, Task
from trtkit.evaluation.tasks.detect import SAME_BOX, Detect
from trtkit.evaluation.tasks.segment import ClassMap

WITNESSES = 32  # samples whose answers are looked at
CLEAR_LEAD = 10  # times as many answers must speak for a shift as for none, or for the opposite one


def object_labels(
    objects: Callable[[Sample], Sequence[Annotation] | None],
    count: int,
    origin: str,
    used: Mapping[int, str],
    names: Mapping[int, str],
    task: Task | None,
    shaped: bool,
) -> Labels:
    """Return `count` objects as the task's labels. `used` says where each class first occurs.

    They are `shaped` if they have the keypoints, masks or corners that the task reads.
    """
    detector = task if isinstance(task, Detect) else None
    if detector and count and not shaped:
        detector.use_boxes_alone()
    description = f"{count:,} {detector.shapes if detector and shaped else 'boxes'} from {origin}"

    def unchecked(offset: int) -> Labels:
        def boxes(sample: Sample) -> Boxes | None:
            if (found := objects(sample)) is None:
                return None
            label = detector.label(found, sample.placement or WHOLE) if detector else boxes_of(found)
            return replace(label, classes=label.classes + offset)

        return Labels(description, boxes, names)

    def shifted(offset: int) -> Labels:
        for index, where in used.items():
            require_class(index + offset, task.classes if task else None, where)
        return unchecked(offset)

    return replace(unchecked(0), shifted=shifted)


def with_models_classes(labels: Labels, task: Task | None, cases: Sequence[Case]) -> Labels:
    """Return labels of objects or pixels, shifted if the model's answers show that their classes are off by one."""
    if labels.shifted is None:
        return labels
    pairs = Counter[tuple[int, int]]()
    first = islice(((case, sample) for case in cases for sample in case.samples), WITNESSES)
    for case, sample in first:
        if task and (label := labels.of(sample)) is not None:
            pairs.update(dict(_answers(task, case, sample, label)))
    votes = Counter[int]()
    for (label, answer), count in pairs.items():
        votes[answer - label] += count
    for offset in (-1, 1):
        clear = votes[offset] >= max(FEW, pairs.total() / 2, CLEAR_LEAD * (votes[0] + votes[-offset]))
        # A box that overlaps its label is evidence in itself, but a map that is all one class is none.
        varied = isinstance(task, Detect) or sum(answer - label == offset for label, answer in pairs) > 1
        if clear and varied and not (offset > 0 and any(answer == 0 for _, answer in pairs)):
            with suppress(InputError):
                return _described(labels.shifted(offset), offset, task)
    try:
        return labels.shifted(0)
    except InputError:
        with suppress(InputError):
            if votes[-1] >= votes[0]:  # they go from 1 to the number of classes
                return _described(labels.shifted(-1), -1, task)
        raise


def _answers(task: Task, case: Case, sample: Sample, label: Boxes | ClassMap) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield each pair of a label's class and the model's in the same place, with how often it occurs."""
    if isinstance(label, Boxes):
        assert isinstance(task, Detect)
        found = task.deployed(case.want, sample)
        found = found[found.scores >= CONFIDENT]
        got, want = (replace(each, classes=each.classes * 0) for each in (found, label))
        overlaps = compare(got, want, box_overlap)
        near = (overlaps >= SAME_BOX).any(0)
        theirs, ours = label.classes[near], found.classes[overlaps[:, near].argmax(0) if near.any() else []]
    else:
        shape = at_most(label.picture_shape, DRAWN_SIDE)
        theirs, ours = (each.over_picture(shape, False).ravel() for each in (label, task.read(case.want, sample)))
    known = (theirs >= 0) & (ours >= 0)
    codes, counts = np.unique(theirs[known].astype(np.int64) << 32 | ours[known], return_counts=True)
    return zip((divmod(code, 1 << 32) for code in codes.tolist()), counts.tolist(), strict=True)


def _described(labels: Labels, offset: int, task: Task | None) -> Labels:
    # A list with a name for each of the model's classes is in the model's numbers already.
    as_model = task and task.classes and labels.names.keys() == set(range(task.classes))
    names = labels.names if as_model else {index + offset: name for index, name in labels.names.items()}
    rule = "their classes count from 1, and the model's from 0" if offset < 0 else "the model's classes count from 1"
    return replace(labels, description=f"{labels.description}; {rule}, so they are shifted by {offset:+}", names=names)
