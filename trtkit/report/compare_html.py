"""A comparison as one HTML page: the error along the graph, and histograms of the worst tensors."""

import math
from collections.abc import Iterator
from itertools import groupby

from trtkit.core.shapes import show
from trtkit.debugging.comparison.results import Comparison, Histograms, TensorDifference
from trtkit.report.compare import both, errors_of, facts_of, is_remedy, name_of, source_of, tensor_of, verdict
from trtkit.report.page import Html, cell, facts, page, prose, svg, table, tag
from trtkit.report.text import number

_STYLE = """
svg { width: 100%; height: auto; }
svg text { fill: var(--faint); font-size: 12px; }
.rule { stroke: var(--line); }
.gate { stroke: var(--bad); stroke-dasharray: 6 4; }
.first { color: var(--accent); }
.second { color: #d1720b; }
.curve { fill: none; stroke: currentColor; stroke-width: 1.5; }
.area { fill: currentColor; fill-opacity: 0.25; stroke: currentColor; }
.solid { fill: currentColor; }
.spot { fill: transparent; }
.spot:hover { fill: var(--faint); fill-opacity: 0.3; }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 480px), 1fr)); gap: 0 32px; }
"""
_WIDTH, _HEIGHT, _LEFT, _TOP = 1200, 280, 50, 20
_BOTTOM = _TOP + _HEIGHT


def comparison_page(result: Comparison) -> str:
    """Return a page that needs no other file."""
    return page("Tensor comparison", *_body(result), style=_STYLE)


def _body(result: Comparison) -> Iterator[Html]:
    headline, *details = verdict(result)
    yield tag("h2", prose(headline), class_="bad" if result.first_wrong else None)
    for remedies, lines in groupby(details, is_remedy):
        if remedies:
            yield from (tag("pre", line.strip()) for line in lines)
        else:
            yield tag("p", prose(" ".join(lines)))
    yield facts(facts_of(result))
    yield tag("h2", "Error along the graph")
    yield _legend("Relative error of each tensor", "Error that its node or its Q/DQ pair adds")
    yield svg(_plot(result), _WIDTH + 16, _BOTTOM + 24, "Error along the graph")
    if result.suspects:
        yield tag("h2", "The largest sources of error")
        rows = (
            [cell(tensor_of(each, result), class_="name"), source_of(each), *errors_of(each)]
            for each in result.suspects
        )
        yield table(("Tensor", "Source", "Adds", "At the outputs"), rows)
    if result._histograms:
        yield tag("h2", "Values of the worst tensors, with counts on a log scale")
        yield _legend("Reference", "Other")
        yield tag("div", *map(_histogram, result._histograms), class_="figures")
    yield tag("h2", "Every tensor")
    headings = ("#", "Tensor", "Op", "Shape", "Error", "Inherited", "Added", "Largest", "Cosine", "Worst channel")
    wrong = result.first_wrong.tensor if result.first_wrong else None
    cells = (_row(index, row, row.name == wrong) for index, row in enumerate(result.tensors, 1))
    yield table((*headings, "Its error", "NaN", "Inf"), cells)


def _legend(first: str, second: str) -> Html:
    square = "\N{BLACK SQUARE} "
    return tag(
        "p", tag("span", square, class_="first"), first, " \N{EM SPACE}", tag("span", square, class_="second"), second
    )


def _row(index: int, row: TensorDifference, wrong: bool) -> list[object]:
    return [
        number(index, "d"),
        cell(name_of(row), class_="name bad" if wrong else "name", title=row.node),
        row.op_type,
        " / ".join(dict.fromkeys(map(show, row.shapes))),
        *(number(value, ".3g") for value in (row.error, row.inherited_error, row.added_error, row.largest_difference)),
        number(row.cosine, ".5f"),
        number(row.worst_channel, "d"),
        number(row.worst_channel_error, ".3g"),
        *map(both, (row.nan, row.inf)),
    ]


