"""Which sample each label is for, by file name."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES

log = logging.getLogger(__name__)

SUFFIXES = (*IMAGE_SUFFIXES, *ARRAY_SUFFIXES, ".txt")
Parts = tuple[str, ...]


def _parts(name: str) -> Parts:
    return tuple(part for part in re.split(r"[\\/]", name.strip()) if part not in ("", ".")) or ("",)


def _loose_parts(name: str) -> Parts:
    """Split a path into its parts, without letter case or the file's type."""
    *folders, file = _parts(name.casefold())
    return *folders, file.rpartition(".")[0] if file.endswith(SUFFIXES) else file


class SampleFiles:
    """The `names` of all samples of a source, by index. They are relative to its `folder`, if it has one."""

    def __init__(self, names: Sequence[str], path: Path | None) -> None:
        self.names = names
        self.folder = path and (path if path.is_dir() else path.parent).resolve()

    @cached_property
    def _stems(self) -> set[str]:
        return {_loose_parts(name)[-1] for name in self.names}

    def has(self, name: str) -> bool:
        """Return whether any sample has this name, in any folder and of any type."""
        return _loose_parts(name)[-1] in self._stems

    def match(self, labels: Sequence[str], source: Path) -> dict[int, int]:
        """Return each sample's position in `labels`. Those whose paths end alike for longest pair first."""
        ours = {index: f"{self.folder or ''}/{name}" for index, name in enumerate(self.names)}
        theirs = dict(enumerate(labels))
        pairs: dict[int, int] = {}
        for split in (_parts, _loose_parts):
            pairs |= _pair(ours, theirs, split)
        if unclear := _groups(ours, _loose_parts, 1).keys() & _groups(theirs, _loose_parts, 1).keys():
            alike = [name for name in labels if _loose_parts(name)[-1:] == min(unclear)]
            samples = [name for name in self.names if _loose_parts(name)[-1:] == min(unclear)]
            raise InputError(
                f"It is unclear which of the labels {listing(alike, 3)} in {source} is for which of the samples "
                f"{listing(samples, 3)}. Give both the same folders, or names of their own."
            )
        if not pairs:
            raise InputError(
                f"No label in {source} is for any of the samples: it has {listing(labels, 3) or 'none'}, and they are "
                f"{listing(self.names, 3)}. Give the labels of these samples."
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


def _pair(ours: dict[int, str], theirs: dict[int, str], split: Callable[[str], Parts]) -> dict[int, int]:
    """Pair the names whose paths end alike, and remove them from both sides."""
    pairs = {}
    for depth in range(max((len(split(name)) for name in theirs.values()), default=0), 0, -1):
        labels = _groups(theirs, split, depth)
        for ending, (sample, *rivals) in _groups(ours, split, depth).items():
            if not rivals and len(labels.get(ending, ())) == 1:
                pairs[sample] = labels[ending][0]
                del ours[sample], theirs[pairs[sample]]
    return pairs
