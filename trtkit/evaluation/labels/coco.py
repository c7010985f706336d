"""COCO's JSON, and how its category ids become the model's classes."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.data.samples import Size
from trtkit.evaluation.boxes.annotation import Annotation
from trtkit.evaluation.labels.labels import Labels
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.labels.objects import object_labels
from trtkit.evaluation.labels.orientation import Orientations
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.detect import Detect
from trtkit.evaluation.tasks.instances import Instances, decoded
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.tasks.rotated import Rotated

# The ids of COCO's own 80 classes.
COCO_IDS = [each for each in range(1, 91) if each not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None

    @property
    def size(self) -> Size | None:
        known = self.width and self.height and 1 <= min(self.width, self.height) <= max(self.width, self.height) < 1e9
        return (round(self.width or 0), round(self.height or 0)) if known else None


class _RunLengths(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False
    area: float | None = None
    # These are most of the file, and are parsed only where they are needed.
    segmentation: msgspec.Raw = msgspec.Raw(b"null")
    keypoints: msgspec.Raw = msgspec.Raw(b"null")


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Document(msgspec.Struct):
    """The part of COCO's JSON that is needed."""

    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_json_labels(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    try:
        document = msgspec.json.decode(files.read_text(path), type=_Document, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not COCO's JSON with images, annotations and categories: {error}.") from error
    pairs = samples.match([image.file_name for image in document.images], path)
    samples.warn_unlabelled(pairs, path)
    names = {category.id: category.name or str(category.id) for category in document.categories}
    rule, classes = _classes(names, {each.category_id for each in document.annotations}, task)
    pictures = {str(document.images[place].id) for place in pairs.values()}
    known = {str(image.id) for image in document.images}
    objects, used = defaultdict(list), dict[int, str]()
    for place, each in enumerate(document.annotations):
        where = f"annotations[{place}] in {path}"
        if str(each.image_id) not in known:
            raise InputError(f"{where} is for the image {each.image_id}, which is not among its images.")
        if each.category_id not in names:
            raise InputError(f"{where} has the category {each.category_id}, which is not among its categories.")
        if min(each.bbox[2:]) < 0:
            raise InputError(f"{where} has a negative size. A bbox is left, top, width and height.")
        if str(each.image_id) in pictures:
            if task and task.classes and classes[each.category_id] >= task.classes:
                raise InputError(
                    f"{where} has the category {each.category_id} ({names[each.category_id]}), which is beyond the "
                    f"model's {task.classes} classes. Check that these labels are for this model."
                )
            used.setdefault(classes[each.category_id], where)
            objects[str(each.image_id)].append(_Object(each, classes[each.category_id], task, where))
    images = {index: document.images[place] for index, place in pairs.items()}
    orientations = Orientations(path, samples, images, lambda index: images[index].size)

    def annotations(sample: Sample) -> list[Annotation] | None:
        if sample.index not in images or sample.placement is None:
            return None
        image, (width, height) = images[sample.index], sample.placement.size
        turn = orientations.of(sample, image.size)
        size = image.size or ((height, width) if turn.swaps else (width, height))
        return [each.within(size).turned(turn) for each in objects[str(image.id)]]

    found = [each for listed in objects.values() for each in listed]
    named = {index: names[each] for each, index in classes.items()}
    shaped = any(each.shaped for each in found)
    return object_labels(annotations, len(found), f"{path}, whose {rule}", used, named, task, shaped)


class _Object:
    """An annotation in pixels, with the keypoints, outlines or run lengths that the task reads."""

    def __init__(self, annotation: _Annotation, index: int, task: Task | None, where: str) -> None:
        left, top, width, height = annotation.bbox
        self._where, self._runs = where, None
        outlines, points = [], None
        try:
            if isinstance(task, Pose):
                points = self._keypoints(annotation.keypoints, task.points)
            elif isinstance(task, Instances | Rotated):
                form = list[list[float] | float] | _RunLengths | None
                mask = msgspec.json.decode(annotation.segmentation, type=form, strict=False)
                self._runs = mask if isinstance(mask, _RunLengths) and isinstance(task, Instances) else None
                outlines = self._outlines(mask) if isinstance(mask, list) else []
        except msgspec.DecodeError as error:
            raise InputError(f"{where} has keypoints or a segmentation that cannot be read: {error}.") from error
        corners, area = np.array([left, top, left + width, top + height]), max(annotation.area or 0, 0)
        self._in_pixels = Annotation(index, corners, bool(annotation.iscrowd), outlines, keypoints=points, area=area)
        self.shaped = bool(outlines or self._runs or (points is not None and points[:, 2].any()))

    def _keypoints(self, text: msgspec.Raw, count: int) -> Array | None:
        numbers = msgspec.json.decode(text, type=list[float] | None, strict=False)
        if numbers and len(numbers) != 3 * count:
            raise InputError(
                f"{self._where} has {len(numbers)} numbers for its keypoints, and the model's {count} take "
                f"{3 * count}: x, y and visibility. Check that these labels are for this model."
            )
        return np.reshape(numbers, (-1, 3)) if numbers else None

    def _outlines(self, listed: list[Any]) -> list[Array]:
        """Return the outlines that enclose anything. Some tools leave out the list around a single one."""
        outlines = [each for each in listed if isinstance(each, list)] or [listed]
        if any(len(each) % 2 for each in outlines):
            raise InputError(f"{self._where} has an outline with an odd count of numbers. They are pairs of x and y.")
        return [np.reshape(each, (-1, 2)) for each in outlines if len(each) >= 6]

    def within(self, size: Size) -> Annotation:
        """Return the object in fractions of a picture of this size."""
        found = self._in_pixels
        return replace(
            found,
            corners=found.corners / np.tile(size, 2),
            outlines=[each / size for each in found.outlines],
            pixels=self._pixels(self._runs, size) if self._runs else None,
            keypoints=None if found.keypoints is None else found.keypoints / (*size, 1),
            area=(found.area or 0) / (size[0] * size[1]),
        )

    def _pixels(self, runs: _RunLengths, size: Size) -> Array:
        (height, width), counts = runs.size, runs.counts
        if (width, height) == size:
            if isinstance(counts, str):
                encoded = {"size": [height, width], "counts": counts}
                with suppress(ValueError):
                    if (pixels := decoded(encoded)).sum() == rle.area(encoded):
                        return pixels
            elif min(counts, default=0) >= 0 and sum(counts) == height * width:
                return np.repeat(np.arange(len(counts)).astype(np.uint8) % 2, counts).reshape(width, height).T
        raise InputError(f"{self._where} has run lengths that do not fill its image of {size[0]}x{size[1]} pixels.")


def _classes(categories: Collection[int], used: Collection[int], task: Task | None) -> tuple[str, dict[int, int]]:
    """Return a few words on how categories become classes, and the model's class by category id."""
    ids = sorted(categories)
    count, seen = (task.classes, task.seen) if isinstance(task, Detect) else (None, frozenset())
    # Roboflow puts a category in front that only groups the others.
    if ids[:1] == [0] and 0 not in used and count == len(ids) - 1:
        ids = ids[1:]
    in_order = "categories are the classes in the order of their ids", {each: place for place, each in enumerate(ids)}
    as_they_are = "category ids are the classes", {each: each for each in ids}
    if not ids or count == len(ids):
        return in_order
    if count is None:
        # Final boxes do not say how many classes there are. A model that counts from 0 soon gives one that is no id.
        by_id = seen and seen - {-1} <= set(ids) and (ids[0] == 0 or ids == COCO_IDS or max(seen) >= len(ids))
        if by_id:
            return as_they_are
    if set(ids) <= set(COCO_IDS) and count in (80, None) and ids[-1] > len(ids):
        return "categories are COCO's 80 classes", {each: COCO_IDS.index(each) for each in ids}
    if count is None or count < len(ids):
        return in_order
    if ids[0] > 0 and (count in (80, ids[-1]) or ids[-1] > count):
        return "category ids count the classes from 1", {each: each - 1 for each in ids}
    return as_they_are
