"""Self-contained HTML pages. Every string is escaped unless it is `Html`, so that users' text stays text."""

import base64
import hashlib
import html
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from trtkit.report.text import Number, printable


class Html(str):
    """Markup that is already safe."""


def escape(value: object) -> Html:
    if isinstance(value, Html):
        return value
    return Html("" if value is None else html.escape(printable(str(value))))


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Return an element. `class_` becomes `class` and `data_sort` `data-sort`. None leaves an attribute out."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{pairs}>{''.join(map(escape, children))}</{name}>")


def prose(text: str) -> Html:
    """Return sentences in which no option is broken at its hyphens."""
    parts = re.split(r"(?<!\S)(--[a-z][a-z0-9-]*)", text)
    return Html("".join(tag("code", part) if index % 2 else escape(part) for index, part in enumerate(parts)))


def cell(*children: object, **attributes: object) -> Html:
    return tag("td", *children, **attributes)


def _as_cell(item: object) -> Html:
    if isinstance(item, Number):
        return cell(item, class_="number", data_sort=item.value)
    return item if isinstance(item, Html) else cell(item)


def table(
    headings: Sequence[str], cells: Iterable[Iterable[object]], total: Iterable[object] = (), **named: object
) -> Html:
    """Return a table of texts, numbers and `cell`s. A click on a heading sorts the rows, and `total` stays last."""
    *rows, last = ([*map(_as_cell, row)] for row in (*cells, total))
    numeric = [item.startswith('<td class="number"') for item in rows[0]] if rows else [False] * len(headings)
    head = (
        tag("th", tag("button", heading, type="button"), class_="number" if right else None)
        for heading, right in zip(headings, numeric, strict=True)
    )
    parts = tag("thead", tag("tr", *head)), tag("tbody", *(tag("tr", *row) for row in rows))
    return tag("div", tag("table", *parts, tag("tfoot", tag("tr", *last)) if last else None, **named), class_="wide")


def facts(values: Mapping[str, object]) -> Html:
    """Return a list of labelled values, without those that are None."""
    pairs = (tag("div", tag("dt", label), tag("dd", value)) for label, value in values.items() if value is not None)
    return tag("dl", *pairs)


def svg(parts: Iterable[Html], width: int, height: int, label: str, **named: object) -> Html:
    """Return a picture that scales with the page. `label` is for screen readers."""
    return tag("svg", *parts, viewBox=f"0 0 {width} {height}", role="img", aria_label=label, **named)


def asset(name: str) -> str:
    """Return the text of a file in this package."""
    return resources.files("trtkit.report").joinpath(name).read_text(encoding="utf-8")


def page(title: str, *body: object, style: str = "") -> str:
    """Return a whole page headed `title`. Its policy lets it load nothing, and run only the sorting script."""
    script = asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        f"{tag('title', title)}\n<style>\n{asset('page.css')}{style}</style>\n</head>\n"
        f"<body>\n{tag('main', tag('h1', title), *body)}\n<script>{script}</script>\n</body>\n</html>\n"
    )
