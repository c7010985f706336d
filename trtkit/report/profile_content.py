"""The lines and tables of a profile, which the terminal, Markdown and HTML each lay out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trtkit.profiler import LayerTime
from trtkit.profiling.join import brief_name
from trtkit.profiling.results import Latency, Layer, LayerChange, Profile, Regression, Setup, share_of
from trtkit.profiling.views import View, groups, precision_of
from trtkit.report.text import number, with_module

NODES_COLUMN = "ONNX nodes or layer"
TEXT_COLUMNS = ("Precision", "Type", "Output", "Note")


@dataclass(frozen=True)
class Row:
    """A table's row. The first column shows the `nodes`, or the `name` if there are none."""

    name: str
    cells: dict[str, str]
    nodes: Sequence[str] = ()


@dataclass(frozen=True)
class PlainTable:
    title: str
    rows: list[Row]
    footer: list[Row] = field(default_factory=list)

    @property
    def columns(self) -> list[str]:
        """The columns that have something in them."""
        return [name for name in self.rows[0].cells if any(row.cells.get(name) for row in self.rows)]


def time_cells(row: LayerTime) -> dict[str, str]:
    return {
        "Calls": number(row.invocations, "d"),
        "Total": number(row.total_ms, ".2f"),
        "Mean": number(row.mean_ms, ".4f"),
        "Median": number(row.median_ms, ".4f"),
        "P95": number(row.p95_ms, ".4f"),
        "Share": number(row.share, ".1%"),
    }


def layer_row(layer: Layer) -> Row:
    precision = precision_of(layer).replace("unknown", "")
    details = {"Precision": precision, "Type": layer.type or "", "Output": next(iter(layer.outputs), "")}
    return Row(layer.name, details | time_cells(layer), [with_module(node, layer.modules) for node in layer.nodes])


def layer_table(profile: Profile, view: View) -> PlainTable:
    """Return the table of the top layers, or of the top groups of them, with the others summed below."""

    def summed(name: str, layers: Sequence[Layer]) -> Row:
        total = sum(layer.total_ms for layer in layers)
        each = total / (profile.iterations or 1)
        cells = {"Layers": str(len(layers)), "Total": f"{total:.2f}", "Per iteration": f"{each:.4f}"}
        return Row(name, cells | {"Share": f"{share_of(layers):.1%}"})

    if not view.group_by:
        shown, rest = view.rows(profile.layers)
        footer = [summed(f"{len(rest)} more", rest)] if rest else []
        footer += [Row("Total", time_cells(profile.total))] if profile.total else []
        return PlainTable(NODES_COLUMN, [*map(layer_row, shown)], footer)
    found = groups(profile.layers, view.group_by, view.depth)
    cut = view.top or len(found)
    rows = [summed(*group) for group in found[:cut]]
    if view.sort == "name":
        rows.sort(key=lambda row: row.name)
    rest = [layer for _, layers in found[cut:] for layer in layers]
    footer = [summed(f"{len(found) - cut} more", rest)] if rest else []
    return PlainTable(view.group_by.capitalize(), rows, [*footer, summed("Total", profile.layers)])


def _change_cells(changes: Sequence[LayerChange]) -> dict[str, str]:
    before, now = sum(change.baseline_ms for change in changes), sum(change.ms for change in changes)
    return {"Baseline": number(before, ".4f"), "Now": number(now, ".4f"), "Change": number(now - before, "+.4f")}


def change_row(change: LayerChange) -> Row:
    name = (change.layers or change.baseline_layers)[0]
    return Row(name, _change_cells([change]) | {"Note": _change_note(change)}, change.nodes)


def change_table(found: Regression, view: View) -> PlainTable:
    cut = view.top or len(found.changes)
    parts = (f"{len(found.changes) - cut} more", found.changes[cut:]), ("Total", found.changes)
    footer = [Row(name, _change_cells(part)) for name, part in parts if part]
    return PlainTable(NODES_COLUMN, [*map(change_row, found.changes[:cut])], footer)


def overview_table(profiles: Sequence[Profile]) -> PlainTable:
    rows = []
    for profile in profiles:
        latency, total = profile.latency, profile.total
        cells = {
            "Precision": (profile.setup and profile.setup.precision) or "",
            "Median ms": f"{latency.median_ms:.4f}" if latency else "",
            "P99 ms": f"{latency.p99_ms:.4f}" if latency else "",
            "Queries/s": f"{latency.queries_per_second:,.1f}" if latency else "",
            "Layers ms": f"{total.median_ms:.4f}" if total else "",
        }
        rows.append(Row(profile.name, cells))
    return PlainTable("Profile", rows)


