"""What `build` and `quantize` print."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from rich.console import Console

from trtkit.builder import BuildResult, QuantizeResult
from trtkit.core.ends import Ends
from trtkit.core.errors import GateError
from trtkit.core.names import listing
from trtkit.core.record import Record
from trtkit.core.results import Accuracy, FormatSummary, Gate, OutputError, Split, summaries_of
from trtkit.core.shapes import ShapeRange, show
from trtkit.evaluation.gates import where_checked
from trtkit.report.markdown import escaped, table
from trtkit.report.scores import describe, describe_held, figure_cells
from trtkit.report.text import print_line, print_wrapped, size, with_module
from trtkit.spec.data import Preprocess, as_options

Rows = Iterator[tuple[str, str]]

MOST_ROWS = 4  # of each kind, so that the result stays on one screen
MOST_NAMES = 3  # in a row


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


def builds_markdown(results: Mapping[str, BuildResult], missed: GateError | None) -> str:
    """Return the builds as Markdown, for a CI job's summary."""
    blocks = []
    for name, result in results.items():
        blocks += [f"## {escaped(name)}", escaped(headline(result)), table(("", "Engine"), record_rows(result.record))]
    if missed:
        blocks += ["## A gate was missed", escaped(str(missed).replace("\n", " "))]
    return "\n\n".join(blocks) + "\n"


def show_record(console: Console, record: Record) -> None:
    _print_rows(console, record_rows(record))


def record_rows(record: Record) -> list[tuple[str, str]]:
    """Return the verdict first, then what the engine takes and gives, then how it was checked and made."""
    rows = [*_verdict_rows(record), ("Latency", _latency(record)), ("For", str(record.target))]
    for index, profile in enumerate(record.profiles):
        shapes = [f"{name}:{ranges}" for name, ranges in profile.items()]
        rows.append((f"Profile {index}" if len(record.profiles) > 1 else "Shapes", listing(shapes)))
    rows += _end_rows(record.ends)
    rows += _detail_rows(record)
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
        return "not timed"
    shapes = listing((f"{name}:{shape}" for name, shape in latency.shapes.items()), MOST_NAMES)
    return f"{latency.median_ms:.4g} ms on {latency.gpu} at {shapes}, without transfers"


def show_quantize(console: Console, result: QuantizeResult) -> None:
    print_line(console, f"Wrote {result.model}", "bold")
    _print_rows(console, [*_verdict_rows(result), *_end_rows(result.ends), *_detail_rows(result)])


def _print_rows(console: Console, rows: list[tuple[str, str]]) -> None:
    for label, text in rows:
        print_wrapped(console, f"  {label:<10} ", text.split(" "))


def _verdict_rows(result: Record | QuantizeResult) -> Rows:
    yield "Precision", result.precision + (" (timing only: calibrated on random data)" if result.timing_only else "")
    if gate := result.gate:
        figure = (limit := gate.nearest) and f": {limit.name} is {limit.value:.3g}, of {limit.most:.3g} allowed"
        yield "Gate", f"{'the default' if gate.default else 'yours'} is met{figure or ''}"


def _detail_rows(result: Record | QuantizeResult) -> Rows:
    summaries = summaries_of(result)
    if result.data:
        yield "Data", result.data
    if result.accuracy:
        yield from _accuracy_rows(
            result.accuracy, calibrated=any(each.source != "the weights" for each in summaries.values())
        )
        yield from _at_most(_metric_rows(result.accuracy, result.gate), 2 * MOST_ROWS)
    if summaries:
        yield from _quantized_rows(summaries, result.modules)
        if not result.gate and (worst := _with_modules(next(iter(summaries.values())).worst_layers, result.modules)):
            yield "Worst", listing((f"{name} (error {error:.3g} alone)" for name, error in worst.items()), MOST_NAMES)
    if result.sparsity:
        yield "Sparsity", f"{result.sparsity.layers} of {result.sparsity.total} layers have the 2:4 pattern"
    yield from _by_reason("FP32", _with_modules(result.fp32_nodes, result.modules))
    if result.rewrites:
        yield "Rewritten", ", ".join(f"{kind}: {count}" for kind, count in result.rewrites.items())


def _at_most(rows: Iterable[tuple[str, str]], most: int = MOST_ROWS) -> Rows:
    """Yield the first rows and a count of the rest, unless that count would stand for a single row."""
    every = list(rows)
    if len(every) > most + 1:
        every[most:] = [("", f"and {len(every) - most} more, which --json lists")]
    yield from every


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
    largest_first = sorted(grouped.items(), key=lambda group: -len(group[1]))
    yield from _at_most((label, f"{listing(names, MOST_NAMES)}: {reason}") for reason, names in largest_first)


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
    worst_first = sorted(accuracy.outputs, key=lambda output: (-output.lost_channels, -output.error))
    yield from _at_most(("", _output_error(output)) for output in worst_first)
    if accuracy.agreement is not None:
        yield "", f"{accuracy.agreement_kind} agreement {accuracy.agreement:.1%}"
    if held := describe_held(accuracy.tasks):
        yield "", held
    yield from _at_most(("Task", describe(task)) for task in accuracy.tasks)


def _output_error(output: OutputError) -> str:
    text = f"{output.name}: error {output.error:.3g}"
    if output.worst_channel_error is not None:
        text += f", worst channel {output.worst_channel} at {output.worst_channel_error:.3g}"
    return text + (f", {output.lost_channels} channels lost" if output.lost_channels else "")


def _metric_rows(accuracy: Accuracy, gate: Gate | None) -> Rows:
    """Yield the tasks' figures. Those that the default gate has a stand-in for would only show the samples' luck."""
    cells = {name: figure_cells(each) for name, each in accuracy.metrics.items() if name.rpartition(":")[2] != "error"}
    if gate and gate.default and not any(task.labelled or task.kind == "metric" for task in accuracy.tasks):
        if cells and not all(task.stand_ins for task in accuracy.tasks):
            yield "", ", ".join(f"{name} {value}" for name, (value, *_) in cells.items())
        return
    for name, (value, reference, _, interval) in cells.items():
        against = f" against {reference}; the change's" if reference else "; its"
        yield "", f"{name} {value}" + (f"{against} 95% interval is {interval}" if interval else "")
