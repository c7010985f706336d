"""Reading the file behind `--text`: a text on each line, or a table with one column of texts or two."""

import logging
import re
from collections import Counter
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.data.tables import Rows, Table, is_number

log = logging.getLogger(__name__)

# What pandas, R, databases and spreadsheets write for a number that is missing.
_MISSING = re.compile(r"|-|nan|n/?a|null|[-+]?inf|#[a-z/0]+[!?]|#n/a", re.IGNORECASE)


def read_texts(path: Path) -> Rows:
    """Return the samples, each as one text or a pair. A file is a table if a separator parts most of its lines."""
    if path.suffix.lower() in (".json", ".jsonl"):
        raise InputError(f"{path} is JSON, and --text takes plain text. Write one sample on each line.")
    file = Table(path)
    rows = {number: [line] for number, line in file.lines.items()}
    for separator in "\t;," if path.suffix.lower() == ".csv" else "\t":
        if _is_table(table := file.rows(separator, prose=True)):
            rows = _text_columns(path, table)
            break
    else:
        if path.suffix.lower() == ".tsv" and any(_is_table(file.rows(separator, prose=True)) for separator in ";,"):
            log.warning(
                "%s has no tabs, so each line is one text. If commas or semicolons part columns, name it .csv.", path
            )
    if not rows:
        raise InputError(f"{path} holds no lines of text. Write one sample on each line.")
    return rows


def _is_table(table: Rows) -> bool:
    return 2 * sum(len(cells) > 1 for cells in table.values()) > len(table)


def _text_columns(path: Path, table: Rows) -> Rows:
    """Return the columns of text, without a title or a header. Columns of numbers are labels or ids."""
    width = Counter(len(cells) for cells in table.values() if len(cells) > 1).most_common(1)[0][0]
    # A spreadsheet pads its title with empty cells.
    filled = Counter(sum(map(bool, cells)) for cells in table.values() if len(cells) == width).most_common(1)[0][0]
    start = next(number for number, cells in table.items() if len(cells) == width and sum(map(bool, cells)) >= filled)
    rows = {number: cells for number, cells in table.items() if number >= start}
    if odd := next((number for number, cells in rows.items() if len(cells) != width), None):
        raise InputError(f"{path}, line {odd}, does not have {width} columns like the others. Mend or remove it.")
    first, *rest = rows.values()
    kept = [i for i in range(width) if not all(_is_no_text(cells[i]) for cells in rest or [first])]
    if len(kept) not in (1, 2):
        raise InputError(f"{path} has {len(kept)} columns of text. Keep one, or two for a model that takes pairs.")
    if not all(_is_no_text(cell) for index, cell in enumerate(first) if index not in kept):
        del rows[start]
    return {number: [cells[index] for index in kept] for number, cells in rows.items()}


def _is_no_text(cell: str) -> bool:
    return is_number(cell) or bool(_MISSING.fullmatch(cell))
