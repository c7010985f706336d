"""Terminal output in which users' text stays text."""

import re
import shutil
from typing import IO

from rich.console import Console

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep_lines: bool = False) -> str:
    """Control characters spelled out, so that a name cannot move the cursor or forge a line."""
    return _CONTROL.sub(lambda match: match[0] if keep_lines and match[0] == "\n" else ascii(match[0])[1:-1], text)


def console(file: IO[str]) -> Console:
    """A console that reads no markup or emoji codes in what it prints."""
    width = shutil.get_terminal_size((120, 24)).columns if not file.isatty() else None
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
