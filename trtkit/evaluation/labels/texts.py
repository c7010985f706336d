"""The labels of texts: in their own table, in another table of the same texts, or in a list in their order."""

from collections import defaultdict
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.data.tables import LABEL_TITLES, Rows, Sheet, Table, is_json, is_missing, is_number, is_titled
from trtkit.data.text.reading import Texts, read_texts
from trtkit.evaluation.labels.columns import Columns
from trtkit.evaluation.labels.matching import SampleFiles


def read_text_labels(path: Path, source: Path, samples: SampleFiles) -> Columns:
    """Return the columns in `path` that label the texts of `source`. A pair that is read apart is two samples."""
    own = read_texts(source)
    if path.samefile(source):
        sheet, lines = own.labels, list(own.rows)
    elif (other := _other_table(path)) and any(lines := _by_text(own.rows, other.rows)):
        sheet = other.labels
    else:
        sheet = _list(path)
        lines = list(sheet.rows)
        if len(lines) != len(own.rows) or (other and other.labels.width):
            raise InputError(
                f"{path} has {len(lines):,} rows, and none has any of the {len(own.rows):,} texts in {source}. "
                "Give a table of these texts with their labels, or one label on each line, in their order."
            )
    if not sheet.width:
        kind = "two columns of text" if len(next(iter(own.rows.values()))) > 1 else "one text on each line"
        raise InputError(
            f"{path} has {kind}, and no labels. Put those in a column headed 'label', in a .csv or a .tsv."
        )
    share = len(samples.names) // len(lines)
    found = {index: [line] for index in range(len(samples.names)) if (line := lines[index // share])}
    samples.warn_unlabelled(found, path)
    return Columns(path, sheet, found)


def _other_table(path: Path) -> Texts | None:
    """Return the file's texts, or None if it is a bare list of labels."""
    lines = Table(path).lines.values()
    if all(is_number(line.strip('"')) or is_missing(line) for line in list(lines)[1:]):
        return None
    return read_texts(path)


def _list(path: Path) -> Sheet:
    """Return a file with one label on each line, under any header."""
    file = Table(path)
    if is_json(path):
        return file.records()
    rows = {number: [line.strip('"')] for number, line in file.lines.items()}
    first, *rest = [cells[0] for cells in rows.values()] or [""]
    headed = is_titled(first, LABEL_TITLES) or (rest and all(map(is_number, rest)) and not is_number(first))
    return Sheet(rows.pop(min(rows)) if headed else [], rows)


def _by_text(ours: Rows, theirs: Rows) -> list[int]:
    """Return for each of our texts its line among theirs, or 0. A text that occurs twice takes its lines in turn."""
    lines = defaultdict(list)
    for line, texts in theirs.items():
        lines[tuple(texts)].append(line)
    found = (lines.get(tuple(texts), [0]) for texts in ours.values())
    return [each.pop(0) if len(each) > 1 else each[0] for each in found]
