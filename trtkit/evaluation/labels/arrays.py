"""A .npy of labels in the order of the samples, which for files is that of their names."""

from pathlib import Path

import numpy as np

from trtkit.core.errors import InputError
from trtkit.core.files import DAMAGED_ARRAY
from trtkit.core.shapes import show
from trtkit.evaluation.labels.classes import checked_classes, class_labels
from trtkit.evaluation.labels.columns import Wanted, score_labels
from trtkit.evaluation.labels.labels import Labels, indexed_labels, require_class
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.task import Task


class LabelArray:
    """A class or a score for each sample, or a row with a 0 or a 1 for each class. `kind` is its task."""

    def __init__(self, path: Path, samples: SampleFiles, wanted: Wanted) -> None:
        try:
            array = np.asarray(np.load(path))
        except (OSError, *DAMAGED_ARRAY) as error:
            raise InputError(f"{path} is not a .npy file of numbers: {error}") from error
        if array.dtype.kind not in "biuf":
            raise InputError(f"{path} holds {array.dtype}, not numbers. Save each class as a whole number.")
        count = len(samples.names) // (1 + wanted.paired)
        self._marked = array.ndim == 2 and array.shape[1] > 1 and len(array) == count and np.isin(array, (0, 1)).all()
        if array.size != count and not (self._marked and not wanted.paired):
            raise InputError(
                f"{path} is {show(array.shape)}, and there are {count} {'pairs' if wanted.paired else 'samples'}. "
                "Give one label for each."
            )
        self._path, self._array = path, array if self._marked else array.ravel().repeat(1 + wanted.paired)
        several = bool(self._marked and (array.sum(1) != 1).any())
        self.kind = wanted.kind(several, () if self._marked else self._array[np.isfinite(self._array)].tolist())

    def read(self, task: Task | None) -> Labels:
        path, array, count = self._path, self._array, task.classes if task else None
        if self._marked and self.kind == "multilabel":
            if count not in (None, array.shape[1]):
                raise InputError(f"{path} has {array.shape[1]} columns, and the model {count} classes. Give one each.")
            findings = (frozenset(np.flatnonzero(row).tolist()) for row in array)
            return indexed_labels(f"findings from {path}", dict(enumerate(findings)))
        if self._marked and (self.kind != "classify" or (array.sum(1) != 1).any()):
            raise InputError(f"{path} has a row of findings for each sample. Give --task multilabel.")
        values = dict(enumerate((array.argmax(1) if self._marked else array.astype(float)).tolist()))
        if self.kind in ("rank", "embed"):
            return score_labels(path, {index: each for index, each in values.items() if np.isfinite(each)}, self.kind)
        for index, value in values.items():
            if not float(value).is_integer():
                raise InputError(
                    f"{self._where(index)} is {value}, which is no class. Save whole numbers, or give --task rank."
                )
        numbers = {index: int(value) for index, value in values.items()}
        if self.kind == "multilabel":
            lone = {
                index: frozenset([require_class(each, count, self._where(index))]) for index, each in numbers.items()
            }
            return indexed_labels(f"findings from {path}", lone)
        classes, rule = checked_classes(numbers, task, self._where)
        return class_labels(f"classes from {path}{rule}", classes)

    def _where(self, index: int) -> str:
        return f"Item {index} of {self._path}"
