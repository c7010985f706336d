from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import FILE, PATH, model_options, shape_option, weights_option
from trtkit.commands.data_options import data_options
from trtkit.commands.output import Output, output_options
from trtkit.core import files


@click.command()
@click.argument("reference", metavar="A", type=PATH)
@click.argument("other", metavar="B", type=PATH)
@click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Compare these tensors [all that both have].")
@click.option("--max-error", type=float, help="Gate: the largest relative L2 error of any compared tensor.")
@click.option("--model", type=PATH, help="The ONNX graph to trace through, if neither side leads to it.")
@click.option("--html", type=FILE, help="Also write a page with plots.")
@click.option("--save-results", type=FILE, help="Also write both sides' tensors as Polygraphy's results JSON.")
@data_options
@shape_option
@weights_option
@model_options
@output_options
def command(reference: Path, other: Path, html: Path | None, out: Output, **arguments: Any) -> None:
    """Find the first tensor of B that goes wrong, against the reference A.

    Each is a model, an engine, a dump folder of trtkit or trtexec, or Polygraphy's results JSON.
    """
    from trtkit.debugging.comparison.api import compare
    from trtkit.debugging.comparison.results import Comparison
    from trtkit.execution.outputs import require_outputs
    from trtkit.report.compare import show_comparison
    from trtkit.report.compare_html import comparison_page

    inputs = [arguments[name] for name in ("model", "weights", "data", "options")]
    require_outputs([html, arguments["save_results"]], [reference, other, *inputs])

    def save(result: Comparison) -> None:
        if html:
            files.write(html, comparison_page(result))

    out.show_gated(lambda: compare(reference, other, **arguments), show_comparison, save)
