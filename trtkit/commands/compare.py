from functools import partial
from pathlib import Path

import click

from trtkit.commands.build_options import FILE, model_options, shape_option, weights_option
from trtkit.commands.data_options import data_options
from trtkit.commands.output import Output, output_options
from trtkit.core import files
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions


@click.command()
@click.argument("reference", metavar="A", type=click.Path(path_type=Path))
@click.argument("other", metavar="B", type=click.Path(path_type=Path))
@click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Compare these tensors [all that both have].")
@click.option("--max-error", type=float, help="Gate: the largest relative L2 error of any compared tensor.")
@click.option("--model", type=FILE, help="The ONNX graph to trace through, if neither side leads to it.")
@click.option("--html", type=FILE, help="Also write a page with plots.")
@click.option("--save-results", type=FILE, help="Also write both sides' tensors as Polygraphy's results JSON.")
@data_options
@shape_option
@weights_option
@model_options
@output_options
def command(
    reference: Path,
    other: Path,
    tensors: tuple[str, ...],
    max_error: float | None,
    model: Path | None,
    html: Path | None,
    save_results: Path | None,
    data: Data,
    shapes: tuple[str, ...],
    weights: Path | None,
    options: BuilderOptions,
    out: Output,
) -> None:
    """Find the first tensor of B that goes wrong, against the reference A.

    Each is a model, an engine, a dump folder of trtkit or trtexec, or Polygraphy's results JSON.
    """
    from trtkit.debugging.comparison.api import compare
    from trtkit.debugging.comparison.results import Comparison
    from trtkit.execution.outputs import require_outputs
    from trtkit.report.compare import show_comparison
    from trtkit.report.compare_html import comparison_page

    require_outputs([html, save_results], [reference, other, model, weights, data, options])
    run = partial(
        compare,
        reference,
        other,
        data=data,
        shapes=shapes,
        tensors=tensors,
        max_error=max_error,
        model=model,
        save_results=save_results,
        options=options,
        weights=weights,
    )

    def save(result: Comparison) -> None:
        if html:
            files.write(html, comparison_page(result))

    out.show_gated(run, show_comparison, save)
