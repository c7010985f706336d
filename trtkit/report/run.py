"""What `run` prints."""

from typing import Any

import numpy as np
from rich.console import Console

from trtkit.core.names import listing
from trtkit.core.shapes import show
from trtkit.report.scores import describe_task
from trtkit.report.text import print_line, print_rows, print_wrapped
from trtkit.running.answers import Answer
from trtkit.running.api import Run

SHOWN = 6  # values of a vector


def show_run(console: Console, result: Run) -> None:
    place = "the GPU" if result.ran_on == "engine" else "the CPU"
    facts = [("Model", f"{result.model}, run on {place}"), ("Data", result.data)]
    for label, text in (*facts, *(("Task", describe_task(task)) for task in result.tasks)):
        print_wrapped(console, f"{label}: ", text.split(" "))
    for answer in result.samples:
        console.print()
        print_wrapped(console, "", answer["name"].split(" "), style="bold")
        _show_answer(console, answer)
    if result.files:
        console.print()
        print_wrapped(console, "Wrote ", listing(map(str, result.files), 3).split(" "), style="bold")


def _show_answer(console: Console, answer: Answer) -> None:
    tables = ((answer.get("boxes"), ("Left", "Top", "Right", "Bottom")), (answer.get("classes"), ()))
    for entries, sides in tables:
        cells = (
            [f"{each['score']:.3f}", *(f"{side:.0f}" for side in each.get("box", ())), each["name"]]
            for each in entries or ()
        )
        if entries:
            print_rows(console, ("Score", *sides, "Class"), ((row, None) for row in cells))
        elif entries is not None:
            print_line(console, "Nothing is found.")
    if "embedding" in answer:
        print_wrapped(console, f"{len(answer['embedding'])} values: ", _first(answer["embedding"]))
    for name, output in answer.get("outputs", {}).items():
        parts = ["too many values to list"] if output["values"] is None else _first(output["values"])
        print_wrapped(console, f"{name} ({show(output['shape'])}): ", parts)


def _first(values: Any) -> list[str]:
    return [f"{value:.4g}" for value in np.ravel(values)[:SHOWN].tolist()] + ["..."] * (np.size(values) > SHOWN)
