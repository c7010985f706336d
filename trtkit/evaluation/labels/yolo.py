"""YOLO's text files, one for each picture, and the YAML with which Ultralytics finds them."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.finding import find_files
from trtkit.data.tables import Table
from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.labels.coco import COCO_IDS
from trtkit.evaluation.labels.labels import Labels, require_class, whole_number
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.task import Task

log = logging.getLogger(__name__)

_FORM = "A line is CLASS X Y WIDTH HEIGHT, with the box's centre and size from 0 to 1."
_HEADER = re.compile(r"\W*(class|cls|label|categ|id)\w*(\W+c?x\w*|\W+cent\w+)(\W+\w+){3,}\W*", re.IGNORECASE)


def has_labels(folder: Path, samples: SampleFiles) -> bool:
    with suppress(InputError):
        return folder.is_dir() and any(samples.has(file.name) for file in find_files(folder, (".txt",)))
    return False


def own_split(folder: Path, samples: SampleFiles) -> Path:
    """Return the subfolder, such as `labels/val`, that is named like the pictures' folder, if there is one."""
    return folder / samples.folder.name if samples.folder and (folder / samples.folder.name).is_dir() else folder


def read_folder(
    path: Path, samples: SampleFiles, task: Task | None, names: Mapping[int, str] | None = None, keypoints: bool = False
) -> Labels:
    """Read YOLO's text files. A picture with no file has no objects. A `classes.txt` names the classes."""
    folder = own_split(path, samples) if has_labels(own_split(path, samples), samples) else path
    found = find_files(folder, (".txt",))
    lists = [file for file in found if file.name.lower() == "classes.txt" and not samples.has(file.name)]
    if lists and not names:
        names = dict(enumerate(Table(lists[0]).lines.values()))
    found = [file for file in found if file not in lists]
    pairs = samples.match([file.relative_to(folder).as_posix() for file in found], folder)
    if bare := [name for index, name in enumerate(samples.names) if index not in pairs]:
        log.info("These pictures have no label file, and so no objects: %s.", listing(bare, 4))
    by_id = _takes_coco_ids(task, names or {})
    count = len(COCO_IDS) if by_id else task.classes if task else None
    tables = {index: _read_file(found[place], count, keypoints) for index, place in pairs.items()}
    nothing = _boxes([])
    description = f"{sum(map(len, tables.values())):,} boxes from {folder}"
    if names and by_id:
        tables = {index: replace(boxes, classes=np.take(COCO_IDS, boxes.classes)) for index, boxes in tables.items()}
        names = {each: names[place] for place, each in enumerate(COCO_IDS)}
        description += ", whose 80 classes become COCO's category ids"
    return Labels(description, lambda sample: tables.get(sample.index, nothing), names or {})


def _takes_coco_ids(task: Task | None, names: Mapping[int, str]) -> bool:
    """Return whether these are COCO's 80 classes, and the model has one for each of its 91 ids, as DETR does."""
    is_coco = names.keys() == set(range(len(COCO_IDS))) and (names[0], names[79]) == ("person", "toothbrush")
    return is_coco and task is not None and task.classes == COCO_IDS[-1] + 1


def _boxes(rows: Sequence[Sequence[float]]) -> Boxes:
    table = np.array(rows, np.float64).reshape(-1, 5)
    return Boxes(table[:, 1:], table[:, 0].astype(int), np.ones(len(table)))


def _read_file(path: Path, classes: int | None, keypoints: bool) -> Boxes:
    lines = Table(path).lines.items()
    header = next((number for number, line in lines if _HEADER.fullmatch(line) and "min" not in line.lower()), 0)
    rows = []
    for number, line in lines:
        cells = _cells(line.partition("#")[0])
        title = number <= header and not (len(cells) >= 5 and whole_number(cells[0]) is not None)
        if cells and not title:
            where = f"{path}, line {number}"
            index, corners = whole_number(cells[0]), _corners(cells[1:], keypoints)
            if index is None or corners is None:
                raise InputError(f"{where}: cannot read '{line[:80]}'. {_FORM}")
            rows.append([require_class(index, classes, where), *corners])
    return _boxes(rows)


def _cells(line: str) -> list[str]:
    """Split a line into numbers. Where something else separates them, a comma is a decimal point."""
    cells = [cell.strip(",") for cell in re.findall(r"[^\s;|\"']+", line)]
    if len(cells) < 5 or any("," in cell and "." in cell for cell in cells):
        cells = re.findall(r"[^\s;|,\"']+", line)
    return [cell.replace(",", ".") for cell in cells if cell]


def _corners(cells: Sequence[str], keypoints: bool) -> list[float] | None:
    """Return the corners of a box, which a score or keypoints may follow, or of an outline."""
    try:
        numbers = np.array(cells, np.float64)
    except ValueError:
        return None
    # A keypoint's visibility is up to 2.
    outline = len(numbers) >= 6 and len(numbers) % 2 == 0 and not keypoints and 2 not in numbers[4:]
    points = numbers if outline else numbers[:4]
    if len(points) < 4 or not ((points >= -0.1) & (points <= 1.1)).all():
        return None
    if outline:
        return [*points.reshape(-1, 2).min(0), *points.reshape(-1, 2).max(0)]
    return [*(points[:2] - points[2:] / 2), *(points[:2] + points[2:] / 2)] if points[2:].min() >= 0 else None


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
    tried = list(dict.fromkeys(_label_folders(path, settings, samples.folder)))
    for folder in tried:
        if has_labels(folder, samples):
            return read_folder(folder, samples, task, names, "kpt_shape" in settings)
    raise InputError(
        f"{path} leads to no labels for these samples, in {listing(map(str, tried), 4) or 'any folder'}. "
        "Give the folder of the label files as --labels."
    )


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
    places = [place for place, part in enumerate(folder.parts) if part == "images"]
    return [Path(*folder.parts[:last], "labels", *folder.parts[last + 1 :]) for last in places[-1:]]