def summary(profile: Profile) -> dict[str, str]:
    """Return the labelled lines on a profile's setup and latency."""
    return (_setup(profile.setup) if profile.setup else {}) | (_latency(profile.latency) if profile.latency else {})


def _setup(setup: Setup) -> dict[str, str]:
    run = [
        "CUDA graph" if setup.cuda_graph else "no CUDA graph",
        "with transfers" if setup.transfers else "no transfers",
        f"{setup.streams} stream{'s' * (setup.streams != 1)}",
        *[f"profile {setup.profile}"] * bool(setup.profile),
    ]
    return {
        "Engine": ", ".join(str(part) for part in (setup.precision, setup.tensorrt, setup.gpu) if part),
        "Run": ", ".join([*(f"{name}:{shape}" for name, shape in setup.shapes.items()), *run]),
    }


def _latency(latency: Latency) -> dict[str, str]:
    figures = {name: getattr(latency, f"{name}_ms") for name in ("min", "mean", "p90", "p95", "p99")}
    samples = "" if latency.samples_per_second is None else f", {latency.samples_per_second:,.1f} samples/s"
    parts = {name: getattr(latency, f"{name}_ms") for name in ("enqueue", "upload", "compute", "download")}
    return {
        "Latency": f"{latency.median_ms:.4f} ms median of {latency.queries:,}, variation {latency.variation:.1%}",
        "Spread": ", ".join(f"{name} {ms:.4f}" for name, ms in figures.items()) + " ms",
        "Parts": ", ".join(f"{name} {ms:.4f}" for name, ms in parts.items() if ms) + " ms",
        "Throughput": f"{latency.queries_per_second:,.1f} queries/s{samples}",
    }


def layers_caption(profile: Profile) -> str:
    return f"Layer times in ms, from {profile.iterations:,} iterations with the profiler, which adds time."


def verdict(found: Regression) -> str:
    what = "Median latency" if found.basis == "latency" else "The sum of layer times"
    text = f"{what} is {found.ms:.4f} ms against {found.baseline_ms:.4f} ms in {found.baseline}: {found.slowdown:+.1f}%"
    if found.least_slowdown is not None:
        text += f" (noise allows {found.least_slowdown:+.1f}% to {found.most_slowdown:+.1f}%)"
    if found.verdict:
        text += f". Gate of {found.max_slowdown:g}%: {found.verdict}"
    if found.mismatches:
        text += f". They were not measured alike: {'; '.join(found.mismatches)}"
    return text + "."


def _change_note(change: LayerChange) -> str:
    """Describe a change, as in `FP16 to INT8, 3 layers to 1`."""
    old, new = len(change.baseline_layers), len(change.layers)
    if not old or not new:
        return "added" if new else "removed"
    notes = [f"{old} layer{'s' * (old > 1)} to {new}"] if old != new else []
    if change.baseline_precision and change.precision and change.baseline_precision != change.precision:
        notes.insert(0, f"{change.baseline_precision} to {change.precision}")
    return ", ".join(notes)


def label(nodes: Sequence[str], name: str, width: int) -> str:
    """Return as many of a layer's nodes as fit, or its name if it has none. Later ones drop the first's folders."""
    if not nodes:
        return shorten(brief_name(name), width)
    folders = nodes[0].split("/")[:-1]
    prefixes = ["/".join(folders[:count]) + "/" for count in range(len(folders), 1, -1)]
    text, shown = nodes[0], 1
    for node in nodes[1:]:
        brief = next((node.removeprefix(prefix) for prefix in prefixes if node.startswith(prefix)), node)
        if len(f"{text}, {brief}{_more(len(nodes) - shown - 1)}") > width:
            break
        text, shown = f"{text}, {brief}", shown + 1
    more = _more(len(nodes) - shown)
    return shorten(text, width - len(more)) + more


def _more(count: int) -> str:
    return f" +{count}" if count else ""


def shorten(text: str, width: int) -> str:
    """Cut the middle out of a text that is too long, since names differ at both ends."""
    if len(text) <= width:
        return text
    keep = max(width - 2, 2)
    return f"{text[: keep // 3]}..{text[keep // 3 - keep :]}"
