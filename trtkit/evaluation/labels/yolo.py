"""YOLO's text files, one for each picture, and the YAML with which Ultralytics finds them."""

import filecmp
import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.finding import find_files
from trtkit.data.tables import Table
from trtkit.evaluation.boxes.annotation import Annotation
from trtkit.evaluation.boxes.geometry import hull, to_corners
from trtkit.evaluation.labels.coco import COCO_IDS
from trtkit.evaluation.labels.labels import Labels, require_class, whole_number
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.labels.objects import object_labels
from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.instances import Instances
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.tasks.rotated import Rotated

log = logging.getLogger(__name__)

_FORM = "A line is CLASS X Y WIDTH HEIGHT, with the box's centre and size from 0 to 1."
_OUTLINE_FORM = "Or it is CLASS and then X Y for each corner of an outline."
_POSE_FORM = "X Y, or X Y VISIBILITY, follow for each of the model's {} keypoints; --task detect scores boxes alone."
_HEADER = re.compile(r"\W*(class|cls|label|categ|id)\w*(\W+c?x\w*|\W+cent\w+)(\W+\w+){3,}\W*", re.IGNORECASE)


@dataclass(frozen=True)
class _Settings:
    """What Ultralytics' YAML says: the classes' `names`, whether lines have `keypoints`, and their `sigmas`."""

    names: Mapping[int, str] | None = None
    keypoints: bool = False
    sigmas: Array | None = None


def has_labels(folder: Path, samples: SampleFiles) -> bool:
    with suppress(InputError):
        return folder.is_dir() and any(samples.has(file.name) for file in find_files(folder, (".txt",)))
    return False


def own_split(folder: Path, samples: SampleFiles) -> Path:
    """Return the subfolder, such as `labels/val`, that is named like the pictures' folder, if there is one."""
    return folder / samples.folder.name if samples.folder and (folder / samples.folder.name).is_dir() else folder


def read_folder(path: Path, samples: SampleFiles, task: Task | None, settings: _Settings = _Settings()) -> Labels:
    """Read YOLO's text files. A picture with no file has no objects. A `classes.txt` names the classes."""
    folder = own_split(path, samples) if has_labels(own_split(path, samples), samples) else path
    found = find_files(folder, (".txt",))
    lists = [file for file in found if file.name.lower() == "classes.txt" and not samples.has(file.name)]
    names = settings.names or {}
    if lists and not names:
        names = dict(enumerate(Table(lists[0]).lines.values()))
    found = [file for file in found if file not in lists]
    pairs = samples.match([file.relative_to(folder).as_posix() for file in found], folder)
    if bare := [name for index, name in enumerate(samples.names) if index not in pairs]:
        log.info("These pictures have no label file, and so no objects: %s.", listing(bare, 4))
    used = dict[int, str]()
    objects = {index: _read_file(found[place], task, settings, used) for index, place in pairs.items()}
    origin = str(folder)
    if _takes_coco_ids(task, names):
        used = {COCO_IDS[require_class(index, len(COCO_IDS), where)]: where for index, where in used.items()}
        objects = {key: [replace(each, index=COCO_IDS[each.index]) for each in own] for key, own in objects.items()}
        names = {each: names[place] for place, each in enumerate(COCO_IDS)}
        origin += ", whose 80 classes become COCO's category ids"
    every = [each for own in objects.values() for each in own]
    shaped = any(each.keypoints is not None if isinstance(task, Pose) else each.outlines for each in every)
    return object_labels(lambda sample: objects.get(sample.index, ()), len(every), origin, used, names, task, shaped)


def _takes_coco_ids(task: Task | None, names: Mapping[int, str]) -> bool:
    """Return whether these are COCO's 80 classes, and the model has one for each of its 91 ids, as DETR does."""
    is_coco = names.keys() == set(range(len(COCO_IDS))) and (names[0], names[79]) == ("person", "toothbrush")
    return is_coco and task is not None and task.classes == COCO_IDS[-1] + 1


