"""What `compare` found, for the terminal."""

import math
import shlex
from collections.abc import Sequence

from rich.console import Console

from trtkit.core.names import listing
from trtkit.core.shapes import show
from trtkit.debugging.comparison.results import Comparison, Remedy, Suspect, TensorDifference
from trtkit.debugging.dumping.selection import RESCALED
from trtkit.report.text import Number, number, print_line, print_prose, print_rows, printable

MOST_TENSORS = 8  # in the terminal, so that the result stays on one screen


def show_comparison(console: Console, result: Comparison) -> None:
    wrong = result.first_wrong.tensor if result.first_wrong else None
    headline, *details = verdict(result)
    print_prose(console, headline, "bold red" if wrong else "bold")
    for line in details:
        (print_line if is_remedy(line) else print_prose)(console, line)
    if result.suspects:
        console.print("\nThe largest sources of error")
        rows = ([*errors_of(each), source_of(each), tensor_of(each, result)] for each in result.suspects[:5])
        print_rows(console, ("Adds", "At outputs", "Source", "Tensor"), ((row, None) for row in rows))
    console.print()
    shown = _telling(result.tensors, wrong)
    if len(shown) < len(result.tensors):
        print_prose(console, f"The worst tensors, and the last. --html and --json have all {len(result.tensors):,}.")
    headings = ("Error", "Added", "Largest", "Cosine", "Worst channel", "NaN", "Inf", "Op", "Tensor")
    print_rows(console, headings, ((_row(row), "bold red" if row.name == wrong else None) for row in shown))
    console.print()
    for label, value in facts_of(result).items():
        print_prose(console, f"{label}: {value}")


def is_remedy(line: str) -> bool:
    """Return whether a line of the verdict holds options to copy, and so must not be broken."""
    return line.startswith(" ")


def _telling(rows: Sequence[TensorDifference], wrong: str | None) -> list[TensorDifference]:
    """Return the first wrong tensor, the last one and those with the largest errors, in the graph's order."""
    ranked = sorted(rows, key=lambda row: (row.name != wrong, row is not rows[-1], -row.error))
    names = {row.name for row in ranked[:MOST_TENSORS]}
    return [row for row in rows if row.name in names]


def _row(row: TensorDifference) -> list[str]:
    channel = "" if row.worst_channel is None else f"{row.worst_channel}: {row.worst_channel_error:.3g}"
    errors = (number(value, ".3g") for value in (row.error, row.added_error, row.largest_difference))
    counts = both(row.nan), both(row.inf)
    return [*errors, number(row.cosine, ".5f"), channel, *counts, printable(row.op_type or ""), name_of(row)]


def name_of(row: TensorDifference) -> str:
    return f"{row.name} ({row.module})" if row.module else row.name


def both(counts: tuple[int, int]) -> Number:
    return Number(f"{counts[0]} / {counts[1]}" if any(counts) else "0", max(counts))


def errors_of(suspect: Suspect) -> tuple[Number, Number]:
    return number(suspect.added_error, ".3g"), number(suspect.output_error, ".3g")


def tensor_of(suspect: Suspect, result: Comparison) -> str:
    return next((name_of(row) for row in result.tensors if row.name == suspect.tensor), suspect.tensor)


def source_of(suspect: Suspect) -> str:
    return "its Q/DQ pair" if suspect.cause == "quantization" else printable(suspect.op_type or "unknown node")


def facts_of(result: Comparison) -> dict[str, str]:
    facts = {"Reference": result.reference, "Other": result.other, "Data": result.data}
    if result.samples and result.traced_sample:
        facts["Samples"] = f"{result.samples}, of which the worst was traced: {result.traced_sample}"
    facts["Compared"] = f"{len(result.tensors):,} tensors, with errors up to {result.error:.3g}"
    for side, names in (("reference", result.only_in_reference), ("other", result.only_in_other)):
        if names:
            facts[f"Only in the {side}"] = listing(names, 3)
    if rescaled := sum(name.endswith(RESCALED) for name in (*result.only_in_reference, *result.only_in_other)):
        facts["Rescaled by quantization"] = f"{rescaled:,} tensors, which cannot be compared"
    if result.unchecked_outputs:
        facts["Outputs not compared"] = listing(
            (f"{name} ({why})" for name, why in result.unchecked_outputs.items()), 3
        )
    return facts


