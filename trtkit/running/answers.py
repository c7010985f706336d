"""What the tasks read in one sample's outputs, as plain values in the picture's own pixels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np
from pycocotools import mask as rle

from trtkit.core.arrays import Array, Arrays
from trtkit.core.ends import DETECTIONS
from trtkit.core.errors import InputError
from trtkit.evaluation.boxes.geometry import CONFIDENT, Boxes
from trtkit.evaluation.grids import WHOLE, resized
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.task import ClassNames, Task, View
from trtkit.evaluation.task_set import TaskSet
from trtkit.evaluation.tasks.classify import Classify
from trtkit.evaluation.tasks.detect import Detect
from trtkit.evaluation.tasks.embed import Embed
from trtkit.evaluation.tasks.instances import Chosen, decoded
from trtkit.evaluation.tasks.multilabel import Multilabel
from trtkit.evaluation.tasks.pose import Keypoints
from trtkit.execution.loader import Side
from trtkit.spec.tasks import TaskOptions

BEST_CLASSES, PRESENT = 5, 0.5
_POOLINGS: dict[str, Callable[[Array], Array]] = {
    "mean": lambda tokens: tokens.mean(0),
    "max": lambda tokens: tokens.max(0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
}


class Answer(TypedDict, total=False):
    """One sample's answer, with the keys that its tasks give. The best class or box comes first.

    Each of the `classes` has a `class`, a `name` and a `score`. Each of the `boxes` also has a `box`, and perhaps
    `keypoints`, a `mask` or rotated `corners`. `outputs` has the tensors that none of those speaks for.
    """

    name: str
    classes: list[dict[str, Any]]
    boxes: list[dict[str, Any]]
    embedding: Array
    outputs: dict[str, Any]


class Reader:
    """Reads a model's outputs by their `tasks`. `names` are the user's own for the classes."""

    def __init__(self, options: TaskOptions, side: Side, names: Sequence[str], confidence: float | None) -> None:
        if confidence is not None and not 0 <= confidence <= 1:
            raise InputError(f"--confidence must be from 0 to 1, not {confidence:g}.")
        self._options, self._given, self._confidence = options, names, confidence
        self._back = back = side.ends.back
        self._least = back.confidence if back and back.confidence is not None else CONFIDENT
        if back and back.confidence and confidence is not None and confidence < back.confidence:
            raise InputError(f"The engine gives no box under {back.confidence:g}. Build it with a lower --confidence.")
        self._labelled = side.record.class_names if side.record else ()
        self.tasks, self._names, self._settled = TaskSet({}), dict[Task, ClassNames](), False

    def read(self, cases: Sequence[Case]) -> list[tuple[Case, Sample, Answer]]:
        """Return each sample with its answer.

        The tasks are found from the outputs' values, which show little for an empty picture. So a detector's are
        found anew until it has given a box.
        """
        if cases and not self._settled:
            self.tasks = TaskSet.of(self._options, None, cases, list(cases[0].want), None)
            # A model's own pooling goes before that of its tokens, but BERT's pooler gives no sentence's embedding.
            order = sorted(
                self.tasks.chosen, key=lambda t: ("pooler_output" in t.outputs, getattr(t, "by_token", False))
            )
            self._names = {task: self._names_of(task) for task in order}
        masked = (replace(case, mask=self.tasks.mask) if self.tasks.mask else case for case in cases)
        samples = enumerate((case, sample) for case in masked for sample in case.samples)
        found = [(case, sample, self._answer(str(number), case.want, sample)) for number, (case, sample) in samples]
        if cases and not self._settled:
            sure = set(self.tasks.chosen.values()) != {"unsure"}
            self._settled = bool(self._back) or any(answer.get("boxes", sure) for *_, answer in found)
        return found

    @property
    def has_final_boxes(self) -> bool:
        """Whether `final_boxes` can read the outputs, which takes the names that the first `read` finds."""
        return self._settled and self._back is not None and self._back.outputs == DETECTIONS and len(self._names) == 1

    def final_boxes(self, outputs: Arrays) -> list[Answer]:
        """Return what `read` does for frames that went to a decoded detector as they are, in a tenth of its time."""
        [names], least = self._names.values(), self._confidence or 0
        answers: list[Answer] = []
        for [count], boxes, scores, classes in zip(*(outputs[name] for name in DETECTIONS), strict=True):
            count = np.count_nonzero(scores[:count] >= least)
            entries = _entries(classes[:count].astype(int), scores[:count], names)
            found = zip(entries, boxes[:count].tolist(), strict=True)
            listed = [entry | {"box": box} for entry, box in found if box[0] < box[2] and box[1] < box[3]]
            answers.append({"name": str(len(answers)), "boxes": listed})
        return answers

    def _names_of(self, task: Task) -> ClassNames:
        counts = [each.classes for each in (self._back, *self.tasks.chosen) if each and each.classes]
        if self._given and counts and len(self._given) not in counts:
            raise InputError(f"--names gives {len(self._given)} names, and the model has {counts[0]} classes.")
        return ClassNames(dict(enumerate(self._given)) or self.tasks.class_names(task) or enumerate(self._labelled))

    def _answer(self, name: str, outputs: Arrays, sample: Sample) -> Answer:
        """Return the sample's answer. Of two tasks of one kind, the second stays among the `outputs`."""
        answer: Answer = {"name": name}
        for task, names in self._names.items():
            if isinstance(task, Detect) and "boxes" not in answer:
                answer["boxes"] = _listed(self._boxes(task, outputs, sample), names, *(sample.placement or WHOLE).size)
            elif isinstance(task, Classify | Multilabel) and "classes" not in answer:
                answer["classes"] = _entries(*self._classes(task, outputs, sample), names)
            elif isinstance(task, Embed) and "embedding" not in answer and (pool := self._pool(task, sample)):
                answer["embedding"] = pool(sample.unpadded(outputs[task.outputs[0]]))
            else:
                answer.setdefault("outputs", {}).update({each: sample.unpadded(outputs[each]) for each in task.outputs})
        return answer

    def best(self, answer: Answer) -> str:
        """Return the name of the best class, or of all the findings."""
        count = None if any(isinstance(task, Multilabel) for task in self._names) else 1
        return " and ".join(sorted(repr(each["name"]) for each in answer.get("classes", [])[:count])) or "nothing"

    def view(self, case: Case, sample: Sample, answer: Answer) -> View:
        """Return what to draw of a sample's answer."""
        text = "\n".join(map(_caption, answer.get("classes", [])[:BEST_CLASSES]))
        for task, names in self._names.items():
            if isinstance(task, Detect):
                boxes = self._boxes(task, case.want, sample)
                captions = zip(boxes.corners.tolist(), map(_caption, answer["boxes"]), strict=True)
                return task.drawn(View(text, list(captions)), boxes)
            if task.kind == "segment":
                return task.view(task.read(case.want, sample), names)
        return View(text)

    def _boxes(self, task: Detect, outputs: Arrays, sample: Sample) -> Boxes:
        return task.deployed(outputs, sample, self._least if self._confidence is None else self._confidence)

    def _classes(self, task: Classify | Multilabel, outputs: Arrays, sample: Sample) -> tuple[Array, Array]:
        """Return the classes that reach the confidence: by default the five best, or the findings that are present."""
        classes, scores = task.scored(outputs, sample)
        order = np.argsort(-scores, kind="stable")[: None if isinstance(task, Multilabel) else BEST_CLASSES]
        usual = PRESENT if isinstance(task, Multilabel) else 0
        order = order[~(scores[order] < (usual if self._confidence is None else self._confidence))]  # a NaN is shown
        return classes[order], scores[order]

    def _pool(self, task: Embed, sample: Sample) -> Callable[[Array], Array] | None:
        """Return what makes one vector of the output, if that is known. A text's tokens give one of unit length."""
        if not task.by_token:
            return np.ravel
        pool = _POOLINGS.get(self.tasks.info.pooling_mode or "mean")
        if pool is None or sample.mask is None:
            return None
        return lambda tokens: (vector := pool(tokens[0])) / np.linalg.norm(vector)


