"""Showing progress on standard error: bars on a terminal, and anywhere else a line at intervals."""

import logging
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from rich.progress_bar import ProgressBar
from rich.text import Text

from trtkit.core.progress import Activity
from trtkit.report.text import console, print_line, terminal_width

LINE_SECONDS = 10.0  # between the lines of a log
FRAME_SECONDS = 0.2  # between the redraws of the bars
BRIEF_SECONDS = 1.0  # an inner activity, or a gap between two, that is over sooner is not shown
clock = time.monotonic

_TITLE_WIDTH, _BAR_WIDTHS, _FIGURES_WIDTH = 38, range(8, 41), 24
_ERASE_RIGHT, _ERASE_BELOW, _DOWN, _SAVE_CURSOR, _RESTORE_CURSOR = "\x1b[K", "\x1b[J", "\x1bD", "\x1b7", "\x1b8"


@dataclass
class _Timed:
    """An activity, with when it began and when it last made a step."""

    activity: Activity
    began: float
    stepped: float = 0
    done: int = 0

    def seconds_left(self, now: float) -> float | None:
        """Estimate from the pace so far. A step that is overdue slows the pace, and a last one leaves no estimate."""
        spent, total, whole = now - self.began, self.activity.total, self.activity.seconds
        if whole is None and total and self.done:
            whole = total * max((self.stepped - self.began) / self.done, spent / (self.done + 1))
        return whole - spent if whole and whole - spent >= 0.5 else None

    def count(self, at_most: str = "at most ") -> str:
        total = self.activity.total
        if total is None:
            return f"{self.done:,}" if self.done else ""
        return f"{self.done:,} of {at_most * self.activity.at_most}{total:,}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


class ProgressDisplay(logging.Handler):
    """Follows the activities until `stop`. A thread shows them, so that a long native call does not silence it."""

    def __init__(self, interval: float) -> None:
        super().__init__()
        self._open: dict[Activity, _Timed] = {}
        self._gap = _Timed(Activity("Working", None), clock())
        self._stopped = threading.Event()
        logging.getLogger("trtkit.progress").addHandler(self)
        threading.Thread(target=self._repeat, args=(interval,), name="trtkit-progress", daemon=True).start()

    def stop(self) -> None:
        logging.getLogger("trtkit.progress").removeHandler(self)
        with self._turn():
            self._stopped.set()

    def emit(self, record: logging.LogRecord) -> None:
        activity: Activity = vars(record)["activity"]
        if activity.finished:
            self._open.pop(activity, None)
            self._gap.began = clock()
        elif timed := self._open.get(activity):
            if activity.done != timed.done:
                timed.done, timed.stepped = activity.done, clock()
        elif activity.total != 0:
            announced = all(outer.outline for outer in self._open)
            self._open[activity] = _Timed(activity, clock())
            if announced:
                self._begin(self._open[activity])

    def refresh(self) -> None:
        """Show the outermost activity and the two innermost, or that the work goes on between activities."""
        with self._turn():
            if not self._stopped.is_set():
                now, opened = clock(), list(self._open.values())
                others = opened[1:] if opened else [self._gap]
                lasting = [each for each in others if now - each.began >= BRIEF_SECONDS]
                self._show([*opened[:1], *lasting[-2:]], now)

    def _turn(self) -> Any:
        return self.lock  # which `emit` holds too, and which `logging` frees in a forked process

    def _repeat(self, interval: float) -> None:
        while not self._stopped.wait(interval):
            self.refresh()

    def _begin(self, timed: _Timed) -> None:
        raise NotImplementedError

    def _show(self, rows: Sequence[_Timed], now: float) -> None:
        raise NotImplementedError


