"""Profiles as one self-contained HTML page."""

from collections.abc import Iterator, Sequence

from trtkit.profiler import LayerTime
from trtkit.profiling.latency import cautions
from trtkit.profiling.results import Layer, Profile, Regression
from trtkit.profiling.views import View, groups, precision_of
from trtkit.report.page import Html, asset, cell, facts, number, page, table, tag
from trtkit.report.profile_text import change_name, change_note, label, layers_caption, summary, verdict

CHART_ROWS = 15
_HEADINGS = (
    "#",
    "ONNX nodes or layer",
    "Precision",
    "Type",
    "Output",
    "Calls",
    "Total",
    "Mean",
    "Median",
    "P95",
    "Share",
)


def to_html(profiles: Sequence[Profile], view: View) -> str:
    body: list[Html] = []
    for profile in profiles:
        body += [tag("h2", profile.name)] * (len(profiles) > 1) + list(_section(profile, view))
    return page(f"Profile of {', '.join(profile.name for profile in profiles)}", *body, style=asset("profile.css"))


def _section(profile: Profile, view: View) -> Iterator[Html]:
    found = profile.regression
    if found:
        yield tag("p", tag("b", verdict(found)), class_={None: None, "passed": "good"}.get(found.verdict, "bad"))
    yield facts(summary(profile))
    warnings = (tag("li", text, class_="bad") for text in cautions(profile))
    yield tag("ul", *warnings, *(tag("li", text) for text in profile.findings))
    if profile.layers:
        yield _charts(profile, view)
    if found and found.changes:
        yield tag("h3", "Changes from the baseline, in ms for one iteration")
        yield _changes(found)
    if profile.layers and profile.total:
        yield tag("h3", "Layers")
        yield tag("p", layers_caption(profile), " Click a heading to sort, or a layer for its detail.", class_="faint")
        places = {id(layer): place for place, layer in enumerate(profile.layers, 1)}
        rows = (_row(places[id(layer)], layer) for layer in View(view.sort, top=0).rows(profile.layers)[0])
        total = [cell(), cell("Total"), cell(), cell(), cell(), *_times(profile.total)]
        yield table(_HEADINGS, rows, total, class_="layers")


def _charts(profile: Profile, view: View) -> Html:
    def grouped(by: str, limit: int) -> Html:
        found = groups(profile.layers, by, view.depth)[:limit]
        bars = [(group.name, group.name, group.share, group.name if by == "precision" else "") for group in found]
        return _chart(f"Time by {by}", bars)

    costliest = View(top=CHART_ROWS).rows(profile.layers)[0]
    bars = [(label(layer.nodes, layer.name, 52), layer.name, layer.share, precision_of(layer)) for layer in costliest]
    side = tag("div", grouped("precision", CHART_ROWS), grouped("type" if view.group_by == "type" else "module", 9))
    return tag("div", _chart("Time by layer, coloured by precision", bars), side, class_="charts")


def _chart(title: str, bars: Sequence[tuple[str, str, float, str]]) -> Html:
    """Return a bar chart. Each bar has a label, a longer one for hovering, a share and a precision."""
    largest = max(share for _, _, share, _ in bars) or 1
    parts = []
    for text, hover, share, precision in bars:
        bar = tag("div", class_="bar", data_precision=precision, style=f"width: {100 * share / largest:.1f}%")
        parts += [tag("span", text, title=hover), tag("div", bar), tag("span", f"{share:.1%}", class_="number")]
    return tag("figure", tag("h3", title), tag("div", *parts, class_="chart"))


def _named(nodes: Sequence[str], name: str, details: dict[str, str | None]) -> Html:
    lines = (tag("div", tag("b", f"{key}: "), value) for key, value in details.items() if value)
    return cell(tag("details", tag("summary", label(nodes, name, 90)), *lines), class_="name")


def _times(row: LayerTime) -> list[Html]:
    times = (number(ms, ".4f") for ms in (row.mean_ms, row.median_ms, row.p95_ms))
    return [number(row.invocations, "d"), number(row.total_ms, ".2f"), *times, number(row.share, ".1%")]


def _row(place: int, layer: Layer) -> list[Html]:
    details = {
        "Layer": layer.name,
        "Nodes": ", ".join(layer.nodes),
        "Inputs": ", ".join(layer.inputs),
        "Outputs": ", ".join(layer.outputs),
        "Tactic": layer.tactic,
        "Kept at this precision": layer.reason,
    }
    precision = cell(tag("span", class_="dot", data_precision=precision_of(layer)), precision_of(layer))
    output = cell(next(iter(layer.outputs), ""))
    named = _named(layer.nodes, layer.name, details)
    return [number(place, "d"), named, precision, cell(layer.type), output, *_times(layer)]


def _changes(found: Regression) -> Html:
    rows = []
    for change in found.changes:
        details: dict[str, str | None] = {
            "Baseline": ", ".join(change.baseline_layers),
            "Now": ", ".join(change.layers),
        }
        times = (
            number(change.baseline_ms, ".4f"),
            number(change.ms, ".4f"),
            number(change.ms - change.baseline_ms, "+.4f"),
        )
        rows.append([_named(change.nodes, change_name(change), details), *times, cell(change_note(change))])
    return table(("ONNX nodes or layer", "Baseline", "Now", "Change", "Note"), rows, class_="changes")
