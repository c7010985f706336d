"""Agreement between two outputs of a YOLO-style head: centre, size, then scores, for many candidate boxes."""

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims
from trtkit.evaluation.task import Agreement, Task

CONFIDENCE = 0.25
MAX_CANDIDATES = 1000


class Detect(Task):
    def fits(self, name: str, shape: Dims, values: Array) -> bool:
        return is_detection_head(values)

    def agreement(self) -> Agreement:
        return BoxAgreement()


class BoxAgreement(Agreement):
    kind = "boxes"
    floor = 0.5

    def add(self, got: Array, want: Array) -> None:
        found, total = match(got, want)
        self.agreeing += found
        self.judged += total


def _rows(output: Array) -> Array:
    return output.transpose(0, 2, 1) if output.shape[1] < output.shape[2] else output


def is_detection_head(output: Array) -> bool:
    if output.ndim != 3 or not output.size:
        return False
    rows = _rows(output)
    if rows.shape[2] < 5 or rows.shape[1] < 2 * rows.shape[2]:
        return False
    if not (rows[..., 2:].min() >= 0 and rows[..., 4:].max() <= 1):
        return False
    # Probabilities for each token lie in 0 to 1 as well, but a head's candidates are spread over the picture.
    return bool(rows[..., :4].max() > 1 or (np.abs(np.median(rows[..., :2], axis=(0, 1)) - 0.5) < 0.25).all())


def match(got: Array, want: Array) -> tuple[int, int]:
    """Of the confident boxes on both sides, how many the other side also finds, and how many there are.

    The other side needs only half the confidence, so that a box at the threshold does not count as lost.
    """
    # YOLOv5 puts channels last and an objectness before the classes; YOLOv8 and later do neither.
    objectness = want.shape[1] > want.shape[2] > 5
    found = total = 0
    for pair in zip(_rows(got), _rows(want), strict=True):
        first, second = (_detections(np.nan_to_num(rows.astype(np.float64)), objectness) for rows in pair)
        for (boxes, classes, scores), (other_boxes, other_classes, _) in ((first, second), (second, first)):
            same = (_overlap(boxes, other_boxes) >= 0.5) & (classes[:, None] == other_classes)
            found += int(same.any(1)[scores >= CONFIDENCE].sum())
            total += int((scores >= CONFIDENCE).sum())
    return found, total


def _detections(rows: Array, objectness: bool) -> tuple[Array, Array, Array]:
    """Corners, classes and scores after non-maximum suppression."""
    by_class = rows[:, 5:] * rows[:, 4:5] if objectness else rows[:, 4:]
    scores = by_class.max(1)
    order = np.argsort(-scores, kind="stable")[:MAX_CANDIDATES]
    order = order[scores[order] >= CONFIDENCE / 2]
    centres, sizes, classes = rows[order, :2], rows[order, 2:4], by_class[order].argmax(1)
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    suppresses = np.triu((_overlap(corners, corners) > 0.7) & (classes[:, None] == classes), 1)
    kept = np.ones(len(order), bool)
    for index in range(len(order)):
        if kept[index]:
            kept &= ~suppresses[index]
    return corners[kept], classes[kept], scores[order][kept]


def _overlap(first: Array, second: Array) -> Array:
    """Intersection over union of every pair."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = np.maximum(sides, 0).prod(2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second)]
    result: Array = shared / np.maximum(areas[0][:, None] + areas[1] - shared, 1e-12)
    return result