def _read_file(path: Path, task: Task | None, settings: _Settings, used: dict[int, str]) -> list[Annotation]:
    """Return a picture's objects, and add to `used` where each class first occurs."""
    lines = Table(path).lines.items()
    header = next((number for number, line in lines if _HEADER.fullmatch(line) and "min" not in line.lower()), 0)
    objects = []
    for number, line in lines:
        cells = _cells(line.partition("#")[0])
        title = number <= header and not (len(cells) >= 5 and whole_number(cells[0]) is not None)
        if cells and not title:
            where = f"{path}, line {number}"
            if (found := _parse(cells, task, settings.keypoints)) is None:
                more = _POSE_FORM.format(task.points) if isinstance(task, Pose) else _OUTLINE_FORM
                raise InputError(f"{where}: cannot read '{line[:80]}'. {_FORM} {more}")
            used.setdefault(require_class(found.index, None, where), where)
            objects.append(replace(found, sigmas=settings.sigmas))
    return objects


def _cells(line: str) -> list[str]:
    """Split a line into numbers. Where something else separates them, a comma is a decimal point."""
    cells = [cell.strip(",") for cell in re.findall(r"[^\s;|\"']+", line)]
    if len(cells) < 5 or any("," in cell and "." in cell for cell in cells):
        cells = re.findall(r"[^\s;|,\"']+", line)
    return [cell.replace(",", ".") for cell in cells if cell]


def _parse(cells: Sequence[str], task: Task | None, keypoints: bool) -> Annotation | None:
    try:
        index, numbers = whole_number(cells[0]), np.array(cells[1:], np.float64)
    except ValueError:
        return None
    if index is None or not np.isfinite(numbers).all():
        return None
    if isinstance(task, Pose) and len(numbers) > 5:
        return _posed(index, numbers, task.points)
    if isinstance(task, Rotated) and len(numbers) == 9:  # a score follows the corners
        return _object(index, numbers[:8], False)
    odd = len(numbers) >= 7 and len(numbers) % 2 == 1 and not np.isin(numbers[6::3], (0, 1, 2)).all()
    # Without the visibilities of keypoints, that is an outline which has lost a number or gained one.
    return None if odd and isinstance(task, Instances | Rotated) else _object(index, numbers, keypoints)


def _object(index: int, numbers: Array, keypoints: bool) -> Annotation | None:
    """Return a box, which a score or keypoints may follow, or an outline."""
    inside = (numbers >= -0.1) & (numbers <= 1.1)
    # A keypoint's visibility is up to 2. A rotated box at the picture's edge may well reach out of it.
    if len(numbers) >= 6 and len(numbers) % 2 == 0 and not keypoints and 2 not in numbers[4:]:
        points = numbers.reshape(-1, 2)
        return Annotation(index, hull(points), outlines=[points]) if (np.abs(numbers - 0.5) <= 1).all() else None
    if len(numbers) < 4 or not inside[:4].all() or numbers[2:4].min() < 0:
        return None
    return Annotation(index, to_corners(numbers[np.newaxis, :4])[0])


def _posed(index: int, numbers: Array, count: int) -> Annotation | None:
    """Return a box with `count` keypoints, which a score may follow. As in Ultralytics, a negative one is absent."""
    box, extra = _object(index, numbers[:4], True), len(numbers) - 4
    step = next((each for score in (0, 1) for each in (3, 2) if extra == count * each + score), None)
    if box is None or step is None:
        return None
    table = numbers[4 : 4 + count * step].reshape(count, step)
    visible = table[:, 2] > 0 if step == 3 else (table >= 0).all(1)
    in_pixels = (table[visible, :2] > 2).any()
    return None if in_pixels else replace(box, keypoints=np.column_stack([table[:, :2], visible]))


def _read_settings(path: Path) -> dict[str, Any]:
    try:
        document = yaml.safe_load(files.read_text(path))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    settings = {str(key).lower(): value for key, value in document.items()} if isinstance(document, dict) else {}
    if not settings.keys() & {"val", "test", "train", "names"}:
        raise InputError(f"{path} is not Ultralytics' YAML, which has the keys val and names.")
    return settings


