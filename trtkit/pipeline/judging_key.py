"""A hash of what a build is judged by, besides its gates: the tasks, labels, metric and validation data."""

import hashlib
import os
import uuid
from contextlib import suppress
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.serialization import to_json
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES, find_files
from trtkit.data.fingerprints import fingerprint
from trtkit.evaluation.labels.places import behind_yaml
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data, path_of
from trtkit.spec.tasks import TaskOptions, metric_file


def judging_key(spec: BuildSpec) -> str | None:
    """Return the hash, or None if there are none of these. An iterable may give anything, so its key matches no other.

    An equal key does not show that a metric would give the same figures: see `BuildSpec.judged_by_code`.
    """
    task, validation = spec.task, spec.validation
    if task == TaskOptions() and validation is None:
        return None
    identity: list[object] = [task.tasks, validation is not None and (fingerprint(validation) or uuid.uuid4())]
    if task.metric is not None:
        path, function = metric_file(task)
        identity += [files.digest(path), function] if path and path.is_file() else ["a function"]
    if task.labels is not None:
        identity += _labels(Path(task.labels), spec.labelled_data)
    return hashlib.sha256(to_json(identity).encode()).hexdigest()


def _labels(path: Path, data: Data) -> list[object]:
    """Labels find their samples by name, so here names count as well as content."""
    samples = Path(source) if (source := path_of(data)) else None
    identity: list[object] = []
    for place in (path, *behind_yaml(path, data)):
        # Pictures are labels only as masks.
        masks = IMAGE_SUFFIXES if place is path and not (samples and samples.resolve() == path.resolve()) else ()
        identity += [(_relative(file, place), files.digest(file)) for file in _found(place, (".txt", *masks))]
    if samples:
        identity += [_relative(file, samples) for file in _found(samples, (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES))]
    return identity


def _found(place: Path, suffixes: tuple[str, ...]) -> list[Path]:
    with suppress(InputError):  # which the reader of the labels will explain
        return find_files(place, suffixes)
    return []


def _relative(file: Path, place: Path) -> str:
    return os.path.relpath(file, place).replace(os.sep, "/")
