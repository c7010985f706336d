"""Profiles as Markdown, for a CI job's summary."""

import re
from collections.abc import Iterator, Sequence

from trtkit.profiling.latency import cautions
from trtkit.profiling.results import Profile
from trtkit.profiling.views import View
from trtkit.report.profile_tables import TEXT_COLUMNS, Grid, change_grid, layer_grid, overview_grid
from trtkit.report.profile_words import label, layers_caption, summary, verdict
from trtkit.report.text import printable

# Markup, and what GitHub turns into links, mentions, emoji or formulas.
_SPECIAL = re.compile(r"[\\`*_\[\]<>|~&#!@$]|:(?! )|(?<=www)\.", re.IGNORECASE)
_LABEL_WIDTH = 100


def to_markdown(profiles: Sequence[Profile], view: View) -> str:
    blocks = [_table(overview_grid(profiles))] if len(profiles) > 1 else []
    return "\n\n".join([*blocks, *(block for profile in profiles for block in _blocks(profile, view) if block)]) + "\n"


def _text(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text))


def _blocks(profile: Profile, view: View) -> Iterator[str]:
    yield f"## {_text(profile.name)}"
    found = profile.regression
    if found:
        yield f"**{_text(verdict(found))}**"
    yield "\n".join(f"- {name}: {_text(text)}" for name, text in summary(profile).items())
    yield from map(_text, (*cautions(profile), *profile.findings))
    if found and found.changes:
        yield "Changes from the baseline, in ms for one iteration."
        yield _table(change_grid(found, view))
    if profile.layers:
        yield layers_caption(profile)
        yield _table(layer_grid(profile, view))


def _table(grid: Grid) -> str:
    columns = grid.columns
    lines = [[grid.title, *columns], ["---", *("---" if name in TEXT_COLUMNS else "---:" for name in columns)]]
    for row in (*grid.rows, *grid.footer):
        cells = label(row.nodes, row.name, _LABEL_WIDTH), *(row.cells.get(name, "") for name in columns)
        lines.append([_text(cell) for cell in cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
