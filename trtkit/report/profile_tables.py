"""A profile's tables as plain cells, which the terminal and Markdown each lay out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from trtkit.profiler import LayerTime
from trtkit.profiling.results import Profile, Regression
from trtkit.profiling.views import View, groups, precision_of
from trtkit.report.profile_text import change_name, change_note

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


def _times(row: LayerTime) -> dict[str, str]:
    return {
        "Calls": str(row.invocations),
        "Total": f"{row.total_ms:.2f}",
        "Mean": f"{row.mean_ms:.4f}",
        "Median": f"{row.median_ms:.4f}",
        "P95": "" if row.p95_ms is None else f"{row.p95_ms:.4f}",
        "Share": f"{row.share:.1%}",
    }


def layer_table(profile: Profile, view: View) -> PlainTable:
    if view.group_by:
        return _group_table(profile, view, view.group_by)
    shown, rest = view.rows(profile.layers)
    rows = []
    for layer in shown:
        precision = precision_of(layer).replace("unknown", "")
        details = {"Precision": precision, "Type": layer.type or "", "Output": next(iter(layer.outputs), "")}
        rows.append(Row(layer.name, details | _times(layer), layer.nodes))
    others = {"Total": f"{sum(row.total_ms for row in rest):.2f}", "Share": f"{sum(row.share for row in rest):.1%}"}
    footer = [Row(f"{len(rest)} more", others)] if rest else []
    footer += [Row("Total", _times(profile.total))] if profile.total else []
    return PlainTable("ONNX nodes or layer", rows, footer)


def _group_table(profile: Profile, view: View, by: str) -> PlainTable:
    found = groups(profile.layers, by, view.depth)
    cut = view.top or len(found)

    def row(name: str, start: int, stop: int) -> Row:
        part = found[start:stop]
        total = sum(group.total_ms for group in part)
        cells = {"Layers": str(sum(group.layers for group in part)), "Total": f"{total:.2f}"}
        cells |= {"Per iteration": f"{total / profile.iterations:.4f}"}
        return Row(name, cells | {"Share": f"{sum(group.share for group in part):.1%}"})

    rows = [row(group.name, index, index + 1) for index, group in enumerate(found[:cut])]
    if view.sort == "name":
        rows.sort(key=lambda row: row.name)
    rest = [row(f"{len(found) - cut} more", cut, len(found))] if len(found) > cut else []
    return PlainTable(by.capitalize(), rows, [*rest, row("Total", 0, len(found))])


def change_table(found: Regression, view: View) -> PlainTable:
    def cells(before: float, now: float) -> dict[str, str]:
        return {"Baseline": f"{before:.4f}", "Now": f"{now:.4f}", "Change": f"{now - before:+.4f}"}

    cut = view.top or len(found.changes)
    rows = [
        Row(change_name(change), cells(change.baseline_ms, change.ms) | {"Note": change_note(change)}, change.nodes)
        for change in found.changes[:cut]
    ]
    footer = [
        Row(name, cells(sum(change.baseline_ms for change in part), sum(change.ms for change in part)))
        for name, part in ((f"{len(found.changes) - cut} more", found.changes[cut:]), ("Total", found.changes))
        if part
    ]
    return PlainTable("ONNX nodes or layer", rows, footer)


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
