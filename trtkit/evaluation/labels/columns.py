"""What the cells of a table say of each sample: its class, its findings or its score."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.data.tables import LABEL_TITLES, Sheet, is_missing, is_number, to_number
from trtkit.evaluation.labels.classes import checked_classes, class_labels, class_order, spelling
from trtkit.evaluation.labels.labels import Labels, indexed_labels, require_class, whole_number
from trtkit.evaluation.task import Pair, Task

log = logging.getLogger(__name__)

_MARKS = {"0": False, "1": True, "false": False, "true": True, "no": False, "yes": True, "": False, "x": True}
_LOOSE_TITLES = ".*(class|label|categ|target).*"
_NO_FINDING = re.compile(r"no[ _-]?findings?|none|normal", re.IGNORECASE)


@dataclass(frozen=True)
class Wanted:
    """What the user and the model say about the kind of the labels.

    `kinds` are those of `--task`. `lone` says that an output is one value, and `paired` that samples 2N and 2N + 1
    are the texts of a pair. `classes` is the most that an output may have a score for.
    """

    kinds: Collection[str] = ()
    lone: bool = False
    paired: bool = False
    classes: float = 0

    def kind(self, several: bool, numbers: Collection[float]) -> str:
        """Return the task of labels with these `numbers`, of which a sample may have `several`."""
        if self.paired:
            return "embed"
        if given := [kind for kind in ("multilabel", "rank", "classify") if kind in self.kinds]:
            return given[0] if several or "classify" not in given else "classify"
        whole = all(float(number).is_integer() for number in numbers)
        graded = not whole or (len(set(numbers)) > 2 and not 0 <= min(numbers) <= max(numbers) <= self.classes)
        return "multilabel" if several else "rank" if self.lone and graded else "classify"


def score_labels(path: Path, scores: Mapping[int, float], kind: str) -> Labels:
    """Return labels that give each sample its score, or for `embed` its pair with that."""
    if len(set(scores.values())) < 2:
        raise InputError(f"{path} gives all the samples the same score, so they have no order. Check its column.")
    if kind == "embed":
        pairs = {index: Pair(index // 2, score) for index, score in scores.items()}
        return indexed_labels(f"the scores of {len(scores) // 2:,} pairs from {path}", pairs)
    return indexed_labels(f"scores from {path}", scores)


@dataclass(frozen=True)
class Columns:
    """The columns of a table that may hold labels. `lines` has each sample's rows in `sheet`, by its index."""

    path: Path
    sheet: Sheet
    lines: Mapping[int, Sequence[int]]

    def kind(self, wanted: Wanted) -> str:
        """Return the task that these labels are for."""
        if marks := self._marks:
            return wanted.kind(any(len(each) != 1 for each in marks.values()), ())
        cells = self._cells.values()
        numbers = [number for cell in cells if (number := to_number(cell)) is not None]
        # The name of one class may have such a sign in it, but its parts are then in no other cell.
        lists = [_split(cell, "|;") for cell in set(cells)]
        items = [item for each in lists for item in each]
        return wanted.kind(len(items) > len(set(items)) and max(map(len, lists)) > 1, numbers)

    def read(self, kind: str, task: Task | None) -> Labels:
        """Return the labels as that kind of task takes them."""
        if kind == "multilabel":
            return self._findings(task)
        return self._classes(task) if kind == "classify" else self._scores(kind)

    @cached_property
    def _marked(self) -> list[int]:
        """The columns that each mark one class with 0 or 1, where no column is headed as the label."""
        sheet = self.sheet
        columns = [index for index in range(sheet.width) if any(sheet.column(index))]
        # CheXpert writes -1 for a finding that is uncertain, which `_marks` refuses with its line.
        marked = [index for index in columns if {*map(_plain_mark, sheet.column(index))} <= {*_MARKS, "-1"}]
        titled = [index for index in columns if sheet.has_title(index, f"{LABEL_TITLES}|{_LOOSE_TITLES}")]
        return marked if len(marked) > 1 and (not titled or (len(titled) > 1 and set(titled) <= set(marked))) else []

    @cached_property
    def _marks(self) -> dict[int, frozenset[int]]:
        """The classes that each line marks."""
        marks = {}
        for line, cells in self.sheet.only(self._marked).rows.items() if self._marked else ():
            if "-1" in map(_plain_mark, cells):
                raise InputError(f"{self.path}, line {line}: -1 is no mark. Write 1 for a finding, and 0 for none.")
            marks[line] = frozenset(place for place, cell in enumerate(cells) if _MARKS[_plain_mark(cell)])
        return marks

    @cached_property
    def _cells(self) -> dict[int, str]:
        """Each line's cell in the only column, or in the one that the header calls a label. Numbers go before names."""
        sheet = self.sheet
        filled = [index for index in range(sheet.width) if any(sheet.column(index))]
        # The plainest titles come first, since a table may also have a column such as "tag" or "class probability".
        titles = ("(gold |true )?(labels?|class(es)?)( id)?", LABEL_TITLES, _LOOSE_TITLES)
        titled = ([index for index in filled if sheet.has_title(index, title)] for title in titles)
        found = next(filter(None, titled), None) or [
            index for index in filled if len(filled) == 1 or 2 * sum(map(bool, sheet.column(index))) >= len(sheet.rows)
        ]
        found = [index for index in found if _are_numbers(sheet.column(index))] or found
        if len(found) != 1:
            line, cells = next(iter(sheet.rows.items()))
            raise InputError(
                f"It is unclear which column of {self.path} holds the class or the score: line {line} has "
                f"{listing(filter(None, cells)) or 'none'}. Keep only one, or head that one column 'label'."
            )
        return dict(zip(sheet.rows, sheet.column(found[0]), strict=True))

    def _where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def _by_sample(self, values: Mapping[int, float], noun: str) -> dict[int, float]:
        """Return each sample's value, from the `values` by line. A sample whose line has none is left out."""
        found: dict[int, float] = {}
        for index, lines in self.lines.items():
            known = [line for line in lines if line in values]
            if other := next((line for line in known if values[line] != values[known[0]]), None):
                raise InputError(
                    f"{self.path}, lines {known[0]} and {other}: one sample has two {noun}. Keep one"
                    + (", or give --task multilabel." if noun == "classes" else ".")
                )
            found |= {index: values[known[0]]} if known else {}
        if not found:
            raise InputError(f"{self.path} has no label for any of the samples: its cells are empty, or such as n/a.")
        if bare := dict.fromkeys(str(lines[0]) for index, lines in self.lines.items() if index not in found):
            log.warning(
                "%s has no label in line %s, so the figures with labels leave that out.", self.path, listing(bare)
            )
        return found

    def _scores(self, kind: str) -> Labels:
        cells = {line: cell for line, cell in self._cells.items() if not is_missing(cell)}
        # A comma that is followed by three digits may part thousands, unless other cells show that it is the point.
        doubtful = [line for line, cell in cells.items() if re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell)]
        commas = [line for line, cell in cells.items() if "," in cell]
        if doubtful and doubtful == commas and len(commas) < len(cells):
            line = doubtful[0]
            raise InputError(f"{self._where(line)}: '{cells[line]}' can be read in two ways. Write it with no comma.")
        scores = {}
        for line, cell in cells.items():
            if (score := to_number(cell)) is None:
                raise InputError(f"{self._where(line)}: '{cell[:80]}' is no number, and the task {kind} takes scores.")
            scores[line] = score
        return score_labels(self.path, self._by_sample(scores, "scores"), kind)

    def _classes(self, task: Task | None) -> Labels:
        names: Sequence[str] = ()
        if marks := self._marks:
            if odd := next((line for line, each in marks.items() if len(each) != 1), None):
                raise InputError(f"{self._where(odd)} marks {len(marks[odd])} classes. Give --task multilabel.")
            names, classes = self._marked_names(task), {line: min(each) for line, each in marks.items()}
            description = f"{len(self._marked)} classes from the columns of {self.path}"
        elif _are_numbers(list(self._cells.values())):
            numbers = {line: self._number(line, cell) for line, cell in self._cells.items() if not is_missing(cell)}
            used = {line for lines in self.lines.values() for line in lines}
            classes, rule = checked_classes(
                {line: numbers[line] for line in numbers if line in used}, task, self._where
            )
            description = f"classes from {self.path}{rule}"
        else:
            cells = {line: cell for line, cell in self._cells.items() if cell}
            # A class may really be called "null" or "NA", which shows in their number.
            if not task or len(class_order(cells.values())) != task.classes:
                cells = {line: cell for line, cell in cells.items() if not is_missing(cell)}
            names = class_order(cells.values(), task, self.path)
            places = {spelling(name): place for place, name in enumerate(names)}
            classes = {line: places[spelling(cell)] for line, cell in cells.items()}
            description = f"{len(names)} classes from {self.path}, in sorted order: {listing(names, 4)}"
        found = {index: int(each) for index, each in self._by_sample(classes, "classes").items()}
        return class_labels(description, found, names)

    def _number(self, line: int, cell: str) -> int:
        if (index := whole_number(cell)) is None:
            raise InputError(
                f"{self._where(line)}: the class '{cell[:80]}' is not a whole number"
                + (". If these are scores, give --task rank." if is_number(cell) else ", as the others are.")
            )
        return index

    def _marked_names(self, task: Task | None) -> list[str]:
        names = self.sheet.only(self._marked).header
        if task and task.classes not in (None, len(self._marked)):
            raise InputError(
                f"{self.path} has {len(self._marked)} columns of 0 and 1, and the model {task.classes} classes. "
                "Keep a column for each class, in the model's order, or head the one with the class 'label'."
            )
        return list(names)

    def _findings(self, task: Task | None) -> Labels:
        if marks := self._marks:
            names, rule = self._marked_names(task), f"the {len(self._marked)} columns of {self.path}"
        else:
            marks, names = self._listed(task)
            rule = f"{self.path}, in sorted order" if names else str(self.path)
        found = {index: frozenset().union(*(marks[line] for line in lines)) for index, lines in self.lines.items()}
        return indexed_labels(f"findings from {rule}" + (f": {listing(names, 4)}" if names else ""), found, names)

    def _listed(self, task: Task | None) -> tuple[dict[int, frozenset[int]], list[str]]:
        """Return the findings that each line lists, with their names if they are not numbers."""
        count = task.classes if task else None
        listed = _parted(self._cells, count)
        words = Counter(word for each in listed.values() for word in each)
        if all(whole_number(word) is not None for word in words):
            return self._numbered(listed, count), []
        real = [word for word in words if not _NO_FINDING.fullmatch(word)]
        # A sample with no finding is often labelled so, and the model then has no class for that.
        kept = words if len(class_order(words)) == count else real
        names = class_order((word for word in words.elements() if word in kept), task, self.path)
        if count and len(names) < count:
            raise InputError(
                f"{self.path} names {len(names)} findings and the model has {count}, so their numbers are unknown. "
                "Give the numbers, or a column of 0 and 1 for each."
            )
        places = {spelling(name): place for place, name in enumerate(names)}
        return {line: frozenset(places[spelling(w)] for w in each if w in kept) for line, each in listed.items()}, names

    def _numbered(self, listed: Mapping[int, Sequence[str]], count: int | None) -> dict[int, frozenset[int]]:
        """Return the findings that each line gives as their numbers, or as a 0 or a 1 for each class."""
        rows = {line: [self._number(line, word) for word in words] for line, words in listed.items()}
        if all(len(row) == count and set(row) <= {0, 1} for row in rows.values()):
            return {line: frozenset(place for place, mark in enumerate(row) if mark) for line, row in rows.items()}
        return {
            line: frozenset(require_class(number, count, self._where(line)) for number in row)
            for line, row in rows.items()
        }


