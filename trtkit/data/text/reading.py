"""Reading the file behind `--text`: a text on each line, or a table with one column of texts or two."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.tables import ID_TITLES, LABEL_TITLES, Rows, Sheet, Table, is_json, is_missing, is_number, is_titled

log = logging.getLogger(__name__)

# The titles that GLUE, MTEB and the data sets of Hugging Face and Kaggle give to texts.
_TEXT_TITLES = (
    r"(\w+ )?(text|sentence|sent|premise|hypothesis|question|query|passage|document|doc|answer|context|content|review"
    r"|comment|message|sms|tweet|prompt|phrase|utterance|body|anchor|string)s?( ?[12ab])?"
)
_FIRST_TITLES = r"(\w+ )?(query|question|premise|anchor|prompt)s?|.*(1| a)"  # of the text that leads a pair
TITLE_WORDS = 2  # the most in the title of a column of texts, or in a name or a date beside them
LABEL_WORDS = 4  # the most in the name of a class, such as "somewhat negative" or "science and technology"


@dataclass(frozen=True)
class Texts:
    """The samples by their line, each as one text or a pair, and the columns beside them that may be their `labels`.

    `leaves_words` says that some column which is not read as text holds more than numbers.
    """

    rows: Rows
    labels: Sheet
    leaves_words: bool


def read_texts(path: Path) -> Texts:
    """Return the file's texts. It is a table if it is JSON, or if a separator parts most of its lines."""
    file = Table(path)
    sheet = file.records() if is_json(path) else _find_table(file) or _lone_column(file)
    if not sheet.rows:
        raise InputError(f"{path} holds no lines of text. Write one sample on each line.")
    texts = _text_columns(sheet) if sheet.width > 1 else [0]
    if len(texts) not in (1, 2):
        named = f" ({listing(sheet.header[index] for index in texts)})" if sheet.header and texts else ""
        raise InputError(
            f"{path} has {len(texts)} columns of text{named}. Head one of them 'text', or 'text1' and 'text2' for a "
            "model that takes pairs."
        )
    others = [index for index in range(sheet.width) if index not in texts and not _is_id(sheet, index)]
    texts.sort(key=lambda index: not sheet.has_title(index, _FIRST_TITLES))
    # A row that lacks a text is such as a spreadsheet's total, or its units.
    rows = {line: cells for line, cells in sheet.only(texts).rows.items() if all(cells)}
    if others and len(rows) > 1 and is_titled(rows[max(rows)][0], "(grand )?total|sum"):
        del rows[max(rows)]
    if not rows:
        raise InputError(f"{path} has no row with both texts of a pair. Keep one column of texts, or fill in both.")
    left = (cell for index in range(sheet.width) if index not in texts for cell in sheet.column(index))
    words = any(cell and not is_number(cell) for cell in left)
    return Texts(rows, Sheet(sheet.header, {line: sheet.rows[line] for line in rows}).only(others), words)


def _find_table(file: Table) -> Sheet | None:
    """Return the file's columns. Prose has commas too, so outside a .csv those need a header or a column of numbers."""
    suffix = file.path.suffix.lower()
    tables = {each: rows for each in "\t;,|" if _is_table(rows := file.rows(each, prose=True))}
    for separator, rows in sorted(tables.items(), key=lambda item: not _is_plainly_table(item[1])):
        if separator == "\t" or (suffix == ".csv" and separator != "|") or _is_plainly_table(rows):
            return _sheet(file.path, rows)
    if tables and suffix == ".tsv":
        log.warning(
            "%s has no tabs, so each line is one text. If commas or semicolons part columns, name it .csv.", file.path
        )
    return None


def _is_table(table: Rows) -> bool:
    return 2 * sum(len(cells) > 1 for cells in table.values()) > len(table)


def _width(table: Rows) -> int:
    return Counter(len(cells) for cells in table.values() if len(cells) > 1).most_common(1)[0][0]


def _is_plainly_table(table: Rows) -> bool:
    """Return whether the rows under any title are all as wide, and have a known header or begin or end in a number."""
    width = _width(table)
    rows = list(table.values())
    rows = rows[next(place for place, cells in enumerate(rows) if len(cells) == width) :]
    numbers = any(all(_is_no_text(cells[end]) for cells in rows[1:]) for end in (0, -1)) and len(rows) > 2
    titled = any(is_titled(cell, _TEXT_TITLES) for cell in rows[0]) and len(rows) > 1
    return all(len(cells) == width for cells in rows) and (numbers or titled)


def _lone_column(file: Table) -> Sheet:
    """Return each line as a text. A spreadsheet quotes those with commas, and may head them."""
    rows = {number: [line] for number, line in file.lines.items()}
    if file.path.suffix.lower() in (".csv", ".tsv"):
        unquoted = file.rows(",", prose=True)
        rows = unquoted if all(len(cells) == 1 for cells in unquoted.values()) else rows
        if rows and is_titled(rows[min(rows)][0], _TEXT_TITLES):
            return Sheet(rows.pop(min(rows)), rows)
    return Sheet([], rows)


