"""A folder of pictures whose pixels are classes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.data.finding import IMAGE_SUFFIXES, find_files
from trtkit.data.images.picture import open_picture
from trtkit.evaluation.labels.labels import Labels, require_class
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.labels.orientation import Orientations
from trtkit.evaluation.labels.yolo import own_split
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Task
from trtkit.evaluation.tasks.segment import ClassMap
from trtkit.spec.data import draw

IGNORED = 255


def read_masks(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    """Open a folder of masks, each read with its picture. 255 is left out, except in black and white masks."""
    folder, classes = own_split(path, samples), task.classes if task else None
    found = find_files(folder, IMAGE_SUFFIXES)
    names = [file.relative_to(folder).as_posix() for file in found]
    names = [
        name if samples.has(name) else re.sub(r"(?i)[_.-](mask|label|seg|gt)s?(?=\.\w+$)", "", name) for name in names
    ]
    paths = {index: found[place] for index, place in samples.match(names, folder).items()}
    samples.warn_unlabelled(paths, folder)
    some = list(paths.values())
    binary = classes in (2, None) and all(np.isin(_pixels(some[i]), (0, 255)).all() for i in draw(len(some), 32, 0))

    orientations = Orientations(folder, samples, paths, lambda index: open_picture(paths[index], None).size)

    def mask(sample: Sample, offset: int, limit: int | None) -> ClassMap | None:
        if sample.index not in paths:
            return None
        pixels = _pixels(paths[sample.index])
        pixels[pixels == IGNORED] = 1 if binary else IGNORED if (classes or 0) > IGNORED else -1
        pixels[pixels >= 0] += offset  # where they count from 1, as in ADE20K, 0 is left out
        require_class(int(pixels.max(initial=0)), limit, f"The mask {paths[sample.index]}")
        return ClassMap(orientations.of(sample, (pixels.shape[1], pixels.shape[0])).pixels(pixels))

    def shifted(offset: int, limit: int | None = classes) -> Labels:
        return Labels(f"{len(paths):,} masks from {folder}", lambda sample: mask(sample, offset, limit))

    return replace(shifted(0, None), shifted=shifted)


def _pixels(path: Path) -> Array:
    picture = open_picture(path, None)
    pixels = np.asarray(picture.convert("L") if picture.mode in ("1", "LA") else picture).astype(np.int32)
    if pixels.ndim == 3 and (pixels[..., 1:3] != pixels[..., :1]).any():
        raise InputError(
            f"{path} is in colour, so it is no mask of classes. Save it as a grey or palette PNG whose values are the "
            "classes. If the pictures' subfolders are the classes, give --labels the same folder as --images."
        )
    return pixels[..., 0] if pixels.ndim == 3 else pixels
