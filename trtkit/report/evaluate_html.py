"""An evaluation as one HTML page: the figures, and the samples that lost most with each side's answer."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from trtkit.core.errors import InputError
from trtkit.core.scores import TaskScore
from trtkit.data.images.picture import open_picture
from trtkit.evaluation.results import ClassLoss, Evaluation, SampleLoss
from trtkit.evaluation.task import View
from trtkit.report.evaluate import FIGURE_HEADINGS, facts_of, gate_verdict, ranking
from trtkit.report.page import Html, cell, facts, page, svg, table, tag
from trtkit.report.scores import describe, figure_cells, shown
from trtkit.report.text import Number, number
from trtkit.running.drawing import coloured

_STYLE = """
.samples { display: flex; flex-wrap: wrap; gap: 0 32px; }
.sides { display: flex; flex-wrap: wrap; gap: 8px; }
figure { width: 400px; max-width: 100%; margin: 0; }
svg { width: 100%; height: auto; background: var(--panel); }
svg rect, svg polygon { fill: none; stroke: currentColor; stroke-width: 2; }
svg line { stroke: currentColor; stroke-width: 2; stroke-linecap: round; }
svg circle { fill: #fff; stroke: currentColor; }
svg text { fill: #fff; stroke: #000; stroke-width: 3; paint-order: stroke; font-size: 13px; }
.label { color: #3fb950; }
.reference { color: #4493f8; }
.model { color: #f0883e; }
"""
_SIDE = 480  # pixels along a picture's longer side


def evaluation_page(result: Evaluation) -> str:
    """Return a page that needs no other file. The pictures are read again for it."""
    rows = (
        [cell(name, class_="name"), *(Number(text, text.partition(" ")[0] or None) for text in figure_cells(each))]
        for name, each in result.metrics.items()
    )
    body: list[object] = [
        None if result.max_drop is None else tag("h2", gate_verdict(result)),
        facts(facts_of(result)),
        tag("ul", *(tag("li", f"Task: {describe(task)}{_remark(task)}") for task in result.tasks)),
        table(("Metric", *FIGURE_HEADINGS), rows),
    ]
    for metric in (task.metric for task in result.tasks):
        if classes := [each for each in result.worst_classes if each.metric == metric]:
            body += [tag("h2", f"The classes {ranking(result)}, by {metric}"), _classes(classes)]
        if samples := [_sample(each) for each in result.worst_samples if each.metric == metric]:
            body += [tag("h2", f"The samples {ranking(result)}, by {metric}"), tag("div", *samples, class_="samples")]
    return page("Evaluation", *body, style=_STYLE)


def _remark(task: TaskScore) -> str:
    if task.near_chance:
        return ". The score is near chance: check the preprocessing and the order of the classes."
    return ". It has collapsed." if task.collapsed else "."


def _classes(classes: Sequence[ClassLoss]) -> Html:
    rows = (
        [
            cell(each.name, class_="name"),
            number(each.value, ".4f"),
            number(each.reference, ".4f"),
            number(each.count, "d"),
        ]
        for each in classes
    )
    return table(("Class", "Value", "Reference", "Count"), rows)


def _sample(sample: SampleLoss) -> Html:
    """Draw one sample. Boxes and masks get a picture for each side, and other answers words under one picture."""
    against = "" if sample.reference is None else f" against {shown(sample.reference)}"
    picture = _thumbnail(sample._picture)
    captions = {
        side: tag("div", tag("b", f"{side.title()}: ", class_=side), text) for side, text in sample.answers.items()
    }
    if any(view.boxes or view.mask is not None for view in sample._views.values()):
        figures = [
            tag("figure", _drawing(picture, view, side), tag("figcaption", captions.get(side, side.title())))
            for side, view in sample._views.items()
        ]
    else:
        figures = [tag("figure", picture and _drawing(picture, View()), tag("figcaption", *captions.values()))]
    return tag("div", tag("h3", f"{sample.name}: {shown(sample.value)}{against}"), tag("div", *figures, class_="sides"))


def _thumbnail(path: Path | None) -> Image.Image | None:
    try:
        picture = open_picture(path, "RGB") if path else None
    except InputError:  # it has gone since, and the answers can be shown without it
        return None
    if picture:
        picture.thumbnail((_SIDE, _SIDE))
    return picture


def _drawing(picture: Image.Image | None, view: View, side: str | None = None) -> Html:
    columns, rows = picture.size if picture else view.mask.shape[::-1] if view.mask is not None else (1, 1)
    width, height = (round(size * _SIDE / max(columns, rows)) for size in (columns, rows))
    layers = [(picture, "JPEG"), (None if view.mask is None else coloured(view.mask), "PNG")]
    parts = [
        tag("image", href=_data_url(layer, form), width=width, height=height, preserveAspectRatio="none")
        for layer, form in layers
        if layer
    ]
    for line in view.lines:
        x1, y1, x2, y2 = (np.array(line) * (width, height, width, height)).round(1).tolist()
        parts.append(
            tag("circle", cx=x1, cy=y1, r=2) if (x1, y1) == (x2, y2) else tag("line", x1=x1, y1=y1, x2=x2, y2=y2)
        )
    for corners, caption in view.boxes:
        points = np.reshape(corners, (-1, 2)) * (width, height)
        (left, top), (right, bottom) = np.clip([points.min(0), points.max(0)], 0, (width, height)).round(1).tolist()
        if len(points) == 2:
            parts.append(tag("rect", x=left, y=top, width=round(right - left, 1), height=round(bottom - top, 1)))
        else:
            parts.append(tag("polygon", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in points)))
        parts.append(tag("text", caption, x=left + 3, y=top + 14))
    return svg(parts, width, height, view.text, class_=side)


def _data_url(picture: Image.Image, form: str) -> str:
    encoded = io.BytesIO()
    picture.save(encoded, form)
    return f"data:image/{form.lower()};base64,{base64.b64encode(encoded.getvalue()).decode()}"
