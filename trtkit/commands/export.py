from pathlib import Path

import click

from trtkit.commands.build_options import FILE, runtime_options
from trtkit.commands.output import Output, output_options
from trtkit.spec.options import BuilderOptions


@click.command()
@click.argument("engine", type=FILE)
@click.option("--triton", type=click.Path(path_type=Path), metavar="DIR", help="Add it to this model repository.")
@click.option("--name", help="The model's name in that repository [the engine's].")
@click.option("--deepstream", type=FILE, help="Write the configuration of Gst-nvinfer.")
@click.option("--force", is_flag=True, help="Replace files that hold something else.")
@runtime_options
@output_options
def command(
    engine: Path,
    triton: Path | None,
    name: str | None,
    deepstream: Path | None,
    force: bool,
    options: BuilderOptions,
    out: Output,
) -> None:
    """Write what Triton or DeepStream needs to serve an engine.

    An engine that trtkit built needs no GPU for this.
    """
    from trtkit.deployment.api import export
    from trtkit.report.export import show_export

    out.show(export(engine, triton=triton, deepstream=deepstream, name=name, options=options, force=force), show_export)
