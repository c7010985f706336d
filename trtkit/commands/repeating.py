"""The `build` command and the trtkit.toml entry that make a tuned engine again."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from dataclasses import fields
from typing import TYPE_CHECKING, Any

import click

from trtkit.commands.build_arguments import PARAMETERS
from trtkit.spec.options import Precision

if TYPE_CHECKING:
    from trtkit.tuning.results import TuneResult

Typed = dict[str, Any]
"""Options by parameter name, as they are typed: a text, a list of texts, or a switch's value."""

# The plan has the precision.
_NOT_REPEATED = {*(item.name for item in fields(Precision)), "tensor_range", "range_file", "force"}


def options_to_repeat(typed: Mapping[str, Any], result: "TuneResult") -> Typed:
    options = {"model": typed["model"], "output": str(result.engine), "plan": str(result.plan)}
    options |= {name: typed[name] for name in PARAMETERS if name in typed and name not in _NOT_REPEATED}
    if result.default_gate:
        options["max_drop"] = f"{result.gate.max_drop:g}"
    from trtkit.runtime.building.timing_cache import cache_folder

    if result.timing_cache and result.timing_cache.parent != cache_folder():  # which a build finds by itself
        options["timing_cache"] = str(result.timing_cache)
    return options


def build_command(options: Typed) -> str:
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


def config_entry(name: str, options: Typed) -> str:
    """Return the build's table, for a trtkit.toml in the working directory."""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:100] or "tuned"
    lines = [f"[builds.{name}]"]
    for parameter, value in ((PARAMETERS[key], value) for key, value in options.items()):
        plain_number = parameter.type in (click.INT, click.FLOAT) and re.fullmatch(r"(0|[1-9]\d*)(\.\d+)?", value)
        # JSON writes strings, switches and lists as TOML does.
        text = value if plain_number else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        lines.append(f"{parameter.opts[-1].removeprefix('--')} = {text}")
    return "\n".join(lines) + "\n"