def _sheet(path: Path, table: Rows) -> Sheet:
    """Return the rows under any title, and take the header off them."""
    width = _width(table)
    # A spreadsheet pads its title with empty cells.
    filled = Counter(sum(map(bool, cells)) for cells in table.values() if len(cells) == width).most_common(1)[0][0]
    start = next(
        number for number, cells in table.items() if len(cells) == width and sum(map(bool, cells)) >= min(filled, 2)
    )
    rows = {number: cells for number, cells in table.items() if number >= start}
    for number, cells in rows.items():
        if any(cells[width:]) or len(cells) < width:
            raise InputError(f"{path}, line {number}, does not have {width} columns like the others. Fix or remove it.")
    rows = {number: cells[:width] for number, cells in rows.items()}
    # The titles may have a row of group names above them.
    for line in reversed(list(rows)[:2]):
        rest = Sheet(rows[line], {each: cells for each, cells in rows.items() if each > line and cells != rows[line]})
        titled = line == start or any(is_titled(cell, _TEXT_TITLES) for cell in rest.header)
        if rest.rows and titled and _is_headed(rest):
            return rest
    return Sheet([], rows)


def _is_headed(sheet: Sheet) -> bool:
    """Return whether the header is one: known titles, words above numbers, or single words above a column of labels."""
    titles = {index: cell for index, cell in enumerate(sheet.header) if cell}
    numbers = [index for index in titles if _holds_numbers(sheet.column(index))]
    known = [index for index in titles if sheet.has_title(index, f"{_TEXT_TITLES}|{LABEL_TITLES}")]
    longest = max((len(cell.split()) for index, cell in titles.items() if index not in numbers), default=0)
    fresh = [index for index, cell in titles.items() if not _is_no_text(cell) and cell not in sheet.column(index)]
    if set(numbers) & set(fresh) and (longest <= TITLE_WORDS or known):
        return True
    words = longest == 1 and _word_labels(sheet, range(sheet.width), False)
    return len(fresh) == len(titles) and bool(2 * len(known) >= len(titles) or words)


def _text_columns(sheet: Sheet) -> list[int]:
    """Return the columns that hold neither numbers, ids nor labels. The header decides before the cells do."""
    columns = [index for index in range(sheet.width) if not _holds_numbers(sheet.column(index))]
    columns = [index for index in columns if not _is_id(sheet, index)]
    # "target" also heads the second text of a pair.
    labels = [
        index
        for index in range(sheet.width)
        if sheet.has_title(index, LABEL_TITLES)
        if not (sheet.has_title(index, "target( text)?") and _words(sheet.column(index)) > LABEL_WORDS)
    ]
    titled = [index for index in columns if sheet.has_title(index, _TEXT_TITLES) and index not in labels]
    rest = [index for index in columns if index not in labels and index not in titled]
    if len(titled) == len(rest) == 1 and not _word_labels(sheet, sorted(titled + rest), bool(labels)):
        paired = sheet.has_title(titled[0], f"{_FIRST_TITLES}|passage|doc(ument)?")
        return sorted(titled + rest) if paired or _words(sheet.column(rest[0])) > TITLE_WORDS else titled
    if titled:
        return titled
    scored = any(_holds_numbers(sheet.column(index)) and not _is_id(sheet, index) for index in range(sheet.width))
    words = _word_labels(sheet, rest, scored or bool(labels))
    return [index for index in rest if index not in words]


def _word_labels(sheet: Sheet, columns: Sequence[int], labelled: bool) -> list[int]:
    """Return the columns with a few short values that repeat, beside longer or more varied texts.

    A reranker's query repeats too. It comes first, and has several words, or else a score in a `labelled` table.
    """
    cells = {index: sheet.column(index) for index in columns}
    longest = max(columns, key=lambda index: sum(map(len, set(cells[index]))), default=0)

    def is_label(index: int) -> bool:
        own, theirs, words = len(set(cells[index])), len(set(cells[longest])), _words(cells[index])
        if index < longest and len(columns) == 2 and (labelled or words > 1):
            return False
        shorter = words < _words(cells[longest]) and (2 * own <= theirs or (words == 1 and own < theirs))
        return words <= LABEL_WORDS and (shorter or (words == 1 and 2 * own <= theirs))

    return [index for index in columns if is_label(index)]


def _is_id(sheet: Sheet, index: int) -> bool:
    """Return whether a column is empty, or counts or names the rows."""
    cells = sheet.column(index)
    if sheet.has_title(index, f"{LABEL_TITLES}|{_TEXT_TITLES}"):
        return False
    if not any(cells) or sheet.has_title(index, ID_TITLES):
        return True
    coded = all(re.fullmatch(r"\S*\d\S*", cell) and not re.fullmatch(r"-?\d*[.,]\d+", cell) for cell in cells)
    return index == 0 and coded and len(set(cells)) == len(cells) > 2


def _words(cells: Sequence[str]) -> float:
    """Return the usual number of words in a cell. Chinese and Japanese have no spaces, so two signs are one."""
    return median(len(cell.split()) + len(re.findall("[\u3040-\u9fff]", cell)[2:]) // 2 for cell in cells)


def _holds_numbers(cells: Sequence[str]) -> bool:
    """Return whether most cells are numbers, or lists of them. A mistyped one does not make the others text."""
    return 2 * sum(all(map(_is_no_text, re.split(r"[|;]|, ", cell.strip("[]")))) for cell in cells) > len(cells)


def _is_no_text(cell: str) -> bool:
    return is_number(cell) or is_missing(cell)
