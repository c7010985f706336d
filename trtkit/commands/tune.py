"""`tune`, with the `build` command and the trtkit.toml entry that make the tuned engine again."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from trtkit.commands.build_arguments import PARAMETERS, to_spec
from trtkit.commands.build_options import FILE
from trtkit.commands.help import SectionedCommand
from trtkit.commands.output import Output, output_options
from trtkit.core import files
from trtkit.core.errors import GateError
from trtkit.spec.options import QUANTIZED, Precision
from trtkit.tuning.results import TuneResult, TuningInterrupted

_ONLY_FOR_BUILD = ("plan", "force", "save_onnx", "calibrator", "debug_tensors", "debug_unfused", "measure_latency")
_TYPED = "trtkit.typed"
Typed = dict[str, Any]
"""Options by parameter name, as they are typed: a text, a list of texts, or a switch's value."""

# The plan has the precision.
_NOT_REPEATED = {*(item.name for item in fields(Precision)), "tensor_range", "range_file", "force"}


class _Command(SectionedCommand):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse, and keep each option's text as it was typed, for the command that repeats the build."""
        ctx.meta[_TYPED] = self.make_parser(ctx).parse_args(list(args))[0]
        return super().parse_args(ctx, args)


@click.command(cls=_Command, params=[each for name, each in PARAMETERS.items() if name not in _ONLY_FOR_BUILD])
@click.option("--budget", type=float, default=10, metavar="MINUTES", help="Start no build after this long [10].")
@click.option("--force", is_flag=True, help="Start afresh, and not from what an earlier run measured.")
@click.option("--html", type=FILE, help="Also write a page that plots accuracy against latency.")
@output_options
def command(budget: float, html: Path | None, out: Output, **values: Any) -> None:
    """Find the fastest engine that meets a gate, by building and timing several. It needs the GPU.

    \b
    Examples:
      trtkit tune resnet.onnx --images photos --preprocess imagenet --shape input:32x3x224x224
      trtkit tune yolo.onnx --images train --val-images val --labels data.yaml --max-drop 0.01 --budget 30

    It starts from FP16, INT8 and, where the GPU has it, FP8. --int4 adds that. The gate is that of `build`. A
    second run goes on from the first.
    """
    context = click.get_current_context()
    given = {name: values[name] for name in values if context.get_parameter_source(name) is ParameterSource.COMMANDLINE}
    if "model" not in given:
        raise click.UsageError("Give a MODEL.")
    # The options for calibration need a format to apply to.
    spec = to_spec(given if given.keys() & QUANTIZED else given | {"int8": True})

    from trtkit.execution.outputs import require_outputs
    from trtkit.pipeline.preflight.requirements import inputs_of
    from trtkit.report.tune import show_tuning
    from trtkit.report.tune_html import tuning_page
    from trtkit.tuning.api import run_tune, tuning_files

    require_outputs([html], [*inputs_of(spec), *tuning_files(spec), *spec.cache_files, spec.options.timing_cache])

    def finished(result: TuneResult) -> TuneResult:
        if result.plan:
            options = _options_to_repeat({name: context.meta[_TYPED][name] for name in given}, result)
            result = replace(
                result, command=_build_command(options), config=_config_entry(spec.destination.stem, options)
            )
        if html:
            files.write(html, tuning_page(result))
        return result

    try:
        result = run_tune(spec, budget)
    except (GateError, TuningInterrupted) as error:
        if isinstance(error.result, TuneResult):
            error.result = out.so_far = finished(error.result)
            if not out.as_json:
                out.show(error.result, show_tuning)
        raise
    out.show(finished(result), show_tuning)


def _options_to_repeat(typed: Mapping[str, Any], result: TuneResult) -> Typed:
    options = {"model": typed["model"], "output": str(result.engine), "plan": str(result.plan)}
    options |= {name: typed[name] for name in PARAMETERS if name in typed and name not in _NOT_REPEATED}
    from trtkit.runtime.building.timing_cache import cache_folder

    if result.timing_cache and result.timing_cache.parent != cache_folder():  # which a build finds by itself
        options["timing_cache"] = str(result.timing_cache)
    return options


def _build_command(options: Typed) -> str:
    words = ["trtkit", "build"]
    for name, value in options.items():
        parameter = PARAMETERS[name]
        if isinstance(parameter, click.Argument):
            words.append(f"./{value}" if value.startswith("-") else value)
        elif isinstance(value, bool):
            words.append(parameter.opts[0] if value else parameter.secondary_opts[0])
        else:
            for text in value if isinstance(value, list) else [value]:
                words += [parameter.opts[0], text]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def _config_entry(name: str, options: Typed) -> str:
    """Return the build's table, for a trtkit.toml in the working directory."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:100] or "tuned"
    lines = [f"[builds.{name}]"]
    for parameter, value in ((PARAMETERS[key], value) for key, value in options.items()):
        plain_number = parameter.type in (click.INT, click.FLOAT) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value)
        # JSON writes strings, switches and lists as TOML does.
        text = value if plain_number else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        lines.append(f"{parameter.opts[-1].removeprefix('--')} = {text}")
    return "\n".join(lines) + "\n"
