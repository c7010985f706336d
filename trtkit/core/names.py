"""Matching what users type against the names in a model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TypeVar

from trtkit.core.errors import InputError

Item = TypeVar("Item")

_LEAST_LIKENESS = 0.5  # a little below difflib's default of 0.6, since a glob spells only a part of a name


class UniqueNames:
    """Hands out each name once, adding `_2`, `_3` and so on to one that is taken."""

    def __init__(self, taken: Iterable[str | None] = ()) -> None:
        self._counts = dict.fromkeys(taken, 1)

    def __call__(self, wanted: str) -> str:
        name = wanted
        while name in self._counts:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._counts[name] = 1
        return name


def listing(names: Iterable[str], limit: int = 8) -> str:
    """Join names as `a, b and 3 more`."""
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the names nearest to a wrong one."""
    known = list(known)
    if near := get_close_matches(name.strip("*"), known, n=3, cutoff=_LEAST_LIKENESS):
        return f"Did you mean {' or '.join(near)}?"
    return f"The choices are: {listing(known)}." if known else "There are none to choose from."


def split_name(text: str) -> tuple[str, str]:
    """Split `NAME:VALUE` at the last colon, since names contain colons. That of a Windows drive is the value's."""
    # With nothing before it, a letter is a name, as in `y:/tmp/y.npy`.
    if match := re.fullmatch(r"(.+):(\s*(?:\\\\[?.]\\)?[A-Za-z]:[\\/][^:]*)", text, re.DOTALL):
        return match[1], match[2]
    name, _, value = text.rpartition(":")
    return name, value


def fits(name: str, glob: str) -> bool:
    """Return whether a name matches a glob. `layer[0]` matches itself, though as a glob it would not."""
    return name in (glob, glob.strip()) or fnmatchcase(name, glob.strip())


def fits_any(name: str, globs: Iterable[str]) -> bool:
    return any(fits(name, glob) for glob in globs)


def by_name(by_glob: Mapping[str, Item], known: Iterable[str]) -> dict[str, Item]:
    """Give each name that a glob matches its own item, or else that of the last such glob."""
    known = list(known)
    matched = {name: item for glob, item in by_glob.items() if glob not in known for name in known if fits(name, glob)}
    return matched | {name: item for name, item in by_glob.items() if name in known}


def select(globs: Iterable[str], known: Sequence[str], option: str, kind: str) -> list[str]:
    """Return the names that match any glob, in their own order. A glob that matches nothing is an error."""
    chosen: set[str] = set()
    for glob in globs:
        matches = {name for name in known if fits(name, glob)}
        if not matches:
            raise InputError(f"{option} '{glob}' matches no {kind}. {suggest(glob, known)}")
        chosen |= matches
    return [name for name in known if name in chosen]
