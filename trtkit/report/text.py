"""Terminal output in which users' text stays text."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import IO

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from trtkit.core.messages import printable as printable

PIPED_WIDTH = 120


def console(file: IO[str]) -> Console:
    """Return a console that reads no markup or emoji codes in what it prints."""
    given = os.environ.get("COLUMNS", "")
    width = (int(given) if given.isdecimal() else 0) or (terminal_width(file) if file.isatty() else PIPED_WIDTH)
    # Without a height, rich takes a dumb terminal for one of 80 columns.
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width, height=24)


def terminal_width(file: IO[str]) -> int:
    """Return the columns that this stream's own terminal has now, or 80 if it does not say."""
    with suppress(OSError):
        return os.get_terminal_size(file.fileno()).columns or 80
    return 80


def print_line(console: Console, text: str, style: str | None = None) -> None:
    """Print a line unwrapped, so that names and commands can be copied."""
    console.print(printable(text), style=style, soft_wrap=True)


def print_wrapped(
    console: Console, label: str | Text, parts: Sequence[str], gap: str = " ", style: str | None = None
) -> None:
    """Print the parts after a label. A terminal gets them on as many lines as it needs, each part whole."""
    start = label if isinstance(label, Text) else Text(printable(label))
    indent = " " * start.cell_len
    lines = [indent + gap.join(parts[:1])]
    for part in parts[1:]:
        if _fits(console, lines[-1] + gap + part):
            lines[-1] += gap + part
        elif part:
            lines.append(indent + part if _fits(console, indent + part) else part)
    console.print(start + printable(lines[0][len(indent) :]), style=style, soft_wrap=True)
    for line in lines[1:]:
        print_line(console, line, style)


def _fits(console: Console, line: str) -> bool:
    """Return whether a line fits the terminal. A file has room for any line."""
    return not console.file.isatty() or cell_len(printable(line)) <= console.width


def print_prose(console: Console, text: str, style: str | None = None) -> None:
    """Print text that holds no command. A terminal gets it broken between words, under its own indent."""
    words = text.lstrip(" ")
    print_wrapped(console, text.removesuffix(words), words.split(" "), style=style)


def print_rows(console: Console, headings: Sequence[str], rows: Iterable[tuple[Sequence[str], str | None]]) -> None:
    """Print rows with their styles. The last column is a name, never folded, so that it can be searched and copied.

    On a terminal that is too narrow, each name goes above its figures, and then each figure beside its heading.
    """
    styled = [(headings, "bold"), *rows]
    widths = [max(len(cells[column]) for cells, _ in styled) for column in range(len(headings) - 1)]
    table = [([*map(str.rjust, cells, widths)], cells[-1], style) for cells, style in styled]
    indent = sum(widths) + 2 * len(widths)
    if 2 * indent <= console.width or all(_fits(console, " " * indent + name) for _, name, _ in table):
        for figures, name, style in table:
            print_wrapped(console, "  ".join([*figures, ""]), name.split(" "), style=style)
    elif _fits(console, "  ".join(["", *table[0][0]])):
        for figures, name, style in table:
            print_line(console, name, style)
            print_line(console, "  ".join(["", *figures]), style)
    else:
        for (*figures, name), style in styled[1:]:
            print_line(console, name, style)
            pairs = [f"{heading}: {figure}" for heading, figure in zip(headings, figures, strict=False) if figure]
            print_wrapped(console, "  ", pairs, "  ", style)


class Number(str):
    """The text of a figure, with the `value` by which a page sorts it."""

    value: object

    def __new__(cls, text: str, value: object) -> "Number":
        self = super().__new__(cls, text)
        self.value = value
        return self


def number(value: float | None, form: str) -> Number:
    """Return `format(value, form)`, which is empty for None."""
    return Number("" if value is None else format(value, form), value)


def size(count: float) -> str:
    """Format a number of bytes, as in `1.5 MiB`."""
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"


def with_module(node: str, modules: Mapping[str, str]) -> str:
    return f"{node} ({modules[node]})" if node in modules else node
