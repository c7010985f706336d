"""trtkit's log on standard error: notes, warnings and progress bars."""

import logging
import sys

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from trtkit.core.progress import Task
from trtkit.report.text import console, print_line, printable


class LogDisplay(logging.Handler):
    """Attaches itself to the `trtkit` logger until `detach`, and keeps the warnings for the JSON result."""

    def __init__(self, level: int, tensorrt_level: int) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self._console = console(sys.stderr)
        self._bars: Progress | None = None
        self._tasks: dict[Task, TaskID | None] = {}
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
        if task := getattr(record, "task", None):
            self._advance(task)
        elif record.name == "trtkit.tensorrt":
            print_line(self._console, f"TensorRT {record.levelname.lower()}: {message}", "dim")
        elif record.levelno >= logging.WARNING:
            if message not in self.warnings:
                self.warnings.append(message)
                print_line(self._console, f"Warning: {message}", "bold yellow")
        else:
            print_line(self._console, message)

    def _advance(self, task: Task) -> None:
        if task not in self._tasks:
            self._tasks[task] = self._add_bar(task)
        bar = self._tasks.pop(task) if task.finished else self._tasks[task]
        if self._bars is not None and bar is not None:
            self._bars.update(bar, completed=task.done)
            if task.finished:
                self._bars.remove_task(bar)
        if not self._tasks:
            self._stop_bars()

    def _add_bar(self, task: Task) -> TaskID | None:
        if not self._console.is_terminal:
            print_line(self._console, f"{task.title}...")
            return None
        if self._bars is None:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
            self._bars = Progress(*columns, TimeElapsedColumn(), console=self._console, transient=True)
            self._bars.start()
        return self._bars.add_task(printable(task.title), total=task.total)

    def _stop_bars(self) -> None:
        if self._bars is not None:
            self._bars.stop()
            self._bars = None
