"""Telling what kind of labels a path holds."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.data.finding import IMAGE_SUFFIXES, find_files
from trtkit.evaluation.labels import arrays, classes, coco, masks, table, texts, yolo
from trtkit.evaluation.labels.columns import Columns, Wanted
from trtkit.evaluation.labels.labels import Labels
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.task import Task

Reader = Callable[[Path, SampleFiles, Task | None], Labels]
"""It takes the task, if there is one, to check the classes against the model's."""

_BY_SUFFIX: dict[str, Reader] = {".json": coco.read_json_labels, ".yaml": yolo.read_yaml, ".yml": yolo.read_yaml}
_FORMS = (
    "--labels takes a folder of YOLO text files or of masks, Ultralytics' YAML, COCO's JSON, a table as .csv, .tsv or "
    ".jsonl, a .npy of classes, or the pictures' own folder when its subfolders are the classes."
)


def find_reader(path: Path, samples: SampleFiles, wanted: Wanted) -> tuple[str, Reader]:
    """Return the kind of task that the labels are for, and the function that reads them."""
    if not path.exists():
        raise InputError(f"Cannot read the labels {path}: there is no such file or folder.")
    if not path.is_dir():
        if path.suffix.lower() in (".xls", ".xlsx", ".xml", ".npz", *IMAGE_SUFFIXES):
            raise InputError(f"{path} cannot be read as labels. {_FORMS}")
        if path.suffix.lower() == ".npy":
            array = arrays.LabelArray(path, samples, wanted)
            return array.kind, lambda path, samples, task: array.read(task)
        if samples.texts:
            return _of_columns(texts.read_text_labels(path, samples.texts, samples), wanted)
        if path.suffix.lower() in _BY_SUFFIX and not _holds_rows(path):
            return "detect", _BY_SUFFIX[path.suffix.lower()]
        return _of_columns(table.read_table(path, samples), wanted)
    if yolo.has_labels(path, samples):
        return "detect", yolo.read_folder
    if path.resolve() == samples.folder:
        return "classify", classes.read_subfolders
    if samples.folder and samples.folder.is_relative_to(path.resolve()):
        raise InputError(f"{path} holds the pictures themselves. Name the folder of the labels alone. {_FORMS}")
    with suppress(InputError):
        find_files(path, IMAGE_SUFFIXES)
        return "segment", masks.read_masks
    with suppress(InputError):
        find_files(path, (".txt",))
        return "detect", yolo.read_folder  # which says that the names differ
    raise InputError(f"{path} holds no labels. {_FORMS}")


def _of_columns(columns: Columns, wanted: Wanted) -> tuple[str, Reader]:
    kind = columns.kind(wanted)
    return kind, lambda path, samples, task: columns.read(kind, task)


def _holds_rows(path: Path) -> bool:
    """Return whether a .json begins with a flat object, alone, in a list or on a line, and not as COCO's does."""
    start = files.read_bytes(path, 1 << 16).decode(errors="ignore")
    flat = re.match(r"\W*?\{[^{}]*(\}[\s,]*[{\]]|\}?\s*$)", start)
    return path.suffix.lower() == ".json" and bool(flat) and not re.search(r'"bbox"|"annotations"\s*:\s*\[\s*\]', start)
