"""Pictures for one or several of a model's inputs. Those of several are paired by their names."""

import logging
import os
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path, PurePosixPath

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.images.folder import PictureFiles, Pictures, TransformedPictures
from trtkit.data.samples import Placement, is_mask
from trtkit.spec.data import ImageFolder, Preprocess

log = logging.getLogger(__name__)


class PairedPictures:
    """Samples with a picture for each of the `inputs`, which are those that `--feed` leaves."""

    def __init__(self, data: ImageFolder, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> None:
        specs = {spec.name: spec for spec in inputs}
        folders = dict(data.folders)
        if "" in folders:
            folders = {_only_picture_input(inputs): folders[""]}
        for name in folders:
            if name not in specs:
                raise InputError(f"--images '{name}' names no input that is left to fill. {suggest(name, specs)}")
        if missing := [spec for spec in inputs if spec.name not in folders]:
            raise InputError(f"--images leaves inputs without data. Add {_options_for(missing)}, or use --data.")
        preprocess = data.preprocess
        self._pictures: dict[str, Pictures | TransformedPictures] = {
            name: Pictures(Path(folder), preprocess, specs[name], shapes)
            if isinstance(preprocess, Preprocess)
            else TransformedPictures(Path(folder), preprocess, specs[name])
            for name, folder in folders.items()
        }
        self._first = next(iter(self._pictures.values()))
        self._indices = _pair(self._pictures)

    def __len__(self) -> int:
        return len(next(iter(self._indices.values())))

    def label(self, index: int) -> str:
        return self._first.label(next(iter(self._indices.values()))[index])

    def shapes(self, index: int) -> Mapping[str, Dims]:
        return {name: pictures.shape_of(self._indices[name][index]) for name, pictures in self._pictures.items()}

    def kind(self, index: int) -> Hashable | None:
        batched = all(pictures.batched for pictures in self._pictures.values())
        return tuple(self.shapes(index).values()) if batched else None

    def fill(self, index: int, name: str, out: Array) -> Placement | None:
        """Write one input's picture. Only the first input's has a placement, since labels are about that."""
        placement = self._pictures[name].fill(self._indices[name][index], out)
        return placement if self._pictures[name] is self._first else None

    def describe(self) -> str:
        return self._first.describe()


def _is_picture(spec: TensorSpec) -> bool:
    if len(spec.shape) not in (3, 4) or not ("float" in spec.dtype or spec.dtype == "uint8"):
        return False
    return bool({spec.shape[-3], spec.shape[-1]} & {1, 3, -1})


def _only_picture_input(inputs: Sequence[TensorSpec]) -> str:
    found = [spec for spec in inputs if len(inputs) == 1 or _is_picture(spec)]
    if len(found) != 1:
        raise InputError(
            f"--images DIR feeds one input, and the model has {len(inputs)}: {listing(spec.name for spec in inputs)}. "
            f"Give {_options_for(inputs)}, or all of them with --data."
        )
    return found[0].name


def _options_for(inputs: Sequence[TensorSpec]) -> str:
    return " and ".join(
        f"--images {spec.name}=DIR"
        if _is_picture(spec)
        else f"--feed {spec.name}:{1 if is_mask(spec.name) else 'VALUE'} ({spec.dtype} {show(spec.shape)})"
        for spec in inputs
    )


def _pair(pictures: Mapping[str, PictureFiles]) -> dict[str, Sequence[int]]:
    """Return which of each input's pictures goes into each sample. The type of file and letter case may differ."""
    if len(pictures) == 1:
        return {name: range(len(each)) for name, each in pictures.items()}
    labels = {name: [each.label(index) for index in range(len(each))] for name, each in pictures.items()}
    paths = {name: [PurePosixPath(label) for label in each] for name, each in labels.items()}
    if not set.intersection(*({path.parent for path in each} for each in paths.values())):
        paths = {name: _within_their_folder(each) for name, each in paths.items()}
    stems = {name: [str(path.with_suffix("")).lower() for path in each] for name, each in paths.items()}
    unique = all(len(set(each)) == len(each) for each in stems.values())
    keys = stems if unique else {name: list(map(str, each)) for name, each in paths.items()}
    places = {name: {key: index for index, key in enumerate(each)} for name, each in keys.items()}
    common = [key for key in next(iter(places.values())) if all(key in each for each in places.values())]
    if not common:
        firsts = ", ".join(f"{each[0]} for '{name}'" for name, each in labels.items())
        raise InputError(f"Pictures are paired by name, and no name is there for every input: the first are {firsts}.")
    paired = set(common)
    unpaired = [(name, index) for name, each in places.items() for key, index in each.items() if key not in paired]
    if alone := [f"{name}={labels[name][index]}" for name, index in unpaired]:
        log.warning("Left out, for want of a picture of the same name for every input: %s.", listing(alone))
    return {name: [each[key] for key in common] for name, each in places.items()}


def _within_their_folder(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """Return the names without the folder that a list gives, which is another for each input."""
    shared = len(os.path.commonprefix([path.parent.parts for path in paths]))  # noqa: RUF071, these are whole parts
    return [PurePosixPath(*path.parts[shared:]) for path in paths]
