"""trtkit's log on standard error: notes, warnings and progress."""

import logging
import sys

from trtkit.report.progress import show_progress
from trtkit.report.text import console, print_line


class LogDisplay(logging.Handler):
    """Attaches itself to the `trtkit` logger until `detach`, and keeps the warnings for the JSON result."""

    def __init__(self, level: int, tensorrt_level: int) -> None:
        super().__init__()
        self.warnings: list[str] = []
        self._progress = show_progress() if level <= logging.INFO else None
        self._console = console(sys.stderr)
        progress_level = logging.DEBUG if self._progress else level
        levels = {"trtkit": level, "trtkit.tensorrt": tensorrt_level, "trtkit.progress": progress_level}
        self._levels = {name: logging.getLogger(name).level for name in levels}
        for name, threshold in levels.items():
            logging.getLogger(name).setLevel(threshold)
        self.addFilter(lambda record: record.name != "trtkit.progress")
        logging.getLogger("trtkit").addHandler(self)

    def end_progress(self) -> None:
        """Clear the bars for good, before a result or an error is shown."""
        if self._progress:
            self._progress.stop()

    def detach(self) -> None:
        logging.getLogger("trtkit").removeHandler(self)
        for name, level in self._levels.items():
            logging.getLogger(name).setLevel(level)
        self.end_progress()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.name == "trtkit.tensorrt":
            print_line(self._console, f"TensorRT {record.levelname.lower()}: {message}", "dim")
        elif record.levelno >= logging.WARNING:
            if message not in self.warnings:
                self.warnings.append(message)
                print_line(self._console, f"Warning: {message}", "bold yellow")
        else:
            print_line(self._console, message)
