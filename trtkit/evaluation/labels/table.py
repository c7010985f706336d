"""A table of file names with their labels, as a spreadsheet, pandas or a person writes it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.data.tables import ID_TITLES, LABEL_TITLES, Sheet, Table, is_json
from trtkit.evaluation.labels.columns import Columns
from trtkit.evaluation.labels.matching import SUFFIXES, SampleFiles

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def read_table(path: Path, samples: SampleFiles) -> Columns:
    """Find the column that names the samples, and return the others."""
    file = Table(path, comment="# ")
    if is_json(path):
        records = file.records()
        tables = [[(0, list(records.header)), *records.rows.items()]]
        if len(records.rows) == 1:  # one object may map each name to its label
            tables.append(list(enumerate(map(list, zip(records.header, *records.rows.values(), strict=False)), 1)))
    else:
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
    sheet = Sheet(header, {number: row for number, row in rows[first:] if row != header})
    entries = defaultdict(list)
    for number, row in sheet.rows.items():
        if not _cell(row, name_column) or len(row) < 2:
            raise InputError(f"{path}, line {number}: '{file.lines.get(number, row)}' needs a file name and a class.")
        entries[row[name_column]].append(number)
    pairs = samples.match(list(entries), path)
    samples.warn_unlabelled(pairs, path)
    others = [index for index in range(sheet.width) if index != name_column]
    others = [
        each for each in others if sheet.has_title(each, LABEL_TITLES) or not sheet.has_title(each, ID_TITLES)
    ] or others
    lines = list(entries.values())
    return Columns(path, sheet.only(others), {index: lines[place] for index, place in pairs.items()})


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
