"""Reading the lists and tables that people and spreadsheets write: texts, labels, pictures and tensor ranges."""

import csv
import re
from collections.abc import Callable
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError

Rows = dict[int, list[str]]
"""Each row's cells, by the number of its line."""


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any locale's spelling."""
    return bool(re.fullmatch(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?", cell))


class Table:
    """A text file as lines, or as rows of cells. Blank lines, and those that start with `comment`, are left out."""

    def __init__(self, path: Path, comment: str | None = None) -> None:
        self.path, lines = path, files.read_text(path).split("\n")
        self._raw = ["" if comment and line.lstrip().startswith(comment) else line for line in lines]
        self.lines = {number: line.strip() for number, line in enumerate(self._raw, 1) if line.strip()}
        if damaged := next((number for number, line in self.lines.items() if "\0" in line), None):
            raise InputError(f"{path}, line {damaged}, has a NUL byte, so it is not plain text. Save it as UTF-8.")

    def rows(self, separator: str, prose: bool = False, respell: Callable[[str], str] = str) -> Rows:
        """Split the lines as CSV, each after `respell`. Empty rows are left out.

        Where the file is not valid CSV, the quotation marks of `prose` belong to its texts, as in GLUE's tables.
        Any other file is then read a line at a time, so that one stray mark does not swallow the rest.
        """
        lines = list(map(respell, self._raw))
        reader = csv.reader(
            (f"{each}\n" for each in lines), delimiter=separator, skipinitialspace=not prose, strict=True
        )
        try:
            rows = {reader.line_num: cells for cells in reader}  # noqa: B035
        except csv.Error:
            rows = {
                number: line.split(separator) if prose else self._cells(number, line, separator)
                for number, line in enumerate(lines, 1)
            }
        return {number: [cell.strip() for cell in cells] for number, cells in rows.items() if "".join(cells).strip()}

    def _cells(self, number: int, line: str, separator: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{self.path}, line {number} cannot be read: {error}. Save the table as CSV.") from error
