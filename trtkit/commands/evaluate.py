from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import FILE, PATH, model_options, shape_option, weights_option
from trtkit.commands.data_options import data_options
from trtkit.commands.output import MARKDOWN_HELP, Output, output_options
from trtkit.commands.task_options import task_options
from trtkit.core import files


@click.command()
@click.argument("model", metavar="MODEL|ENGINE", type=PATH)
@click.option("--reference", type=PATH, metavar="MODEL|ENGINE", help="Compare with this, usually the float model.")
@task_options
@click.option("--max-drop", type=float, help="Gate: the most that a task's main metric may lose. 0.01 is one point.")
@click.option("--mask", metavar="INPUT", help="Leave out the positions where this input is 0 [an attention mask].")
@click.option("--html", type=FILE, help="Also write a page that shows the samples which lost most.")
@click.option("--markdown", type=FILE, help=MARKDOWN_HELP)
@data_options
@shape_option
@weights_option
@model_options
@output_options
def command(model: Path, html: Path | None, markdown: Path | None, out: Output, **arguments: Any) -> None:
    """Measure accuracy in the task's own terms, such as mAP or top-1.

    A model is simulated on the CPU. It is scored against --labels, a --reference, or both, on --images, --data
    or --text.
    """
    from trtkit.evaluation.api import evaluate
    from trtkit.evaluation.labels.places import inputs_behind_yaml
    from trtkit.evaluation.results import Evaluation
    from trtkit.execution.outputs import require_outputs
    from trtkit.report.evaluate import evaluation_markdown, show_evaluation
    from trtkit.report.evaluate_html import evaluation_page
    from trtkit.report.markdown import write_markdown

    inputs = [arguments[name] for name in ("reference", "weights", "data", "task", "options")]
    require_outputs(
        [html, markdown], [model, *inputs, *inputs_behind_yaml(arguments["task"].labels, arguments["data"])]
    )

    def save(result: Evaluation) -> None:
        if html:
            files.write(html, evaluation_page(result))
        if markdown:
            write_markdown(markdown, evaluation_markdown(result))

    out.show_gated(lambda: evaluate(model, **arguments), show_evaluation, save)
