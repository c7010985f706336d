"""Layers sorted, cut to the top few, and grouped."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from trtkit.profiling.join import is_opaque, is_reformat
from trtkit.profiling.results import Layer

_ORDERS: dict[str, Callable[[Layer], Any]] = {
    "time": lambda layer: -layer.total_ms,
    "median": lambda layer: -layer.median_ms,
    "p95": lambda layer: -(layer.p95_ms or 0),
    "calls": lambda layer: -layer.invocations,
    "name": lambda layer: layer.nodes[0] if layer.nodes else layer.name,
    "order": lambda layer: 0,
}


@dataclass(frozen=True)
class View:
    """How layers are shown. `top` is the number of rows, or 0 for all, and `depth` the parts in a module's name."""

    sort: str = "time"
    top: int = 20
    group_by: str | None = None
    depth: int = 1

    def rows(self, layers: Sequence[Layer]) -> tuple[list[Layer], list[Layer]]:
        """Split layers into those to show and the rest. Sorted by name or in order, the costliest are shown."""
        ranking = _ORDERS["time" if self.sort in ("name", "order") else self.sort]
        ranked = sorted(range(len(layers)), key=lambda index: ranking(layers[index]))
        cut = self.top or len(layers)
        shown = sorted((layers[index] for index in sorted(ranked[:cut])), key=_ORDERS[self.sort])
        return shown, [layers[index] for index in ranked[cut:]]


def groups(layers: Sequence[Layer], by: str, depth: int = 1) -> list[tuple[str, list[Layer]]]:
    """Return the name and the layers of each `type`, `precision` or `module`, the costliest first."""
    members: dict[str, list[Layer]] = {}
    for layer in layers:
        name = _module(layer, depth) if by == "module" else layer.type if by == "type" else precision_of(layer)
        members.setdefault(name or "unknown", []).append(layer)
    return sorted(members.items(), key=lambda group: -sum(layer.total_ms for layer in group[1]))


def precision_of(layer: Layer) -> str:
    """Return the precision that a layer's time counts for. A reformat lies between two, and counts for neither."""
    return "reformat" if is_reformat(layer) else layer.precision or "unknown"


def _module(layer: Layer, depth: int) -> str:
    """Return the module of a layer's first node. Exporters name a node `/layer1/conv/Conv` or `layer1.conv`."""
    if not layer.nodes:
        return "(reformats)" if is_reformat(layer) else "(no node)"
    modules = [_prefix(f"{layer.modules[n]}.{n}" if n in layer.modules else n, depth) for n in layer.nodes]
    return "(several)" if is_opaque(layer) and len(set(modules)) > 1 else modules[0]


def _prefix(node: str, depth: int) -> str:
    separator = "/" if "/" in node else "."
    return separator.join(node.strip(separator).split(separator)[:-1][:depth]) or "(top level)"
