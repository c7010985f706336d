"""Writing profiles to files."""

from collections.abc import Callable, Sequence
from typing import Literal

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.profiling.exports import to_csv, to_trace, trtexec_profile, trtexec_times
from trtkit.profiling.results import Profile
from trtkit.profiling.saved import to_saved
from trtkit.profiling.views import View
from trtkit.report.markdown import write_markdown
from trtkit.report.profile_html import to_html
from trtkit.report.profile_markdown import to_markdown

ExportFormat = Literal["json", "trtexec-profile", "trtexec-times", "csv", "trace", "markdown", "html"]

FOR_ONE: dict[str, Callable[[Profile], str]] = {
    "json": to_saved,
    "trtexec-profile": trtexec_profile,
    "trtexec-times": trtexec_times,
}
_FOR_SEVERAL: dict[str, Callable[[Sequence[Profile], View], str]] = {
    "csv": lambda profiles, _: to_csv(profiles),
    "trace": lambda profiles, _: to_trace(profiles),
    "markdown": to_markdown,
    "html": to_html,
}


def export_profile(profile: Profile | Sequence[Profile], path: PathLike, format: ExportFormat = "json") -> None:
    """Write a profile. `json` is the form that `profile` opens again; the last four formats also take several."""
    write_report(path, render([profile] if isinstance(profile, Profile) else profile, format, View()), format)


def write_report(path: PathLike, text: str, format: str) -> None:
    (write_markdown if format == "markdown" else files.write)(path, text)


def render(profiles: Sequence[Profile], format: str, view: View) -> str:
    """Return the text of the profiles in one of the export formats."""
    if format in _FOR_SEVERAL:
        return _FOR_SEVERAL[format](profiles, view)
    if format not in FOR_ONE:
        raise InputError(f"The format must be one of {', '.join([*FOR_ONE, *_FOR_SEVERAL])}, not {format!r}.")
    if len(profiles) != 1:
        raise InputError(f"The format {format} holds one profile, not {len(profiles)}. Write a file for each.")
    return FOR_ONE[format](profiles[0])
