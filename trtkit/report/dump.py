"""What `dump-tensors` wrote."""

from rich.console import Console

from trtkit.core.names import listing
from trtkit.core.shapes import show
from trtkit.data.tensor_files.summary import SUMMARY, DumpedTensor
from trtkit.debugging.dumping.api import Dump
from trtkit.debugging.dumping.like import Reproduction
from trtkit.debugging.dumping.selection import RESCALED
from trtkit.report.text import print_prose, print_rows


def show_dump(console: Console, dump: Dump) -> None:
    headings = ("Type", "Shape", "Min", "Max", "Mean", "Std", "NaN", "Inf", "Zero", "Tensor")
    broken = next((tensor for tensor in dump.tensors if tensor.statistics.nan or tensor.statistics.inf), None)
    print_rows(console, headings, ((_row(tensor), "bold red" if tensor is broken else None) for tensor in dump.tensors))
    how = "onnxruntime" if dump.runtime == "onnxruntime" else "TensorRT"
    how += "" if dump.precision is None else f", {dump.precision}"
    how += " simulated" if dump.runtime == "onnxruntime" and dump.precision != "FP32" else ""
    written = dump.folder if any(tensor.files for tensor in dump.tensors) else dump.folder / SUMMARY
    lines = [
        f"{len(dump.tensors):,} tensors of {dump.source} ({how}) are in {written}.",
        f"Data: {dump.data}",
        f"Run once, on {listing(dump.samples, 3)}.",
    ]
    if rescaled := sum(tensor.name.endswith(RESCALED) for tensor in dump.tensors):
        lines.append(
            f"Rescaled by quantization: {rescaled:,} tensors, whose values are not meant to match the model's."
        )
    for reason in dict.fromkeys(dump.skipped.values()):
        names = [name for name, why in dump.skipped.items() if why == reason]
        lines.append(f"Not dumped ({reason}): {listing(names, 5)}.")
    if dump.changes_fusion:
        lines.append(
            "Marking a tensor prevents its fusion, so a debug engine may compute differently from the real one."
        )
    if dump.like:
        lines.append(_verdict(dump.like))
    console.print()
    for line in lines:
        print_prose(console, line)
    if broken:
        counts = f"{broken.statistics.nan:,} NaN and {broken.statistics.inf:,} infinite values"
        print_prose(console, f"First non-finite tensor: {broken.name}, with {counts}.", "bold red")
    else:
        console.print("Every value is finite.")


def _row(tensor: DumpedTensor) -> list[str]:
    found = tensor.statistics
    numbers = (f"{value:.4g}" for value in (found.min, found.max, found.avg, found.std))
    return [tensor.type, show(tensor.shape), *numbers, *map(str, (found.nan, found.inf, found.zero)), tensor.name]


def _verdict(like: Reproduction) -> str:
    theirs = f"{like.engine_error:.3g}" + ("" if like.same_data else " in its record, on other samples,")
    figures = f"its output error is {theirs} and this dump's is {like.dump_error:.3g}"
    if like.shows is None:
        return f"{like.engine} has no fault to show on this data: {figures}."
    if like.shows:
        return f"The fault of {like.engine} still shows: {figures}."
    return f"The fault of {like.engine} does not show: {figures}. Mark fewer tensors, or try --debug-unfused."
