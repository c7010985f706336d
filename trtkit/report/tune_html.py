"""A search as one HTML page: accuracy against latency, and every candidate."""

import math
from collections.abc import Sequence

import numpy as np

from trtkit.core.arrays import Array
from trtkit.report.page import Html, cell, facts, page, svg, table, tag
from trtkit.report.text import Number, number
from trtkit.report.tune import VERDICTS, cells_of, gate_of, headings_of, loss_name, loss_of, note_of
from trtkit.tuning.results import TunedCandidate, TuneResult

_STYLE = """
svg { width: 100%; max-width: 900px; height: auto; }
svg text { fill: var(--faint); font-size: 12px; }
svg circle { fill: currentColor; fill-opacity: 0.75; }
svg .winner text { fill: var(--text); font-weight: 600; }
.rule { stroke: var(--line); }
.limit { stroke: var(--bad); stroke-dasharray: 6 4; }
.winner { color: var(--good); }
.missed, .failed { color: var(--bad); }
svg .tied, svg .slower { color: var(--accent); }
pre { padding: 12px; overflow-x: auto; border-radius: 6px; background: var(--panel); }
"""
_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 880, 30, 380
_TICKS = 6


def tuning_page(result: TuneResult) -> str:
    """Return a page that needs no other file."""
    record = result.record
    latency = record and record.latency
    about = {
        "Engine": result.engine,
        "For": record and record.target,
        "Timed at": latency and " ".join(f"{name}:{shape}" for name, shape in latency.shapes.items()),
        "Gate": gate_of(result),
        "Judged on": record and record.accuracy and f"{record.accuracy.samples} samples",
    }
    rows = (_row(index, each, result) for index, each in enumerate(result.candidates, 1))
    body: list[object] = [
        tag("h2", result.conclusion),
        tag("p", note_of(result)),
        facts(about),
        _plot(result),
        table(("#", "Candidate", *headings_of(result), "Why"), rows),
    ]
    if result.command:
        body += [tag("h2", "To build it again with no search"), tag("pre", result.command), tag("pre", result.config)]
    return page("Tuning", *body, style=_STYLE)


def _row(index: int, row: TunedCandidate, result: TuneResult) -> list[object]:
    *figures, size, seconds, verdict = cells_of(row, result.gate)
    numbers = (
        *(Number(text, text or None) for text in figures),
        Number(size, row.size),
        Number(seconds, seconds or None),
    )
    return [number(index, "d"), cell(row.name, class_="name"), *numbers, cell(verdict, class_=row.verdict), row.reason]


def _plot(result: TuneResult) -> Html | None:
    """Plot each engine as a dot with its number in the table. Towards the bottom left is better."""
    points, limit = [], 0.0
    for index, row in enumerate(result.candidates, 1):
        if row.accuracy and row.latency_ms:
            _, loss, limit = loss_of(row.accuracy, result.gate)
            if loss is not None and math.isfinite(loss):
                points.append((index, row, row.latency_ms, loss))
    if not points:
        return None
    across, up = _ticks([ms for _, _, ms, _ in points]), _ticks([0, limit, *(loss for *_, loss in points)])

    def x(ms: float) -> float:
        return round(float(np.interp(ms, across[[0, -1]], (_LEFT, _RIGHT))), 1)

    def y(loss: float) -> float:
        return round(float(np.interp(loss, up[[0, -1]], (_BOTTOM, _TOP))), 1)

    parts = [
        tag("text", loss_name(result), x=0, y=12),
        tag("text", "Latency, ms", x=(_LEFT + _RIGHT) / 2, y=_BOTTOM + 38, text_anchor="middle"),
    ]
    for ms in across:
        parts.append(tag("line", x1=x(ms), x2=x(ms), y1=_TOP, y2=_BOTTOM, class_="rule"))
        parts.append(tag("text", f"{ms:.6g}", x=x(ms), y=_BOTTOM + 18, text_anchor="middle"))
    for loss in up:
        parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(loss), y2=y(loss), class_="rule"))
        parts.append(tag("text", f"{loss:.6g}", x=_LEFT - 8, y=y(loss) + 4, text_anchor="end"))
    parts.append(tag("line", x1=_LEFT, x2=_RIGHT, y1=y(limit), y2=y(limit), class_="limit"))
    parts.append(tag("text", "the gate", x=_RIGHT - 4, y=y(limit) - 6, text_anchor="end"))
    for index, row, ms, loss in sorted(points, key=lambda point: point[1].verdict == "winner"):
        title = tag("title", f"{row.name}: {ms:.4g} ms, {VERDICTS.get(row.verdict, row.verdict)}")
        dot = tag("circle", title, cx=x(ms), cy=y(loss), r=8 if row.verdict == "winner" else 5)
        parts.append(tag("g", dot, tag("text", index, x=x(ms) + 9, y=y(loss) - 7), class_=row.verdict))
    return svg(parts, 900, _BOTTOM + 44, "Accuracy against latency")


def _ticks(values: Sequence[float]) -> Array:
    """Round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max(high - low, abs(high) / 20, 1e-6) / _TICKS
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(each * unit for each in (1, 2, 5, 10) if each * unit >= rough)
    first = 0 if low == 0 else math.ceil(low / step) - 1
    return np.arange(first, math.floor(high / step) + 2) * step
