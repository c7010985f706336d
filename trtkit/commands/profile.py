import logging
from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import FILE, PATH, builder_options, option_group, precision_options, weights_option
from trtkit.commands.data_options import data_options
from trtkit.commands.output import MARKDOWN_HELP, Output, output_options
from trtkit.core.errors import GateError, InputError
from trtkit.core.messages import Lines

log = logging.getLogger(__name__)

_timing_options = option_group(
    "timing",
    dict,
    [
        click.option("--cuda-graph/--no-cuda-graph", default=None, help="Launch each query as a CUDA graph [on]."),
        click.option("--transfers/--no-transfers", default=None, help="Copy each query's inputs and outputs [off]."),
        click.option("--streams", type=int, help="Contexts that run at once [1]."),
        click.option("--warmup", type=float, metavar="MS", help="Run untimed for this long first [200]."),
        click.option("--iterations", type=int, help="Queries to time on each stream [at least 10]."),
        click.option("--duration", type=float, metavar="SECONDS", help="The least time [3; 0 with --iterations]."),
        click.option("--profile", type=int, help="The optimization profile [the first that covers --shape]."),
        click.option("--runtime-cache", type=FILE, help="RTX: reuse and extend compiled kernels."),
    ],
)
_EXPORTS = {
    "json": ("--save", "Write the profile as JSON, to open later or to use as a baseline."),
    "html": ("--html", "Write a page with charts and a sortable table."),
    "markdown": ("--markdown", MARKDOWN_HELP),
    "csv": ("--csv", "Write a row for each layer."),
    "trace": ("--trace", "Write a Chrome trace, for Perfetto."),
    "trtexec-profile": ("--export-profile", "Write layer times as trtexec's --exportProfile does."),
    "trtexec-times": ("--export-times", "Write each query's times as trtexec's --exportTimes does."),
}
_export_options = option_group(
    "paths", dict, [click.option(flag, type=FILE, help=text) for flag, text in _EXPORTS.values()]
)


@click.command()
@click.argument("sources", nargs=-1, required=True, type=PATH, metavar="ENGINE|MODEL|PROFILE...")
@click.option("--shape", "shapes", multiple=True, metavar="NAME:SHAPE", help="The shape to time [the optimum].")
@_timing_options
@click.option(
    "--sort",
    type=click.Choice(["time", "median", "p95", "calls", "name", "order"]),
    default="time",
    help="The rows' order [time].",
)
@click.option("--top", type=click.IntRange(0), default=20, metavar="N", help="Rows to show; 0 shows all [20].")
@click.option("--group-by", type=click.Choice(["type", "precision", "module"]), help="Show sums instead of layers.")
@click.option("--depth", type=click.IntRange(1), default=1, metavar="N", help="Parts in a module's name [1].")
@click.option("--baseline", type=FILE, help="A saved profile or an engine to compare with.")
@click.option("--max-slowdown", type=float, metavar="PERCENT", help="Gate: how much slower the median may be.")
@click.option("--allow-mismatch", is_flag=True, help="Gate or merge across GPUs, shapes or settings.")
@click.option("--merge", is_flag=True, help="Add the profiles up into one.")
@click.option("--layer-info", type=FILE, help="trtexec's --exportLayerInfo, to describe the layers of its profile.")
@_export_options
@data_options
@precision_options
@builder_options
@weights_option
@output_options
def command(sources: tuple[Path, ...], merge: bool, paths: dict[str, Path], out: Output, **rest: Any) -> None:
    """Show where an engine's time goes, and gate it against a baseline.

    A model is built first, with the precision and builder options. Saved profiles, trtkit's or trtexec's, need no GPU.
    """
    from trtkit.execution.outputs import require_outputs
    from trtkit.profiling.results import Profile
    from trtkit.profiling.run import profile
    from trtkit.profiling.views import View
    from trtkit.report.profile import show_profiles
    from trtkit.report.profile_files import FOR_ONE, render, write_report
    from trtkit.runtime.timing.loop import Timing

    view = View(*map(rest.pop, ("sort", "top", "group_by", "depth")))
    timing = Timing(**rest.pop("timing"))
    exports = {kind: path for kind, (flag, _) in _EXPORTS.items() if (path := paths.get(flag[2:].replace("-", "_")))}
    # Saving over the baseline would let the next run pass a gate that this one missed.
    require_outputs([*exports.values(), timing.runtime_cache], [sources, rest])
    for_one = [kind for kind in exports if kind in FOR_ONE]
    if for_one and len(sources) > 1 and not merge:
        raise InputError(f"{_EXPORTS[for_one[0]][0]} writes one profile. Give one file, or add --merge.")

    profiles: list[Profile] = []
    missed: list[GateError] = []
    for source in [sources] if merge else sources:
        try:
            profiles.append(profile(source, timing=timing, **rest))
        except GateError as error:
            if not isinstance(error.result, Profile):  # the build's own gate
                raise
            profiles.append(error.result)
            missed.append(error)
    # The reports matter most when the gate is missed, and the table is shown even if a file cannot be written.
    if not out.as_json:
        out.show(profiles, lambda console, _: show_profiles(console, profiles, view))
    for kind, text in {kind: render(profiles, kind, view) for kind in exports}.items():
        write_report(exports[kind], text, kind)
        log.info("Wrote %s", exports[kind])
    result = {"profiles": profiles}
    if missed:
        worst = max(missed, key=lambda error: error.exit_code)
        raise type(worst)(Lines(missed), result)
    if out.as_json:
        out.show(result, lambda *_: None)
