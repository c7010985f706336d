from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import PATH, runtime_options, weights_option
from trtkit.commands.output import Output, output_options


@click.command()
@click.argument("file", type=PATH)
@runtime_options
@weights_option
@output_options
def command(file: Path, out: Output, **arguments: Any) -> None:
    """Describe a model, an engine or a calibration cache."""
    from trtkit.debugging.inspection import inspect
    from trtkit.report.inspect import show_inspection

    out.show(inspect(file, **arguments), show_inspection)
