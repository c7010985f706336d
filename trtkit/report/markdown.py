"""Markdown in which users' text stays text, and the file that it goes into."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import TrtkitError
from trtkit.core.files import PathLike
from trtkit.report.text import printable

# Markup, and what GitHub turns into links, mentions, emoji or formulas.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&#!@$]|:(?! )|(?<=www)\.", re.IGNORECASE)


def escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    rule = ["---:" if name in numeric else "---" for name in headings]
    return "\n".join(f"| {' | '.join(line)} |" for line in [headings, rule, *([*map(escaped, row)] for row in rows)])


def write_markdown(path: PathLike, text: str) -> None:
    """Replace a file, or append to it if it is GitHub's summary of the step, to which other commands add too."""
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if not summary or os.path.realpath(summary) != os.path.realpath(path):
        files.write(path, text)
        return
    try:
        with Path(path).open("ab") as file:
            # An empty line first, or a table or a list above would swallow the heading.
            file.write(("\n\n" * bool(file.tell()) + text).encode(errors="backslashreplace"))
    except OSError as error:
        raise TrtkitError(f"Cannot write {path}: {error.strerror}.") from error