class Lines(ProgressDisplay):
    """Progress for a log: a line as each piece of work begins, and one with the counts at every interval."""

    def __init__(self, stream: TextIO) -> None:
        self._console, self._last_title = console(stream), ""
        super().__init__(LINE_SECONDS)

    def _begin(self, timed: _Timed) -> None:
        title, count = timed.activity.title, timed.count()
        if title != self._last_title:
            print_line(self._console, f"{title}: {count}" if count else f"{title}...")
        self._last_title = title

    def _show(self, rows: Sequence[_Timed], now: float) -> None:
        parts = []
        for row in rows:
            left, about = row.seconds_left(now), "up to" if row.activity.at_most else "about"
            estimate = f"{about} {_duration(left)} left" if left else ""
            figures = row.count(), f"{_duration(now - row.began)} so far", estimate
            parts.append(f"{row.activity.title}: {', '.join(filter(None, figures))}")
        if parts:
            print_line(self._console, "; ".join(parts))
        else:  # one activity has just ended, so the next one's first line stands in for this
            self._last_title = ""


class Bars(ProgressDisplay):
    """Progress for a terminal: a bar for each activity, drawn below the cursor.

    rich's live display hides the cursor, which a crash then leaves hidden, and erases upwards, which takes away what a
    plugin or a subprocess has printed. Here the cursor stays visible where the next text belongs.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._console, self._drawn = stream, console(stream), False
        super().__init__(FRAME_SECONDS)
        self._proxy: Any = _Proxy(stream, self)
        sys.stderr = self._proxy

    def stop(self) -> None:
        super().stop()
        self.write("")
        self._stream.flush()
        if sys.stderr is self._proxy:
            sys.stderr = self._stream

    def write(self, text: str) -> int:
        """Write text in place of the bars, which the next frame draws again."""
        with self._turn():
            if self._drawn:
                self._stream.write(_frame([]))
                self._drawn = False
            return self._stream.write(text)

    def _begin(self, timed: _Timed) -> None:
        self.refresh()

    def _show(self, rows: Sequence[_Timed], now: float) -> None:
        if rows or self._drawn:
            width = terminal_width(self._stream) - 1  # some terminals wrap as soon as the last column is filled
            self._drawn = bool(rows)
            self._stream.write(_frame([self._line(row, depth, width, now) for depth, row in enumerate(rows)]))
            self._stream.flush()

    def _line(self, row: _Timed, depth: int, width: int, now: float) -> str:
        left, plain = row.seconds_left(now), self._console.options.ascii_only
        time_text = f"{_duration(left)} left" if left else _duration(now - row.began)
        figures = f"{row.count('<=' if plain else '≤')}  {time_text}".strip()
        title = Text("  " * depth + row.activity.title)
        title.truncate(min(_TITLE_WIDTH, max(width - len(figures) - 1, 1)), overflow="crop", pad=True)
        bar_width = min(width - _TITLE_WIDTH - _FIGURES_WIDTH - 2, _BAR_WIDTHS[-1])
        bar = Text()
        if bar_width in _BAR_WIDTHS:
            drawn = self._console.render(ProgressBar(row.activity.total or 1, row.done, bar_width))
            bar = Text.assemble(*((part.text, part.style or "") for part in drawn if row.activity.total))
            bar.truncate(bar_width + 1, pad=True)
        line = Text.assemble(title, " ", bar, figures)
        line.truncate(width, overflow="crop")
        with self._console.capture() as captured:
            self._console.print(line, end="", soft_wrap=True)
        return captured.get()


def _frame(lines: Sequence[str]) -> str:
    """Return the codes that replace all that follows the cursor with these lines, and leave the cursor where it is."""
    # Going down and up again scrolls where there is no room, which would void a position that was already saved.
    room = f"{_DOWN * (height := max(len(lines), 1))}\x1b[{height}A"
    # The cursor's own line is erased apart, since tmux copies a screen to its history when it is erased from the top.
    return f"{_ERASE_RIGHT}{room}{_SAVE_CURSOR}\r\n{_ERASE_BELOW}" + "\r\n".join(lines) + _RESTORE_CURSOR


class _Proxy:
    """A stream whose writes go through the bars."""

    def __init__(self, stream: TextIO, bars: Bars) -> None:
        self._stream, self.write = stream, bars.write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def show_progress() -> ProgressDisplay:
    """Start the display that suits standard error."""
    screen = console(sys.stderr)
    draws = sys.stderr.isatty() and screen.is_interactive and not screen.legacy_windows
    return Bars(sys.stderr) if draws else Lines(sys.stderr)
