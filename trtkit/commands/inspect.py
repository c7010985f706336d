from pathlib import Path

import click

from trtkit.commands.build_options import runtime_options, weights_option
from trtkit.commands.output import Output, output_options
from trtkit.spec.options import BuilderOptions


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@runtime_options
@weights_option
@output_options
def command(file: Path, options: BuilderOptions, weights: Path | None, out: Output) -> None:
    """Describe a model, an engine or a calibration cache."""
    from trtkit.debugging.inspection import inspect
    from trtkit.report.inspect import show_inspection

    out.show(inspect(file, options=options, weights=weights), show_inspection)
