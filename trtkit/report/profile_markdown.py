"""Profiles as Markdown, for a CI job's summary."""

from collections.abc import Iterator, Sequence

from trtkit.profiling.latency import cautions
from trtkit.profiling.results import Profile
from trtkit.profiling.views import View
from trtkit.report.markdown import escaped, table
from trtkit.report.profile_tables import TEXT_COLUMNS, PlainTable, change_table, layer_table, overview_table
from trtkit.report.profile_text import label, layers_caption, summary, verdict

_LABEL_WIDTH = 100


def to_markdown(profiles: Sequence[Profile], view: View) -> str:
    blocks = [_table(overview_table(profiles))] if len(profiles) > 1 else []
    return "\n\n".join([*blocks, *(block for profile in profiles for block in _blocks(profile, view) if block)]) + "\n"


def _blocks(profile: Profile, view: View) -> Iterator[str]:
    yield f"## {escaped(profile.name)}"
    found = profile.regression
    if found:
        yield f"**{escaped(verdict(found))}**"
    yield "\n".join(f"- {name}: {escaped(text)}" for name, text in summary(profile).items())
    yield from map(escaped, (*cautions(profile), *profile.findings))
    if found and found.changes:
        yield "Changes from the baseline, in ms for one iteration."
        yield _table(change_table(found, view))
    if profile.layers:
        yield layers_caption(profile)
        yield _table(layer_table(profile, view))


def _table(plain: PlainTable) -> str:
    columns = plain.columns
    rows = (
        [label(row.nodes, row.name, _LABEL_WIDTH), *(row.cells.get(name, "") for name in columns)]
        for row in (*plain.rows, *plain.footer)
    )
    return table([plain.title, *columns], rows, [name for name in columns if name not in TEXT_COLUMNS])
