from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trtkit.commands import trtexec
from trtkit.commands.build_arguments import PARAMETERS, to_spec
from trtkit.commands.build_options import FILE
from trtkit.commands.output import MARKDOWN_HELP, Output, output_options
from trtkit.core.errors import GateError
from trtkit.core.files import require_distinct
from trtkit.spec.build import BuildSpec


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
@click.option("--list", "only_list", is_flag=True, help="Only name those builds. With --json, that is a CI's matrix.")
@click.option("--markdown", type=FILE, help=MARKDOWN_HELP)
@output_options
def command(out: Output, only_list: bool, markdown: Path | None, **_: Any) -> None:
    """Build an engine from a model, and check it against that model.

    MODEL is an ONNX or Caffe file, a model's folder, or hf://OWNER/NAME.

    \b
    Examples:
      trtkit build model.onnx --fp16
      trtkit build yolo.onnx --int8 --images photos
      trtkit build resnet.onnx --int8 --images photos --preprocess imagenet

    Defaults are in [brackets]. trtexec's common spellings work too.
    """
    requested = requested_builds(click.get_current_context())
    if only_list:
        _list(requested, markdown, out)
        return

    from trtkit.builder import run_build
    from trtkit.report.build import builds_markdown, show_build, show_builds
    from trtkit.report.markdown import write_markdown

    if markdown:
        _require_summary(markdown, list(requested.values()) if isinstance(requested, dict) else [requested])
    try:
        if isinstance(requested, dict):
            from trtkit.commands.config import run_builds

            out.show(results := run_builds(requested), show_builds)
        else:
            out.show(result := run_build(requested), show_build)
            results = {result.engine.name: result}
    except GateError as error:
        passed = error.result if isinstance(requested, dict) and isinstance(error.result, dict) else {}
        if not out.as_json:
            out.show(passed, show_builds)
        if markdown:
            write_markdown(markdown, builds_markdown(passed, error))
        raise
    if markdown:
        write_markdown(markdown, builds_markdown(results, None))


def _list(requested: BuildSpec | dict[str, BuildSpec], markdown: Path | None, out: Output) -> None:
    from trtkit.pipeline.matrix import matrix_of

    if not isinstance(requested, dict):
        raise click.UsageError("--list names the builds in a file. Add --config.")
    if markdown:
        raise click.UsageError("--list builds nothing for --markdown to sum up. Leave one out.")
    matrix = matrix_of(requested) if out.as_json else None  # the keys take a while
    out.show(matrix, lambda console, _: console.print(*requested, sep="\n", soft_wrap=True))


def _require_summary(path: Path, specs: list[BuildSpec]) -> None:
    from trtkit.execution.outputs import require_outputs
    from trtkit.pipeline.preflight.requirements import inputs_of

    require_distinct([path], [file for spec in specs for file in (*spec.written, *spec.cache_files)])
    require_outputs([path], [inputs_of(spec) for spec in specs])


def requested_builds(context: click.Context) -> BuildSpec | dict[str, BuildSpec]:
    """Return the build that a parsed command line asks for or, with --config, the builds by name."""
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
    return trtexec.for_timing(to_spec(given), values)
