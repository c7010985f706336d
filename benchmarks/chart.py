"""Draws the rows that `python -m benchmarks --json` wrote: each engine's latency as a share of the flags'."""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

SVG: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "font.sans-serif": ["DejaVu Sans"]}  # as text, with fixed ids
ENGINES = {
    "flags": ("TensorRT's FP16", "#b0b0b0"),
    "modelopt": ("ModelOpt's INT8", "#e69f00"),
    "fp16": ("trtkit --fp16", "#56b4e9"),
    "int8": ("trtkit --int8", "#0072b2"),
}


def draw(rows: Sequence[Mapping[str, Any]]) -> Figure:
    """Return a bar for each engine that was timed beside the flags, with its milliseconds and its score."""
    timed = [row for row in rows if "of flags" in row and row["engine"] in ENGINES]
    if not timed:
        raise ValueError("no engine was timed beside the flags")
    models = list(dict.fromkeys(row["model"] for row in timed))
    engines = [name for name in ENGINES if any(row["engine"] == name for row in timed)]
    figure = Figure((8, 1.2 + 0.22 * len(models) * (len(engines) + 1)), layout="constrained")
    axes, height = figure.subplots(), 1 / (len(engines) + 1)
    for index, name in enumerate(engines):
        own, (label, colour) = [row for row in timed if row["engine"] == name], ENGINES[name]
        places = [models.index(row["model"]) + (index - (len(engines) - 1) / 2) * height for row in own]
        bars = axes.barh(places, [row["of flags"] for row in own], height, label=label, color=colour)
        axes.bar_label(bars, list(map(_caption, own)), padding=4, fontsize=9)
    machines = "; ".join(dict.fromkeys(row["on"] for row in timed))
    axes.set_xlabel(f"Latency as a share of TensorRT's FP16 ({machines})")
    axes.set_yticks(range(len(models)), models)
    axes.margins(0.3, 0.02)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(engines), frameon=False)
    return figure


def _caption(row: Mapping[str, Any]) -> str:
    scored = f", {row['metric']} {row['score']:.3f}" if isinstance(row.get("score"), float) else ""
    return f"{row['ms']:.3g} ms{scored}"


def compact(svg: str) -> str:
    """Drop what no viewer shows: metadata, groups, clipping, indents and hundredths of a point. Name the font once."""
    idle = (
        r'(?s)<metadata>.*</metadata>|<g id="\S*">|</?g>| clip-path=".*?"|(?<=\.\d)\d{4,}| transform="rotate\(-0 .*?"'
    )
    svg = re.sub(r"\s*\n\s*", "\n", re.sub(rf"{idle}| font-family:.*?;", "", svg))
    svg = re.sub(r"M (\S+ \S+)\nL (\S+) \S+\nL \S+ (\S+)\nL (\S+) \S+\nz\n", r"M\1H\2V\3H\4z", svg)  # a rectangle
    return svg.replace("; text-anchor: start", "").replace("<svg ", '<svg font-family="DejaVu Sans, sans-serif" ')


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("picture", type=Path, help="an .svg or .png file")
    given = parser.parse_args()
    try:
        with rc_context(SVG):
            draw(json.loads(given.rows.read_bytes())).savefig(given.picture, metadata={"Date": None})
        if given.picture.suffix == ".svg":
            given.picture.write_text(compact(given.picture.read_text("utf-8")), "utf-8")
    except (OSError, ValueError) as error:
        parser.error(f"{given.rows} is not drawn: {error}")


if __name__ == "__main__":
    main()
