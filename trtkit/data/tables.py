"""Reading the lists and tables that people and spreadsheets write: texts, labels, pictures and tensor ranges."""

import csv
import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError

Rows = dict[int, list[str]]
"""Each row's cells, by the number of its line."""


LABEL_TITLES = (
    r"(\w+ )?(labels?|class(es)?|categor(y|ies)|targets?|sentiment|polarity|emotions?|intent|topics?|tags?|findings?"
    r"|scores?|similarity|relevance|rating|stars|grade|is \w+)( (id|idx|index|name|text|\d+))?|y|gold"
)
ID_TITLES = r"(\w+ )*([a-z]?id|idx|index|guid|uuid)( ?\d)?|unnamed 0|no|nr|row"
_JSON_VALUE = re.compile(r"[^\s,]")
# What pandas, R, databases and spreadsheets write for a value that is missing.
_MISSING = re.compile(r"|-|nan|n/?a|null|[-+]?inf|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)


def is_number(cell: str) -> bool:
    """Return whether a cell is a number in any locale's spelling."""
    return bool(re.fullmatch(r"[-+\u2212]?[.,]?\d[\d.,]*([eE][-+]?\d+)?( ?%)?", unicodedata.normalize("NFKC", cell)))


def to_number(cell: str) -> float | None:
    """Return a cell's number, or None. Of a comma and a point, the later is the decimal sign."""
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removesuffix("%")
    text = text.replace(".", "").replace(",", ".") if text.rfind(",") > text.rfind(".") else text.replace(",", "")
    try:
        number = float(text) / (100 if cell.endswith("%") else 1)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def is_missing(cell: str) -> bool:
    """Return whether a cell is empty, or stands for no value."""
    return bool(_MISSING.fullmatch(cell))


def is_titled(cell: str, pattern: str) -> bool:
    """Return whether a cell is such a title, in lower case and with single spaces between its words."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell))
    return bool(re.fullmatch(pattern, " ".join(words).lower()))


def is_json(path: Path) -> bool:
    """Return whether a table's name says that it is JSON or JSON Lines."""
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


@dataclass(frozen=True)
class Sheet:
    """Rows under a `header`, which is empty if they have none. A row that is too short has empty cells."""

    header: Sequence[str]
    rows: Rows

    @property
    def width(self) -> int:
        return max(map(len, self.rows.values()), default=0)

    def column(self, index: int) -> list[str]:
        return [cells[index] if index < len(cells) else "" for cells in self.rows.values()]

    def has_title(self, index: int, pattern: str) -> bool:
        return index < len(self.header) and is_titled(self.header[index], pattern)

    def only(self, columns: Sequence[int]) -> "Sheet":
        """Return a sheet of these columns."""

        def pick(cells: Sequence[str]) -> list[str]:
            return [cells[index] if index < len(cells) else "" for index in columns]

        return Sheet(pick(self.header) if self.header else [], {line: pick(cells) for line, cells in self.rows.items()})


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

    def records(self) -> Sheet:
        """Read JSON Lines, or one JSON list. The objects' keys are the header, and nested objects are left out."""
        text, decoder, values = "\n".join(self._raw), json.JSONDecoder(), dict[int, Any]()
        # A list that spans the file holds the rows. One that is followed by more lines is a row itself.
        with suppress(ValueError, RecursionError):
            if isinstance(json.loads(text), list):
                text = text.replace("[", " ", 1).rstrip().removesuffix("]")
        position, counted, line = 0, 0, 1
        while start := _JSON_VALUE.search(text, position):
            line, counted = line + text.count("\n", counted, start.start()), start.start()
            try:
                value, position = decoder.raw_decode(text, start.start())
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it cannot be read")
                raise InputError(f"{self.path}, line {line}, is not valid JSON: {reason}.") from error
            values[max(line, next(reversed(values), 0) + 1)] = value  # rows that share a line are counted on
        keys = list(dict.fromkeys(key for value in values.values() if isinstance(value, dict) for key in value))
        rows = {}
        for line, value in values.items():
            if keys and not isinstance(value, dict):
                raise InputError(f"{self.path}, line {line}, is no JSON object, as the others are. Fix or remove it.")
            cells = map(value.get, keys) if keys else value if isinstance(value, list) else [value]
            rows[line] = list(map(_json_cell, cells))
        return Sheet(keys, {line: cells for line, cells in rows.items() if any(cells)})

    def _cells(self, number: int, line: str, separator: str) -> list[str]:
        try:
            return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        except csv.Error as error:
            raise InputError(f"{self.path}, line {number} cannot be read: {error}. Save the table as CSV.") from error


def _json_cell(value: object) -> str:
    """Return a JSON value as a table would hold it."""
    if isinstance(value, list):
        return "|".join(_json_cell(item) for item in value if not isinstance(item, list | dict))
    if value is None or isinstance(value, dict):
        return ""
    # JSON can hold half of an emoji, which no tokenizer takes.
    return str(int(value) if isinstance(value, bool) else value).encode(errors="ignore").decode().strip()
