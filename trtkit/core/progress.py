"""Progress as log records, so that library code needs no display and the command line can draw bars."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

log = logging.getLogger("trtkit.progress")


@dataclass(eq=False)
class Activity:
    """The `activity` attribute of each record."""

    title: str
    total: int | None
    done: int = 0
    finished: bool = False


@contextmanager
def track(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Announce a piece of work, and yield a function that takes the number of steps just made."""
    state = Activity(title, total)

    def advance(steps: int) -> None:
        state.done += steps
        log.debug("%s: %d of %s", title, state.done, total or "?", extra={"activity": state})

    advance(0)
    try:
        yield advance
    finally:
        state.finished = True
        advance(0)
