from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trtkit.commands import trtexec
from trtkit.commands.build_arguments import PARAMETERS, to_arguments
from trtkit.commands.build_options import FILE
from trtkit.commands.output import Output, output_options
from trtkit.core.errors import GateError


@click.command(cls=trtexec.Command, params=[*PARAMETERS.values(), *trtexec.OPTIONS])
@click.option(
    "--config",
    type=FILE,
    is_flag=False,
    flag_value="trtkit.toml",
    metavar="[FILE]",
    help="Run the builds in this file [trtkit.toml]. Other options override it.",
)
@click.option("--only", multiple=True, metavar="GLOB", help="Run only the builds of --config with these names.")
@output_options
def command(config: Path | None, only: tuple[str, ...], out: Output, **values: Any) -> None:
    """Build an engine from an ONNX or Caffe model, and check it against that model."""
    source = click.get_current_context().get_parameter_source
    given = trtexec.translate({name: values[name] for name in values if source(name) is ParameterSource.COMMANDLINE})
    if config:
        _build_config(config, only, given, out)
    elif only:
        raise click.UsageError("--only picks builds from a file. Add --config.")
    elif "model" not in given:
        raise click.UsageError("Give a MODEL, or --config for the builds in trtkit.toml.")
    else:
        arguments = to_arguments(given)

        from trtkit.builder import build
        from trtkit.report.build import show_build

        out.show(build(**arguments), show_build)


def _build_config(path: Path, only: tuple[str, ...], given: dict[str, Any], out: Output) -> None:
    from trtkit.commands.config import read_builds, run_builds

    builds = read_builds(path, only, given)

    from trtkit.report.build import show_builds

    try:
        out.show(run_builds(builds), show_builds)
    except GateError as error:
        if not out.as_json and isinstance(error.result, dict):
            out.show(error.result, show_builds)
        raise
