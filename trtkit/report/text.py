"""Terminal output in which users' text stays text."""

import shutil
from collections.abc import Iterable, Sequence
from typing import IO

from rich.console import Console

from trtkit.core.messages import printable as printable


def console(file: IO[str]) -> Console:
    """A console that reads no markup or emoji codes in what it prints."""
    width = shutil.get_terminal_size((120, 24)).columns if not file.isatty() else None
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def print_line(console: Console, text: str, style: str | None = None) -> None:
    """Unwrapped, so that names and commands can be copied."""
    console.print(printable(text), style=style, soft_wrap=True)


def print_rows(console: Console, headings: Sequence[str], rows: Iterable[tuple[Sequence[str], str | None]]) -> None:
    """Rows with their styles. The last column is a name, never folded, so that it can be searched and copied."""
    styled = [(headings, "bold"), *rows]
    widths = [max(len(cells[column]) for cells, _ in styled) for column in range(len(headings) - 1)]
    for cells, style in styled:
        line = "  ".join([*map(str.rjust, cells, widths), cells[-1]])
        print_line(console, line, style)


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