def places_behind(path: Path, pictures: Path | None) -> list[Path]:
    """Return the folders of labels and of pictures, and the lists of pictures, that a YAML leads to."""
    places = list(filter(os.path.exists, _label_folders(path, _read_settings(path), pictures)))
    for listed in [place for place in places if place.suffix.lower() == ".txt" and place.is_file()]:
        lines = files.read_text(listed).replace("\\", "/").split("\n")
        for folder in dict.fromkeys(line.strip().rpartition("/")[0] for line in lines):
            places += filter(os.path.exists, _labels_of(listed.parent / folder))
    return list(dict.fromkeys(places))


def read_yaml(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    settings = _read_settings(path)
    given = settings.get("names")
    listed = given.items() if isinstance(given, dict) else enumerate(given if isinstance(given, list) else ())
    names = {int(key): name for key, name in listed if str(key).isdecimal() and isinstance(name, str)}
    if task and task.classes and names and len(names) != task.classes and not _takes_coco_ids(task, names):
        log.warning("%s names %d classes, and the model has %d.", path, len(names), task.classes)
    sigmas = _sigmas(path, settings.get("kpt_oks_sigmas"), task)
    tried = list(dict.fromkeys(_label_folders(path, settings, samples.folder)))
    for folder in tried:
        if has_labels(folder, samples) and not _labels_namesakes(folder, samples):
            return read_folder(folder, samples, task, _Settings(names, "kpt_shape" in settings, sigmas))
    raise InputError(
        f"{path} leads to no labels for these samples, in {listing(map(str, tried), 4) or 'any folder'}. "
        "Give the folder of the label files as --labels."
    )


def _sigmas(path: Path, given: Any, task: Task | None) -> Array | None:
    if not given or not isinstance(task, Pose):
        return None
    with suppress(TypeError, ValueError):
        if len(sigmas := np.array(given, np.float64).ravel()) == task.points and (sigmas > 0).all():
            return sigmas
    raise InputError(f"kpt_oks_sigmas in {path} must be {task.points} positive numbers, one for each keypoint.")


def _labels_namesakes(folder: Path, samples: SampleFiles) -> bool:
    """Return whether a folder labels other pictures that have the samples' names, as another split may."""
    for pictures in _swapped(folder, "labels", "images"):
        own = (Path(samples.folder or "", name) for name in samples.names)
        pairs = [(each, pictures / each.name) for each in own if each.is_file() and (pictures / each.name).is_file()]
        return bool(pairs) and not any(filecmp.cmp(*pair) for pair in pairs)
    return False


def _label_folders(path: Path, settings: Mapping[str, Any], pictures: Path | None) -> Iterator[Path]:
    """Yield each place where the labels may be, the likeliest first."""
    folders = [pictures] if pictures else []
    root = settings.get("path")
    roots = [path.parent / root.replace("\\", "/"), path.parent] if isinstance(root, str) else [path.parent]
    for split in map(settings.get, ("val", "test", "train")):
        for entry in split if isinstance(split, list) else [split]:
            if isinstance(entry, str):
                # Roboflow writes `../valid/images` for a folder beside the YAML.
                forms = entry.replace("\\", "/"), entry.replace("\\", "/").removeprefix("../")
                folders += [root / form for root in roots for form in forms]
    for folder in folders:
        yield from (*_labels_of(folder), folder)


def _labels_of(folder: Path) -> list[Path]:
    """Find a folder's labels as Ultralytics does: with `labels` in place of the last `images` in its path."""
    return _swapped(folder, "images", "labels")


def _swapped(folder: Path, old: str, new: str) -> list[Path]:
    places = [place for place, part in enumerate(folder.parts) if part == old]
    return [Path(*folder.parts[:last], new, *folder.parts[last + 1 :]) for last in places[-1:]]
