"""Progress as log records, so that library code needs no display and the command line can draw bars."""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

log = logging.getLogger("trtkit.progress")
Item = TypeVar("Item")
_on_step: ContextVar[Callable[[], None] | None] = ContextVar("on_step", default=None)


class Advance(Protocol):
    def __call__(self, steps: int, left: int | None = None) -> None:
        """Count the steps just made. `left` gives the number that remain, where that is now known better."""


@dataclass(eq=False)
class Activity:
    """A piece of work, which is the `activity` attribute of each record.

    With `at_most`, the total is an upper bound. `seconds` is for steps so unequal that their pace says nothing of the
    time left: it is the time that all of them should take, or 0 if that is unknown. A log does not announce the
    activities inside another, unless that is an `outline`.
    """

    title: str
    total: int | None
    at_most: bool = False
    seconds: float | None = None
    outline: bool = False
    done: int = 0
    finished: bool = False

    def advance(self, steps: int, left: int | None = None) -> None:
        done = self.done + steps
        if left is not None:
            self.total = done + left
        elif self.total is not None and done > self.total:
            self.total = None
        self.done = done
        log.debug("%s: %d of %s", self.title, done, self.total or "?", extra={"activity": self})
        if not self.finished and (on_step := _on_step.get()):
            on_step()

    def finish(self) -> None:
        self.finished = True
        self.advance(0)


@contextmanager
def track(
    title: str, total: int | None, *, at_most: bool = False, seconds: float | None = None, outline: bool = False
) -> Iterator[Advance]:
    """Announce an `Activity`, and yield the function that counts its steps."""
    activity = Activity(title, total, at_most, seconds, outline)
    try:
        activity.advance(0)
        yield activity.advance
    finally:
        activity.finish()


@contextmanager
def at_each_step(function: Callable[[], None]) -> Iterator[None]:
    """Call a function at each step that this thread makes. It may hold the work up, or end it by raising."""
    token = _on_step.set(function)
    try:
        yield
    finally:
        _on_step.reset(token)


def each(title: str, items: Collection[Item]) -> Iterator[Item]:
    """Yield the items as the steps of an activity."""
    with track(title, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
