"""Profiles in the terminal."""

from collections.abc import Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trtkit.profiling.results import Profile
from trtkit.profiling.views import View
from trtkit.report.profile_content import (
    TEXT_COLUMNS,
    PlainTable,
    change_table,
    label,
    layer_table,
    layers_caption,
    overview_table,
    shorten,
    summary,
    verdict,
)
from trtkit.report.text import printable

# The columns that a narrow terminal does without, each with the room for names that is worth more than it.
_DROPPED = {"Output": 56, "Type": 48, "Total": 34, "Mean": 34, "Note": 24, "P95": 20, "Calls": 20}
_LONGEST_CELL = 32  # characters, so that one long shape or type does not crowd out the names


def show_profiles(console: Console, profiles: Sequence[Profile], view: View) -> None:
    for index, profile in enumerate(profiles):
        console.print("\n" * bool(index) + printable(profile.name), style="bold")
        _show_pairs(console, list(summary(profile).items()))
        if profile.layers:
            console.print(f"\n{layers_caption(profile)}")
            _show_table(console, layer_table(profile, view))
        if profile.findings:
            console.print()
            _show_pairs(console, [("-", finding) for finding in profile.findings])
        if found := profile.regression:
            if found.changes:
                console.print("\nChanges from the baseline, in ms for one iteration.")
                _show_table(console, change_table(found, view))
            style = {None: "bold", "passed": "bold green"}.get(found.verdict, "bold red")
            console.print("\n" + printable(verdict(found)), style=style)
    if len(profiles) > 1:
        console.print()
        _show_table(console, overview_table(profiles))


def _show_pairs(console: Console, pairs: Sequence[tuple[str, str]]) -> None:
    indent = max((len(name) for name, _ in pairs), default=0) + 1
    for name, text in pairs:
        for index, line in enumerate(Text(printable(text)).wrap(console, max(console.width - indent, 8))):
            console.print(Text.assemble((f"{'' if index else name:{indent}}", "dim"), line.plain.rstrip()))


def _show_table(console: Console, plain: PlainTable) -> None:
    rows = [*plain.rows, *plain.footer]
    cells = {
        name: [shorten(printable(row.cells.get(name, "")), _LONGEST_CELL) for row in rows] for name in plain.columns
    }

    def room() -> int:
        return console.width - sum(max(map(cell_len, (name, *texts))) + 2 for name, texts in cells.items())

    longest = max(len(label(row.nodes, row.name, console.width)) for row in rows)
    for name, wanted in _DROPPED.items():
        if room() < min(wanted, longest):
            cells.pop(name, None)
    width = max(room(), 8)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    table.add_column(plain.title, max_width=width, overflow="fold")
    for name in cells:
        table.add_column(name, justify="left" if name in TEXT_COLUMNS else "right", no_wrap=True)
    for index, row in enumerate(rows):
        first = label([printable(node) for node in row.nodes], printable(row.name), width)
        style = "bold" if plain.footer and row is rows[-1] else None
        table.add_row(first, *(texts[index] for texts in cells.values()), style=style)
    console.print(table)
