from pathlib import Path
from typing import Literal

import click

from trtkit.commands.build_options import (
    FILE,
    builder_options,
    check_options,
    parse_pair,
    precision_options,
    shape_option,
    weights_option,
)
from trtkit.commands.data_options import data_options
from trtkit.commands.output import Output, output_options
from trtkit.core.errors import InputError
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions, Check, Precision


@click.command()
@click.argument("source", metavar="ENGINE|MODEL", type=click.Path(path_type=Path))
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, file_okay=False),
    metavar="DIR",
    help="The folder to write.",
)
@click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Dump these tensors [all that can be].")
@click.option("--format", "formats", multiple=True, metavar="LIST", help="Any of npy,raw,text [npy].")
@click.option("--summary-only", is_flag=True, help="Write the statistics and no tensors.")
@click.option(
    "--tensor-file", multiple=True, metavar="NAME:FILE", help="Also write a tensor to this .npy, .txt or raw file."
)
@click.option(
    "--runtime",
    type=click.Choice(["tensorrt", "onnxruntime"], case_sensitive=False),
    default="tensorrt",
    help="onnxruntime runs the model on the CPU, simulating its precision [tensorrt].",
)
@click.option("--like", type=FILE, metavar="ENGINE", help="Use the settings that this engine was built with.")
@precision_options
@data_options
@shape_option
@check_options
@builder_options
@weights_option
@output_options
def command(
    source: Path,
    output: Path,
    tensors: tuple[str, ...],
    formats: tuple[str, ...],
    summary_only: bool,
    tensor_file: tuple[str, ...],
    runtime: Literal["tensorrt", "onnxruntime"],
    like: Path | None,
    precision: Precision,
    data: Data,
    shapes: tuple[str, ...],
    check: Check,
    options: BuilderOptions,
    weights: Path | None,
    out: Output,
) -> None:
    """Run an engine or a model once, and write the tensors inside it."""
    from trtkit.debugging.dumping.api import dump_tensors
    from trtkit.report.dump import show_dump

    if summary_only and formats:
        raise InputError("--summary-only writes no tensors, so --format has no use. Choose one.")
    names = [name.strip().lower() for text in formats for name in text.split(",")]
    result = dump_tensors(
        source,
        output,
        tensors=tensors,
        formats=() if summary_only else names or ["npy"],
        assigned=dict(parse_pair(text, "--tensor-file", "NAME:FILE") for text in tensor_file),
        runtime=runtime,
        precision=precision,
        like=like,
        data=data,
        shapes=shapes,
        check=check,
        options=options,
        weights=weights,
    )
    out.show(result, show_dump)
