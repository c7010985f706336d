from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import (
    FILE,
    PATH,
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


@click.command()
@click.argument("source", metavar="ENGINE|MODEL", type=PATH)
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
    formats: tuple[str, ...], summary_only: bool, tensor_file: tuple[str, ...], out: Output, **arguments: Any
) -> None:
    """Run an engine or a model once, and write the tensors inside it."""
    from trtkit.debugging.dumping.api import dump_tensors
    from trtkit.report.dump import show_dump

    if summary_only and formats:
        raise InputError("--summary-only writes no tensors, so --format has no use. Choose one.")
    names = [name.strip().lower() for text in formats for name in text.split(",")]
    assigned = dict(parse_pair(text, "--tensor-file", "NAME:FILE") for text in tensor_file)
    out.show(dump_tensors(**arguments, formats=() if summary_only else names or ["npy"], assigned=assigned), show_dump)
