"""Profiles as one self-contained HTML page."""

from collections.abc import Iterator, Mapping, Sequence

from trtkit.profiling.latency import cautions
from trtkit.profiling.results import Layer, LayerChange, Profile, share_of
from trtkit.profiling.views import View, groups, precision_of
from trtkit.report.page import Html, asset, cell, facts, page, table, tag
from trtkit.report.profile_content import (
    NODES_COLUMN,
    Row,
    change_row,
    label,
    layer_row,
    layers_caption,
    summary,
    time_cells,
    verdict,
)
from trtkit.report.text import number

CHART_ROWS = 15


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
        changes = [*map(_change, found.changes)]
        yield table([*changes[0]], (row.values() for row in changes), class_="changes")
    if profile.layers and profile.total:
        yield tag("h3", "Layers")
        yield tag("p", layers_caption(profile), " Click a heading to sort, or a layer for its detail.", class_="faint")
        places = {id(layer): place for place, layer in enumerate(profile.layers, 1)}
        rows = [_layer(places[id(layer)], layer) for layer in View(view.sort, top=0).rows(profile.layers)[0]]
        total = dict.fromkeys(rows[0], "") | {NODES_COLUMN: "Total"} | time_cells(profile.total)
        yield table([*total], (row.values() for row in rows), total.values(), class_="layers")


def _charts(profile: Profile, view: View) -> Html:
    def grouped(by: str, limit: int) -> Html:
        found = groups(profile.layers, by, view.depth)[:limit]
        bars = [(name, name, share_of(layers), name if by == "precision" else "") for name, layers in found]
        return _chart(f"Time by {by}", bars)

    costliest = View(top=CHART_ROWS).rows(profile.layers)[0]
    bars = [
        (label(layer_row(layer).nodes, layer.name, 52), layer.name, layer.share, precision_of(layer))
        for layer in costliest
    ]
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


def _cells(row: Row, details: Mapping[str, str | None]) -> dict[str, str]:
    """Return a row's cells by heading. The first opens to show the `details`."""
    lines = (tag("div", tag("b", f"{key}: "), value) for key, value in details.items() if value)
    named = cell(tag("details", tag("summary", label(row.nodes, row.name, 90)), *lines), class_="name")
    return {NODES_COLUMN: named, **row.cells}


def _layer(place: int, layer: Layer) -> dict[str, str]:
    details = {
        "Layer": layer.name,
        "Nodes": ", ".join(layer_row(layer).nodes),
        "Inputs": ", ".join(layer.inputs),
        "Outputs": ", ".join(layer.outputs),
        "Tactic": layer.tactic,
        "Kept at this precision": layer.reason,
    }
    precision = cell(tag("span", class_="dot", data_precision=precision_of(layer)), precision_of(layer))
    return {"#": number(place, "d"), **_cells(layer_row(layer), details), "Precision": precision}


def _change(change: LayerChange) -> dict[str, str]:
    return _cells(change_row(change), {"Baseline": ", ".join(change.baseline_layers), "Now": ", ".join(change.layers)})
