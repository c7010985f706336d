"""A table of file name and class, as a spreadsheet, pandas or a person writes it."""

import re
from collections.abc import Sequence
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.tables import Table, is_number
from trtkit.evaluation.labels.classes import class_labels, require_names
from trtkit.evaluation.labels.labels import Labels, require_class, whole_number
from trtkit.evaluation.labels.matching import SUFFIXES, SampleFiles
from trtkit.evaluation.task import Task

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_table(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    """Read a table of file name and class. A class is a number, or a name that is numbered in sorted order."""
    file = Table(path, comment="# ")
    tables = [list(file.rows(each, respell=_quote_spaced if each == " " else str).items()) for each in "\t;,| "]
    choices = [(rows, column) for rows in tables for column in range(max((len(row) for _, row in rows), default=0))]
    rows, name_column = max(choices, key=lambda each: _names_in(each[0], each[1], samples), default=([], 0))
    if not _names_in(rows, name_column, samples)[0]:
        raise InputError(
            f"No line of {path} has the name of a sample beside a class. "
            f"Write lines such as '{samples.names[0]},0', or give a .npy of classes."
        )
    first = next(place for place, (_, row) in enumerate(rows) if _is_entry(row, name_column, samples))
    header = rows[first - 1][1] if first else []
    rows = [(number, row) for number, row in rows[first:] if row != header]
    class_column = _class_column(rows, name_column, header, path)
    entries: dict[str, tuple[int, str]] = {}
    for number, row in rows:
        name, text = _cell(row, name_column), _cell(row, class_column)
        if not name or not text:
            raise InputError(f"{path}, line {number}: '{file.lines[number]}' needs a file name and a class.")
        earlier, known = entries.setdefault(name, (number, text))
        if known.casefold() != text.casefold():
            raise InputError(f"{path}, lines {earlier} and {number}: {name} has two classes. Keep one.")
    pairs = samples.match(list(entries), path)
    samples.warn_unlabelled(pairs, path)
    cells = list(entries.values())
    if _are_numbers([text for _, text in cells]):
        classes = {index: _number(*cells[place], path, task) for index, place in pairs.items()}
        return class_labels(f"classes from {path}", classes)
    spellings = {text.casefold(): text for _, text in reversed(cells)}
    places = {key: place for place, key in enumerate(sorted(spellings))}
    names = [spellings[key] for key in places]
    require_names(names, task, path)
    classes = {index: places[cells[place][1].casefold()] for index, place in pairs.items()}
    return class_labels(f"{len(names)} classes from {path}, in sorted order", classes, names)


def _quote_spaced(line: str) -> str:
    """Return a line with single spaces between its cells. Both a file's name and a class's may have spaces in them."""
    spaced = re.fullmatch(rf"([^\"]*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s+(\D.*|\S+)", line.strip(), re.I)
    return " ".join(f'"{cell}"' for cell in spaced.groups()) if spaced else " ".join(line.split())


def _cell(row: Sequence[str], column: int) -> str:
    return row[column] if column < len(row) else ""


def _names_in(rows: Sequence[Row], column: int, samples: SampleFiles) -> tuple[int, ...]:
    """Rate how well a column names the samples. If those are numbered, any column of numbers names some."""
    names = {_cell(row, column) for _, row in rows if len(row) > 1 and samples.has(_cell(row, column))}
    return bool(names), sum(name.lower().endswith(SUFFIXES) for name in names), len(names)


def _is_entry(row: Sequence[str], column: int, samples: SampleFiles) -> bool:
    """Return whether a row is more than a title or the header."""
    name = _cell(row, column)
    return samples.has(name) or (name.lower().endswith(SUFFIXES) and sum(map(bool, row)) > 1)


def _are_numbers(texts: Sequence[str]) -> bool:
    return 2 * sum(map(is_number, texts)) >= len(texts)


def _class_column(rows: Sequence[Row], name_column: int, header: Sequence[str], path: Path) -> int:
    """Return the only other column, or else the one that the header calls a class. Numbers go before names."""
    width = max(len(row) for _, row in rows)
    columns = {column: [_cell(row, column) for _, row in rows] for column in range(width) if column != name_column}
    filled = [column for column, cells in columns.items() if 2 * sum(map(bool, cells)) >= len(cells)]
    titled = [column for column in filled if re.search("class|label|categ|target", _cell(header, column).lower())]
    found = titled or filled
    found = [column for column in found if _are_numbers(columns[column])] or found
    if len(found) != 1:
        raise InputError(
            f"It is unclear which column of {path} holds the class: line {rows[0][0]} has {listing(rows[0][1])}. "
            "Keep only the file name and the class, or head that one column 'class'."
        )
    return found[0]


def _number(line: int, text: str, path: Path, task: Task | None) -> int:
    index = whole_number(text)
    if index is None:
        raise InputError(f"{path}, line {line}: the class '{text}' is not a whole number, as the others are.")
    return require_class(index, task.classes if task else None, f"{path}, line {line}")