def _caption(entry: Mapping[str, Any]) -> str:
    return f"{'class ' * entry['name'].isdecimal()}{entry['name']}: {entry['score']:.2f}"


def _entries(classes: Array, scores: Array, names: ClassNames) -> list[dict[str, Any]]:
    pairs = zip(classes.tolist(), scores.tolist(), strict=True)
    return [{"class": index, "name": names[index], "score": score} for index, score in pairs]


def _listed(boxes: Boxes, names: ClassNames, width: int, height: int) -> list[dict[str, Any]]:
    extras, columns = boxes.extras, {"box": (boxes.corners * (width, height, width, height)).tolist()}
    if isinstance(extras, Keypoints):
        columns["keypoints"] = np.dstack([extras.points * (width, height), extras.visible]).tolist()
    elif isinstance(extras, Chosen):
        columns["mask"] = [_at_size(extras.encoded(row), height, width) for row in range(len(boxes))]
    elif extras is not None:
        columns["corners"] = (extras * (width, height)).tolist()
    entries = enumerate(_entries(boxes.classes, boxes.scores, names))
    return [entry | {key: column[row] for key, column in columns.items()} for row, entry in entries]


def _at_size(mask: Any, height: int, width: int) -> dict[str, Any]:
    """Return a mask's run lengths as COCO's JSON has them. Those of a large picture were made at a smaller size."""
    if list(mask["size"]) != [height, width]:
        mask = rle.encode(np.asfortranarray(resized(decoded(mask), (height, width))))
    return {"size": [height, width], "counts": mask["counts"].decode()}
