"""What `build` and `quantize` print."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from trtkit.builder import BuildResult, QuantizeResult
from trtkit.core.ends import Ends
from trtkit.core.names import listing
from trtkit.core.record import Record
from trtkit.core.results import Accuracy, FormatSummary, Gate, Split, summaries_of
from trtkit.core.shapes import ShapeRange, show
from trtkit.evaluation.gates import where_checked
from trtkit.report.scores import describe, describe_held, figure_cells
from trtkit.report.text import print_line, print_wrapped, size, with_module
from trtkit.spec.data import Preprocess, as_options

Rows = Iterator[tuple[str, str]]

MOST_REASONS = 6  # rows of each kind, so that the result stays on one screen


def show_build(console: Console, result: BuildResult) -> None:
    print_line(console, headline(result), "bold")
    show_record(console, result.record)


def headline(result: BuildResult) -> str:
    return f"{'Up to date:' if result.reused else 'Built'} {result.engine} ({size(result.engine.stat().st_size)})"


def show_builds(console: Console, results: Mapping[str, BuildResult]) -> None:
    for index, (name, result) in enumerate(results.items()):
        if index:
            console.print()
        console.print(f"[{name}]", style="bold")
        show_build(console, result)


def show_record(console: Console, record: Record) -> None:
    _print_rows(console, record_rows(record))


def record_rows(record: Record) -> list[tuple[str, str]]:
    rows = [("For", str(record.target))]
    for index, profile in enumerate(record.profiles):
        shapes = "  ".join(f"{name}:{ranges}" for name, ranges in profile.items())
        rows.append((f"Profile {index}" if len(record.profiles) > 1 else "Shapes", shapes))
    rows += _end_rows(record.ends)
    rows += _precision_rows(record)
    rows.append(("Latency", _latency(record)))
    if record.plugins:
        rows.append(("Plugins", listing(record.plugins)))
    if record.debug_tensors:
        rows.append(("Debug", f"{listing(record.debug_tensors, 3)}; marking changes fusion, and so speed"))
    return rows


def _end_rows(ends: Ends) -> Rows:
    if front := ends.front:
        way = "normalized"
        if front.frames and front.size:
            way = f"{ShapeRange(*front.frames)} (height x width), fitted to {show(front.size)}"
        given = Preprocess(**front.preprocessing)
        options = as_options(replace(given, preset=given.preset or "yolo", layout=None))
        yield "Frames", f"uint8 {front.order.upper()}, {way} as by {options}"
    if back := ends.back:
        most = back.max_detections
        what = f"at most {most} boxes from a score of {back.confidence:g}" if back.candidates else f"the best {most}"
        what += "" if back.overlap is None else f", after NMS at an overlap of {back.overlap:g}"
        yield "Answers", f"{', '.join(back.outputs)}: {what if most else 'of unit length'}"


def _latency(record: Record) -> str:
    if (latency := record.latency) is None:
        return "not timed; `trtkit profile` times the engine on a GPU that runs it"
    shapes = " ".join(f"{name}:{shape}" for name, shape in latency.shapes.items())
    return f"{latency.median_ms:.4g} ms on {latency.gpu} at {shapes}, without transfers"


def show_quantize(console: Console, result: QuantizeResult) -> None:
    print_line(console, f"Wrote {result.model}", "bold")
    _print_rows(console, [*_end_rows(result.ends), *_precision_rows(result)])


def _print_rows(console: Console, rows: list[tuple[str, str]]) -> None:
    for label, text in rows:
        print_wrapped(console, f"  {label:<10} ", text.split(" "))


def _precision_rows(result: Record | QuantizeResult) -> Rows:
    yield "Precision", result.precision + (" (timing only: calibrated on random data)" if result.timing_only else "")
    if result.gate:
        yield from _gate_rows(result.gate)
    if result.data:
        yield "Data", result.data
    if result.rewrites:
        yield "Rewritten", ", ".join(f"{kind}: {count}" for kind, count in result.rewrites.items())
    if summaries := summaries_of(result):
        yield from _quantized_rows(summaries, result.modules)
        if not result.gate and (worst := _with_modules(next(iter(summaries.values())).worst_layers, result.modules)):
            yield "Worst", listing(f"{name} (error {error:.3g} alone)" for name, error in worst.items())
    if result.sparsity:
        yield "Sparsity", f"{result.sparsity.layers} of {result.sparsity.total} layers have the 2:4 pattern"
    yield from _by_reason("FP32", _with_modules(result.fp32_nodes, result.modules))
    if result.accuracy:
        yield from _accuracy_rows(
            result.accuracy, calibrated=any(each.source != "the weights" for each in summaries.values())
        )
        yield from _metric_rows(result.accuracy, result.gate)


def _gate_rows(gate: Gate) -> Rows:
    figure = gate.nearest and f": {gate.nearest.name} is {gate.nearest.value:.3g}, of {gate.nearest.most:.3g} allowed"
    yield "Gate", f"{'the default' if gate.default else 'yours'} is met{figure or ''}"


def _quantized_rows(summaries: Mapping[str, FormatSummary], modules: Mapping[str, str]) -> Rows:
    for name, each in summaries.items():
        if each.share is not None:
            layers = f"{each.layers} layer{'' if each.layers == 1 else 's'}, {each.share:.1%} of the multiply-adds"
            blocks = f", and {each.attention} attention block{'' if each.attention == 1 else 's'}"
            yield name.upper(), layers + (blocks if each.attention else "")
        if each.engine_share is not None:
            yield "Kernels", _kernels(each.engine_share, each.unknown_share or 0)
    first, *others = summaries.values()  # the formats were calibrated together
    samples = f"{first.samples} samples of " if first.samples and first.source != "cache" else ""
    repairs = f", with {listing(first.repairs)}" if first.repairs else ""
    method = "" if first.method in ("cache", "given") else f"{first.method}, "
    yield "Rounding" if summaries.keys() == {"int4"} else "Ranges", f"{method}from {samples}{first.source}{repairs}"
    label = "Float" if others else f"Not {next(iter(summaries)).upper()}"
    yield from _by_reason(label, _with_modules(first.float_nodes, modules))


def _with_modules(by_node: Mapping[str, Any], modules: Mapping[str, str]) -> dict[str, Any]:
    return {with_module(name, modules): each for name, each in by_node.items()}


def _kernels(shown: float, unknown: float) -> str:
    if unknown and not shown:
        return f"unknown for {unknown:.1%} of the multiply-adds: TensorRT does not show which of them it runs in INT8"
    hidden = f"; unknown for another {unknown:.1%}, whose kernels it does not show" if unknown else ""
    return f"TensorRT runs {shown:.1%} of the multiply-adds in INT8{hidden}"


def _by_reason(label: str, nodes: Mapping[str, str]) -> Rows:
    grouped = defaultdict(list)
    for name, reason in nodes.items():
        grouped[reason].append(name)
    for reason, names in list(grouped.items())[:MOST_REASONS]:
        yield label, f"{listing(names, 4)}: {reason}"
    if len(grouped) > MOST_REASONS:
        yield label, "and more, which --json lists"


def _other_uses(used_for: Split, calibrated: bool) -> str:
    """Say what else the samples of a check were used for. Where nothing was `calibrated`, that goes without saying."""
    held_out = Split.CALIBRATION not in used_for
    words = ", none used in calibration" if calibrated and held_out else ""
    if Split.SELECTION in used_for:
        return f"{words}, which helped to choose the float layers"
    return ", which may have calibrated it" if calibrated and not held_out else words


def _accuracy_rows(accuracy: Accuracy, calibrated: bool) -> Rows:
    samples = (
        f"{accuracy.samples} {'synthetic ' * accuracy.synthetic}samples{_other_uses(accuracy.used_for, calibrated)}"
    )
    yield "Check", f"{where_checked(accuracy)}, {samples}" + (": COLLAPSED" if accuracy.collapsed else "")
    if accuracy.convention:
        others = "; ".join(f"{each.error:.3g} under {each.convention}" for each in accuracy.others)
        yield "", f"under {accuracy.convention}" + (f", the worst. The error is {others}" if others else "")
    if len(accuracy.shapes) > (accuracy.ran_on == "engine"):
        yield "", f"{'at' if accuracy.ran_on == 'engine' else 'and at'} {listing(accuracy.shapes, 4)}"
    for output in accuracy.outputs:
        text = f"{output.name}: error {output.error:.3g}"
        if output.worst_channel_error is not None:
            text += f", worst channel {output.worst_channel} at {output.worst_channel_error:.3g}"
        yield "", text + (f", {output.lost_channels} channels lost" if output.lost_channels else "")
    if accuracy.agreement is not None:
        yield "", f"{accuracy.agreement_kind} agreement {accuracy.agreement:.1%}"
    if held := describe_held(accuracy.tasks):
        yield "", held
    for task in accuracy.tasks:
        yield "Task", describe(task)


def _metric_rows(accuracy: Accuracy, gate: Gate | None) -> Rows:
    """Yield the tasks' figures. Those that the default gate has a stand-in for would only show the samples' luck."""
    stood_in = gate and gate.default and all(task.stand_ins and not task.labelled for task in accuracy.tasks)
    for name, figure in () if stood_in else accuracy.metrics.items():
        value, reference, _, interval = figure_cells(figure)
        if name.rpartition(":")[2] != "error":  # which stands above
            against = f" against {reference}; the change's" if reference else "; its"
            yield "", f"{name} {value}" + (f"{against} 95% interval is {interval}" if interval else "")
