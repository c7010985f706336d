from typing import Any

import click

from trtkit.commands.build_options import (
    FILE,
    PATH,
    check_options,
    quantize_precision_options,
    quantizer_options,
    shape_option,
    weights_option,
)
from trtkit.commands.data_options import data_options, validation_options
from trtkit.commands.help import SectionedCommand
from trtkit.commands.output import Output, output_options
from trtkit.commands.task_options import task_options


@click.command(cls=SectionedCommand)
@click.argument("model", type=PATH)
@click.option("-o", "--output", type=FILE, required=True, help="The ONNX model to write.")
@quantize_precision_options
@validation_options
@data_options
@shape_option
@check_options
@task_options
@quantizer_options
@weights_option
@click.option("--portable", is_flag=True, help="Write Q/DQ in FP32 at an opset that TensorRT 8.6 parses.")
@output_options
def command(out: Output, **arguments: Any) -> None:
    """Write a reduced-precision ONNX model, INT8 by default. It needs no TensorRT.

    \b
    Example:
      trtkit quantize yolo.onnx -o yolo.int8.onnx --images photos
    """
    from trtkit.builder import quantize
    from trtkit.report.build import show_quantize

    out.show(quantize(**arguments), show_quantize)