def _plot(result: Comparison) -> Iterator[Html]:
    """Plot the errors on a log scale. Zero lies on the bottom line, and NaN or infinity on one above the top."""
    rows = result.tensors
    added = {row.name: row.added_error or 0.0 for row in rows}
    for suspect in result.suspects:
        added[suspect.tensor] = max(added.get(suspect.tensor, 0.0), suspect.added_error)
    values = (*(row.error for row in rows), *added.values(), result.max_error or 0)
    powers = [math.log10(value) for value in values if 0 < value < math.inf] or [0.0]
    high = math.floor(max(powers)) + 1
    low = max(math.ceil(min(powers)) - 2, high - 9)
    top = high + math.isinf(result.error)
    step = (_WIDTH - _LEFT) / len(rows)

    def level(power: float) -> float:
        return round(_BOTTOM - _HEIGHT * (min(max(power, low), top) - low) / (top - low), 1)

    def height(value: float) -> float:
        return level(math.log10(value) if value else low)

    for power in range(low, top + 1):
        label = "NaN/inf" if power > high else f"\N{LESS-THAN OR EQUAL TO}1e{power}" if power == low else f"1e{power}"
        yield tag("line", x1=_LEFT, x2=_WIDTH, y1=level(power), y2=level(power), class_="rule")
        yield tag("text", label, x=_LEFT - 4, y=level(power) + 4, text_anchor="end")
    middles = [round(_LEFT + step * (index + 0.5), 1) for index in range(len(rows))]
    width = round(min(max(step * 0.7, 1), 24), 1)
    for x, row in zip(middles, rows, strict=True):
        if (y := height(added[row.name])) < _BOTTOM:
            left, tall = round(x - width / 2, 1), round(_BOTTOM - y, 1)
            yield tag("rect", x=left, y=y, width=width, height=tall, class_="second solid")
    points = " ".join(f"{x},{height(row.error)}" for x, row in zip(middles, rows, strict=True))
    yield tag("polyline", points=points, class_="first curve")
    if result.max_error:
        y = height(result.max_error)
        yield tag("line", x1=_LEFT, x2=_WIDTH, y1=y, y2=y, class_="gate")
    for index, (x, row) in enumerate(zip(middles, rows, strict=True)):
        if len(rows) <= 60:
            yield tag("circle", cx=x, cy=height(row.error), r=3, class_="first solid")
        if result.first_wrong and row.name == result.first_wrong.tensor:
            yield tag("circle", cx=x, cy=height(added[row.name]), r=7, class_="bad curve")
        if index % math.ceil(len(rows) / 12) == 0:
            yield tag("text", index + 1, x=x, y=_BOTTOM + 16, text_anchor="middle")
        hint = tag("title", f"{index + 1}. {row.name}: error {row.error:.3g}, added {added[row.name]:.3g}")
        yield tag("rect", hint, x=round(x - step / 2, 1), y=_TOP, width=round(step, 2), height=_HEIGHT, class_="spot")


def _histogram(found: Histograms) -> Html:
    width, bottom = 560, 140
    peak = math.log1p(max(*found.reference, *found.other, 1))
    parts = []
    for counts, colour in ((found.reference, "first"), (found.other, "second")):
        corners = (
            f"{width * edge / len(counts):.1f},{bottom - (bottom - 4) * math.log1p(count) / peak:.1f}"
            for index, count in enumerate(counts)
            for edge in (index, index + 1)
        )
        parts.append(tag("polygon", points=f"0,{bottom} {' '.join(corners)} {width},{bottom}", class_=f"{colour} area"))
    for share, anchor in ((0, "start"), (0.25, "middle"), (0.5, "middle"), (0.75, "middle"), (1, "end")):
        value = found.low + share * (found.high - found.low)
        parts.append(tag("text", f"{value:.3g}", x=share * width, y=bottom + 16, text_anchor=anchor))
    return tag("div", tag("h3", found.tensor), svg(parts, width, bottom + 22, f"Values of {found.tensor}"))
