from pathlib import Path
from typing import TYPE_CHECKING

import click

from trtkit.commands.build_options import (
    FILE,
    builder_options,
    check_options,
    precision_options,
    shape_option,
    weights_option,
)
from trtkit.commands.data_options import data_options
from trtkit.commands.output import Output, output_options
from trtkit.options import BuilderOptions, Check, Precision

if TYPE_CHECKING:
    from trtkit.calibrators.sources import Data


@click.command()
@click.argument("model", type=click.Path(path_type=Path))
@click.option("-o", "--output", type=FILE, help="The engine to write [MODEL with the suffix .trt].")
@precision_options
@data_options
@shape_option
@check_options
@builder_options
@weights_option
@click.option("--save-onnx", type=FILE, help="Also write the model that TensorRT was given.")
@click.option("--force", is_flag=True, help="Build even if the engine is up to date.")
@output_options
def command(
    model: Path,
    output: Path | None,
    precision: Precision,
    data: "Data",
    shapes: tuple[str, ...],
    check: Check,
    options: BuilderOptions,
    weights: Path | None,
    save_onnx: Path | None,
    force: bool,
    out: Output,
) -> None:
    """Build an engine from an ONNX or Caffe model, and check it against that model."""
    from trtkit.builder import build
    from trtkit.report.build import show_build

    result = build(
        model,
        output,
        precision=precision,
        data=data,
        shapes=shapes,
        check=check,
        options=options,
        weights=weights,
        save_onnx=save_onnx,
        force=force,
    )
    out.show(result, show_build)
