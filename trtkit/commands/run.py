from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import PATH, model_options, shape_option, weights_option
from trtkit.commands.data_options import feed_option, picture_options, tokenizer_option
from trtkit.commands.output import Output, output_options
from trtkit.commands.task_options import names_option, task_option
from trtkit.core.values import parse_values


@click.command()
@click.argument("model", metavar="MODEL|ENGINE", type=PATH)
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", type=PATH, metavar="DIR", help="Draw the answers into this folder.")
@click.option("--confidence", type=float, help="The lowest score to show [0.25 for boxes, or the engine's own].")
@names_option
@task_option
@picture_options
@tokenizer_option
@feed_option
@shape_option
@weights_option
@model_options
@output_options
def command(model: Path, inputs: tuple[str, ...], feed: tuple[str, ...], out: Output, **arguments: Any) -> None:
    """Show a model's or an engine's answers: classes, boxes or vectors.

    A model runs on the CPU. Each INPUT is a picture, a folder of them, a text in quotes, a file with a text on each
    line, or a .npy or .npz file.
    """
    from trtkit.report.run import show_run
    from trtkit.running.api import run

    out.show(run(model, *inputs, feed=parse_values(feed, "--feed"), **arguments), show_run)
