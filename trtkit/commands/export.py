from typing import Any

import click

from trtkit.commands.build_options import FILE, PATH, runtime_options
from trtkit.commands.output import Output, output_options
from trtkit.commands.task_options import names_option


@click.command()
@click.argument("engine", type=FILE)
@click.option("--triton", type=PATH, metavar="DIR", help="Add it to this model repository.")
@click.option("--name", help="The model's name in that repository [the engine's].")
@click.option("--deepstream", type=FILE, help="Write the configuration of Gst-nvinfer.")
@click.option("--ultralytics", type=FILE, help="Write the engine with the header that Ultralytics loads.")
@names_option
@click.option("--force", is_flag=True, help="Replace files that hold something else.")
@runtime_options
@output_options
def command(out: Output, **arguments: Any) -> None:
    """Write what Triton, DeepStream or Ultralytics needs to run an engine.

    An engine that trtkit built needs no GPU for this.
    """
    from trtkit.deployment.api import export
    from trtkit.report.export import show_export

    out.show(export(**arguments), show_export)
