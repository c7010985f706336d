"""Writing profiles to files, among them Markdown for a CI job's summary."""

from collections.abc import Iterator, Sequence
from typing import Literal, get_args

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.profiling.exports import to_csv, to_trace, trtexec_profile, trtexec_times
from trtkit.profiling.latency import cautions
from trtkit.profiling.results import Profile
from trtkit.profiling.saved import to_saved
from trtkit.profiling.views import View
from trtkit.report.markdown import escaped, table, write_markdown
from trtkit.report.profile_content import (
    TEXT_COLUMNS,
    PlainTable,
    change_table,
    label,
    layer_table,
    layers_caption,
    overview_table,
    summary,
    verdict,
)
from trtkit.report.profile_html import to_html

ExportFormat = Literal["json", "trtexec-profile", "trtexec-times", "csv", "trace", "markdown", "html"]

FOR_ONE = {"json": to_saved, "trtexec-profile": trtexec_profile, "trtexec-times": trtexec_times}
_LABEL_WIDTH = 100


def export_profile(profile: Profile | Sequence[Profile], path: PathLike, format: ExportFormat = "json") -> None:
    """Write a profile. `json` is the form that `profile` opens again; the last four formats also take several."""
    write_report(path, render([profile] if isinstance(profile, Profile) else profile, format, View()), format)


def write_report(path: PathLike, text: str, format: str) -> None:
    (write_markdown if format == "markdown" else files.write)(path, text)


def render(profiles: Sequence[Profile], format: str, view: View) -> str:
    """Return the text of the profiles in one of the export formats."""
    if format in ("csv", "trace"):
        return (to_csv if format == "csv" else to_trace)(profiles)
    if format in ("markdown", "html"):
        return (_markdown if format == "markdown" else to_html)(profiles, view)
    if format not in FOR_ONE:
        raise InputError(f"The format must be one of {', '.join(get_args(ExportFormat))}, not {format!r}.")
    if len(profiles) != 1:
        raise InputError(f"The format {format} holds one profile, not {len(profiles)}. Write a file for each.")
    return FOR_ONE[format](profiles[0])


def _markdown(profiles: Sequence[Profile], view: View) -> str:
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
