"""trtkit's log on standard error: notes, warnings and progress bars."""

import logging
import sys

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from trtkit.core.progress import Activity
from trtkit.report.text import console, print_line, printable


class LogDisplay(logging.Handler):
    """Attaches itself to the `trtkit` logger until `detach`, and keeps the warnings for the JSON result."""

    def __init__(self, level: int, tensorrt_level: int) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self._console = console(sys.stderr)
        self._bars: Progress | None = None
        self._activities: dict[Activity, TaskID | None] = {}
        progress_level = logging.DEBUG if level <= logging.INFO else level
        levels = {"trtkit": level, "trtkit.tensorrt": tensorrt_level, "trtkit.progress": progress_level}
        self._levels = {name: logging.getLogger(name).level for name in levels}
        for name, threshold in levels.items():
            logging.getLogger(name).setLevel(threshold)
        logging.getLogger("trtkit").addHandler(self)

    def detach(self) -> None:
        logging.getLogger("trtkit").removeHandler(self)
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        self._stop_bars()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if activity := getattr(record, "activity", None):
            self._advance(activity)
        elif record.name == "trtkit.tensorrt":
            print_line(self._console, f"TensorRT {record.levelname.lower()}: {message}", "dim")
        elif record.levelno >= logging.WARNING:
            if message not in self.warnings:
                self.warnings.append(message)
                print_line(self._console, f"Warning: {message}", "bold yellow")
        else:
            print_line(self._console, message)

    def _advance(self, activity: Activity) -> None:
        if activity not in self._activities:
            self._activities[activity] = self._add_bar(activity)
        bar = self._activities.pop(activity) if activity.finished else self._activities[activity]
        if self._bars is not None and bar is not None:
            self._bars.update(bar, completed=activity.done)
            if activity.finished:
                self._bars.remove_task(bar)
        if not self._activities:
            self._stop_bars()

    def _add_bar(self, activity: Activity) -> TaskID | None:
        if not self._console.is_terminal:
            print_line(self._console, f"{activity.title}...")
            return None
        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            self._bars = Progress(*columns, TimeElapsedColumn(), console=self._console, transient=True)
            self._bars.start()
        return self._bars.add_task(printable(activity.title), total=activity.total)

    def _stop_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
            self._bars = None
