"""The TASK options: what a model's outputs mean, and what they are scored against."""

import click

from trtkit.commands.build_options import FILE, PATH, option_group
from trtkit.spec.tasks import KINDS, TaskOptions

task_option = click.option(
    "--task",
    "tasks",
    multiple=True,
    metavar="[OUTPUT:]KIND",
    help=f"What an output means: {', '.join(KINDS)}. Repeatable [detected].",
)
names_option = click.option(
    "--names", type=FILE, help="The classes' names, one on each line or in Ultralytics' YAML [the model's own]."
)
# As paths, the last two are found from the folder of a trtkit.toml.
task_options = option_group(
    "task",
    TaskOptions,
    [
        task_option,
        click.option(
            "--labels",
            type=PATH,
            metavar="PATH",
            help="YOLO text files or their YAML, COCO's JSON, a table or a .npy of classes, findings or scores, "
            "a folder of masks, the pictures' folder if its subfolders are the classes, or the table of --text.",
        ),
        click.option(
            "--metric",
            type=click.Path(dir_okay=False),
            metavar="FILE.py[:FUNCTION]",
            help="Your own metric, called on each sample: def metric(outputs, reference, label).",
        ),
    ],
)
