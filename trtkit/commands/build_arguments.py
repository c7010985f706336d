"""The options that describe one build. The command line and trtkit.toml both take theirs from here."""

from collections.abc import Mapping
from typing import Any

import click

from trtkit.commands.build_options import (
    FILE,
    PATH,
    builder_options,
    check_options,
    precision_options,
    shape_option,
    weights_option,
)
from trtkit.commands.data_options import data_options, validation_options
from trtkit.commands.task_options import task_options
from trtkit.spec.build import BuildSpec


@click.command()
@click.argument("model", type=PATH, required=False)
@click.option("-o", "--output", type=FILE, help="The engine to write [MODEL's name with .trt].")
@precision_options
@click.option("--plan", type=FILE, help="Take the precision and the calibration from what `trtkit tune` saved.")
@validation_options
@data_options
@shape_option
@check_options
@task_options
@builder_options
@weights_option
@click.option("--save-onnx", type=FILE, help="Also write the model that TensorRT was given.")
@click.option("--force", is_flag=True, help="Build even if the engine is up to date.")
def _describe(force: bool | None, **arguments: Any) -> Any:
    return BuildSpec(**arguments, force=bool(force))


PARAMETERS = {str(parameter.name): parameter for parameter in _describe.params}


def to_spec(values: Mapping[str, Any]) -> BuildSpec:
    """Make a spec from the values that were given, by parameter name."""
    absent = {name: () if parameter.multiple else None for name, parameter in PARAMETERS.items()}
    assert _describe.callback
    spec: BuildSpec = _describe.callback(**{**absent, **values})
    return spec