def verdict(result: Comparison) -> list[str]:
    """Return a headline, then its details."""
    wrong = result.first_wrong
    if wrong is None:
        if result.unchecked_outputs and (result.max_error is not None or not result.suspects):
            return ["No fault shows in what was compared, but that leaves out an output."]
        if result.max_error is not None and result.error <= result.max_error:
            return [f"Every tensor is within --max-error {result.max_error:g}."]
        if not result.suspects:
            return ["The two are identical." if result.error == 0 else "The two agree, but for rounding."]
        return ["No one node stands out: the error builds up from many small ones.", *_remedies(result)]
    maker = f", made by the node {wrong.node} ({wrong.op_type})" if wrong.node else ""
    lines = [f"First wrong tensor: {tensor_of(wrong, result)}{maker}.", _cause(wrong, result)]
    if wrong.output_error is not None:
        effect = "NaN or infinity" if math.isinf(wrong.output_error) else f"an error of {wrong.output_error:.3g}"
        lines.append(f"That alone gives the reference's outputs {effect}.")
    if wrong.hidden_nodes and wrong.cause == "node":
        lines.append(f"The cause may also be {listing(wrong.hidden_nodes[::-1], 4)}, whose results were not compared.")
    if not result.measured:
        lines.append("This is inferred from where the error jumps. To have it measured, give the ONNX file as --model.")
    return lines + _remedies(result)


def _remedies(result: Comparison) -> list[str]:
    wrong = result.first_wrong
    if result.remedies:
        intro = "These options of `build` helped in simulation, on the same samples. A new calibration may do better."
        return [intro, *map(_remedy, result.remedies[:3])]
    if result.remedies_tried:
        return [f"No remedy helped in simulation, of the {result.remedies_tried} that trtkit tried."]
    if wrong is None or result.untried_because is None:
        return []
    if wrong.cause == "quantization":
        advice = "Set the range with --tensor-range, or name the nodes that read it in --keep-float."
    elif math.isinf(wrong.added_error):
        advice = "For an overflow, use --keep-fp32."
    else:
        return []
    return [f"{advice} trtkit has not tried that, since {result.untried_because}."]


def _remedy(remedy: Remedy) -> str:
    figures = {remedy.metric: (remedy.before, remedy.after), "error": remedy.errors}
    reached = ", ".join(f"{name} from {before:.3g} to {after:.3g}" for name, (before, after) in figures.items())
    nodes = f", for {listing(remedy.nodes, 4)}" if "--tensor-range" in remedy.flags else ""
    return f"  {shlex.join(remedy.flags)}  ({reached}{nodes})"


def _cause(wrong: Suspect, result: Comparison) -> str:
    if wrong.cause == "quantization":
        return (
            f"Its Q/DQ pair adds an error of {wrong.added_error:.3g}: the {wrong.format} range is "
            f"{wrong.int8_range:.4g}, and the tensor reaches {wrong.largest_value:.4g}."
        )
    row = next(row for row in result.tensors if row.name == wrong.tensor)
    if row.shapes[0] != row.shapes[1]:
        return f"It is {show(row.shapes[0])} in the reference and {show(row.shapes[1])} in the other."
    if math.isinf(wrong.added_error):
        return (
            f"NaN or infinity starts here (reference / other: NaN {both(row.nan)}, infinite {both(row.inf)}). "
            "In half precision that is an overflow."
        )
    return f"It adds an error of {wrong.added_error:.3g}, and inherits {row.inherited_error or 0:.3g}."
