"""Which sample each label is for, by file name."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES

log = logging.getLogger(__name__)

SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, ".txt")
Parts = tuple[str, ...]

_KINDS = ("images", "labels", "masks", "annotations")  # folders that part a picture from its labels
_SPLIT = re.compile(r"(train|val|test)(?:ing|id|idation)?[_-]?\d*")


def _parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")) or ("",)


def _loose_parts(name: str) -> Parts:
    """Split a path into its parts, without letter case, the file's type, or folders such as `images` and `labels`."""
    *folders, file = _parts(unicodedata.normalize("NFC", name).casefold())
    stem = file.rpartition(".")[0] if file.endswith(SUFFIXES) else file
    return *(each for each in folders if each not in _KINDS), stem


class _Folders:
    """Tells whether a label's folder can be that of a sample. Data gets moved, so that they differ proves nothing."""

    def __init__(self, ours: Iterable[str], theirs: Iterable[str]) -> None:
        endings = []
        for names in (ours, theirs):
            folders = {_loose_parts(name)[:-1] for name in names}
            endings.append({folder[start:] for folder in folders for start in range(len(folder))})
        self._shared = endings[0] & endings[1]

    def _ending(self, folder: Parts) -> Parts:
        """Return the longest ending of a folder that the other side has too."""
        return next((folder[start:] for start in range(len(folder)) if folder[start:] in self._shared), ())

    def agree(self, sample: str, label: str) -> bool:
        """Return false if either folder has a closer match on the other side, or they are different splits."""
        ours, theirs = _loose_parts(sample)[:-1], _loose_parts(label)[:-1]
        if ours[len(ours) - len(theirs) :] == theirs:
            return True
        # The folder of a class may lie below that of the split.
        splits = [{found[1] for each in folder[-2:] if (found := _SPLIT.fullmatch(each))} for folder in (ours, theirs)]
        return self._ending(ours) == self._ending(theirs) and not (all(splits) and splits[0].isdisjoint(splits[1]))


class SampleFiles:
    """The `names` of all samples of a source, by index. They are relative to its `folder`, if it has one.

    Samples that are the lines of a file have that as `texts`.
    """

    def __init__(self, names: Sequence[str], path: Path | None, of_texts: bool = False) -> None:
        self.names, self.texts = names, path if of_texts else None
        self.folder = path and (path if path.is_dir() else path.parent).resolve()

    @cached_property
    def _stems(self) -> set[str]:
        return {_loose_parts(name)[-1] for name in self.names}

    def has(self, name: str) -> bool:
        """Return whether any sample has this name, in any folder and of any type."""
        return _loose_parts(name)[-1] in self._stems

    def match(self, labels: Sequence[str], source: Path) -> dict[int, int]:
        """Return each sample's position in `labels`. Those whose paths end alike for longest pair first.

        A label of the same name in another sample's folder, or in another split, is not the sample's.
        """
        ours = {index: os.path.normpath(Path(self.folder or "", name)) for index, name in enumerate(self.names)}
        theirs = dict(enumerate(labels))
        folders, pairs = _Folders(ours.values(), labels), dict[int, int]()
        for split in (_parts, _loose_parts):
            pairs |= _pair(ours, theirs, split, folders)
        namesakes = _groups(theirs, _loose_parts, 1)
        for stem, indices in _groups(ours, _loose_parts, 1).items():
            if not any(
                folders.agree(ours[index], labels[place]) for place in namesakes.get(stem, ()) for index in indices
            ):
                continue
            alike = [name for name in labels if _loose_parts(name)[-1:] == stem]
            samples = [name for name in self.names if _loose_parts(name)[-1:] == stem]
            raise InputError(
                f"It is unclear which of the labels {listing(alike, 3)} in {source} is for which of the samples "
                f"{listing(samples, 3)}. Give both the same folders, or names of their own."
            )
        if not pairs:
            where = f" in {self.folder}" if self.folder else ""
            raise InputError(
                f"No label in {source} is for any of the samples: it has {listing(labels, 3) or 'none'}, and they are "
                f"{listing(self.names, 3)}{where}. Give the labels of these samples."
            )
        if theirs:
            log.warning("%s has labels with no picture, which are left out: %s.", source, listing(theirs.values()))
        return pairs

    def warn_unlabelled(self, labelled: Mapping[int, object], source: Path) -> None:
        if bare := [name for index, name in enumerate(self.names) if index not in labelled]:
            log.warning("%s has no label for %s, so the figures with labels leave those out.", source, listing(bare))


def _groups(names: Mapping[int, str], split: Callable[[str], Parts], depth: int) -> dict[Parts, list[int]]:
    groups = defaultdict(list)
    for index, name in names.items():
        groups[split(name)[-depth:]].append(index)
    return groups


def _pair(
    ours: dict[int, str], theirs: dict[int, str], split: Callable[[str], Parts], folders: _Folders
) -> dict[int, int]:
    """Pair the names whose paths end alike, and remove them from both sides."""
    pairs = {}
    for depth in range(max((len(split(name)) for name in theirs.values()), default=0), 0, -1):
        labels = _groups(theirs, split, depth)
        for ending, (sample, *rivals) in _groups(ours, split, depth).items():
            if (
                not rivals
                and len(labels.get(ending, ())) == 1
                and folders.agree(ours[sample], theirs[labels[ending][0]])
            ):
                pairs[sample] = labels[ending][0]
                del ours[sample], theirs[pairs[sample]]
    return pairs
