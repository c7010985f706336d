from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from trtkit.commands import trtexec
from trtkit.commands.build_arguments import PARAMETERS, to_spec
from trtkit.commands.build_options import FILE
from trtkit.commands.help import SectionedCommand
from trtkit.commands.output import Output, output_options
from trtkit.core.errors import GateError

if TYPE_CHECKING:
    from trtkit.pipeline.spec import BuildSpec


class _Command(trtexec.Command, SectionedCommand):
    pass


@click.command(cls=_Command, params=[*PARAMETERS.values(), *trtexec.OPTIONS])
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
def command(out: Output, **_: Any) -> None:
    """Build an engine from an ONNX or Caffe model, and check it against that model.

    \b
    Examples:
      trtkit build model.onnx --fp16
      trtkit build yolo.onnx --int8 --fp16 --images photos
      trtkit build resnet.onnx --int8 --fp16 --images photos --preprocess imagenet

    Defaults are in [brackets]. trtexec's common spellings work too.
    """
    requested = requested_builds(click.get_current_context())

    from trtkit.builder import run_build
    from trtkit.report.build import show_build, show_builds

    if not isinstance(requested, dict):
        out.show(run_build(requested), show_build)
        return
    from trtkit.commands.config import run_builds

    try:
        out.show(run_builds(requested), show_builds)
    except GateError as error:
        if not out.as_json and isinstance(error.result, dict):
            out.show(error.result, show_builds)
        raise


def requested_builds(context: click.Context) -> "BuildSpec | dict[str, BuildSpec]":
    """The build that a parsed command line asks for or, with --config, the builds by name."""
    values, source = context.params, context.get_parameter_source
    trtexec.note_dropped(context)
    given = trtexec.translate({name: values[name] for name in values if source(name) is ParameterSource.COMMANDLINE})
    if values["config"]:
        from trtkit.commands.config import read_builds

        return read_builds(values["config"], values["only"], given)
    if values["only"]:
        raise click.UsageError("--only picks builds from a file. Add --config.")
    if "model" not in given:
        raise click.UsageError("Give a MODEL, or --config for the builds in trtkit.toml.")
    return to_spec(given)
