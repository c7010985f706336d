"""COCO's JSON, and how its category ids become the model's classes."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.labels.labels import Labels
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.detect import Detect

# The ids of COCO's own 80 classes.
COCO_IDS = [each for each in range(1, 91) if each not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


class _Image(msgspec.Struct):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(msgspec.Struct):
    image_id: int | str
    category_id: int
    bbox: tuple[float, float, float, float]
    iscrowd: bool | float | None = False


class _Category(msgspec.Struct):
    id: int
    name: str = ""


class _Document(msgspec.Struct):
    """The part of COCO's JSON that is needed. The outlines, which are most of the file, are left out."""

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
    rows = defaultdict(list)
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
            rows[str(each.image_id)].append((*each.bbox, classes[each.category_id], bool(each.iscrowd)))
    images = {index: document.images[place] for index, place in pairs.items()}
    tables = {index: np.array(rows[str(image.id)], np.float64).reshape(-1, 6) for index, image in images.items()}

    def boxes(sample: Sample) -> Boxes | None:
        if sample.index not in tables or sample.placement is None:
            return None
        image, table = images[sample.index], tables[sample.index]
        size = (image.width, image.height) if image.width and image.height else sample.placement.size
        corners = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]) / np.tile(size, 2)
        return Boxes(corners, table[:, 4].astype(int), np.ones(len(table)), table[:, 5] > 0)

    description = f"{sum(map(len, tables.values())):,} boxes from {path}, whose {rule}"
    return Labels(description, boxes, {index: names[each] for each, index in classes.items()})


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