def _parted(cells: Mapping[int, str], count: int | None) -> dict[int, list[str]]:
    """Return each line's findings. Commas and spaces part them only where that gives the `count` that the model has."""
    readings = [
        {line: [cell] if _NO_FINDING.fullmatch(cell) else _split(cell, separators) for line, cell in cells.items()}
        for separators in ("|;", "|;,", "|;, ")
    ]
    for listed in readings:
        words = {word for each in listed.values() for word in each if not _NO_FINDING.fullmatch(word)}
        named = {spelling(word) for each in listed.values() for word in each}
        fits = all(map(is_number, words)) or count in (None, len(class_order(words)), len(named))
        if fits and any(len(each) > 1 for each in listed.values()):
            return listed
    return readings[0]


def _plain_mark(cell: str) -> str:
    number = whole_number(cell)
    return ("" if is_missing(cell) else cell.lower()) if number is None else str(number)


def _split(cell: str, separators: str) -> list[str]:
    """Return the items in a cell, which may be a list as Python or JSON writes it."""
    if re.fullmatch(r"\[.*\]", cell):
        cell, separators = cell[1:-1], f"{separators},"
    items = (item.strip().strip("'\"") for item in re.split(f"[{separators}]", cell))
    return [item for item in items if not is_missing(item)]


def _are_numbers(cells: Sequence[str]) -> bool:
    known = [cell for cell in cells if not is_missing(cell)]
    return 2 * sum(map(is_number, known)) >= len(known)
