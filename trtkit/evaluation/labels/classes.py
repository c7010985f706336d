"""A class for each sample, from an array or from the pictures' folders."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from trtkit.core.errors import InputError
from trtkit.core.files import DAMAGED_ARRAY
from trtkit.core.names import listing
from trtkit.core.shapes import show
from trtkit.evaluation.labels.labels import Labels, require_class
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.task import Task

log = logging.getLogger(__name__)


def class_labels(description: str, classes: Mapping[int, int], names: Sequence[str] = ()) -> Labels:
    """Return labels that give each sample its class. `classes` is by the sample's index."""
    return Labels(
        description, lambda sample: [classes[sample.index]] if sample.index in classes else None, dict(enumerate(names))
    )


def require_names(names: Sequence[str], task: Task | None, source: Path) -> None:
    """Check that classes which are numbered in sorted order are as many as the model's."""
    classes = task.classes if task else None
    if classes and len(names) > classes:
        raise InputError(
            f"{source} has {len(names)} classes and the model {classes}, so in sorted order '{names[classes]}' is "
            "beyond the model's. Check that these labels are for this model."
        )
    if classes and len(names) < classes:
        log.warning(
            "%s names %d classes, which are numbered in sorted order, but the model has %d. If its numbers are other "
            "ones, give a table of file name and class number.",
            *(source, len(names), classes),
        )


def read_array(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    """Read a .npy of classes in the order of the samples, which for files is that of their names."""
    try:
        array = np.asarray(np.load(path))
    except (OSError, *DAMAGED_ARRAY) as error:
        raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {array.dtype}, not numbers. Save the class of each sample as a whole number.")
    if array.ndim == 2 and min(array.shape) > 1 and np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all():
        array = array.argmax(1)
    if array.size != len(samples.names):
        raise InputError(
            f"{path} is {show(array.shape)}, and there are {len(samples.names)} samples. Give one class for each."
        )
    classes = {}
    for index, value in enumerate(array.ravel().tolist()):
        if not float(value).is_integer():
            raise InputError(f"Item {index} of {path} is {value}, which is no class. Save whole numbers.")
        classes[index] = require_class(int(value), task.classes if task else None, f"Item {index} of {path}")
    return class_labels(f"classes from {path}", classes)


def read_subfolders(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    """Take the pictures' subfolders as classes. An empty one counts, which keeps the others' numbers right."""
    names = sorted(
        each.name for each in path.iterdir() if each.is_dir() and not each.name.startswith((".", "__MACOSX"))
    )
    folders = {index: name.partition("/")[0] for index, name in enumerate(samples.names) if "/" in name}
    if not folders:
        raise InputError(f"{path} has no subfolders of pictures to take as classes, and no label files beside them.")
    samples.warn_unlabelled(folders, path)
    count = task.classes if task else None
    numbered = all(name.isdecimal() for name in names)
    if numbered and count and len(names) < count:
        classes = {
            index: require_class(int(name), count, f"The folder {path / name}") for index, name in folders.items()
        }
        return class_labels(f"the subfolders of {path}, whose names are the classes", classes)
    require_names(names, task, path)
    if numbered and names != sorted(names, key=int):
        log.warning("The classes are in sorted order, as torchvision has them: %s.", listing(names, 4))
    places = {name: index for index, name in enumerate(names)}
    classes = {index: places[name] for index, name in folders.items()}
    return class_labels(f"the {len(names)} subfolders of {path}, in sorted order", classes, names)
