"""Matching the two sides' names, and reporting in those of the user's own model."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Arrays
from trtkit.core.names import listing
from trtkit.debugging.comparison.results import Suspect
from trtkit.debugging.comparison.sides import TracedSide
from trtkit.graph.edit import name_of
from trtkit.graph.origins import Origins, origins_of

log = logging.getLogger(__name__)


def renamed_outputs(sides: Sequence[TracedSide], values: Sequence[Arrays]) -> dict[str, str]:
    """Return the reference's name for each output that the other side calls something else. They pair up in order."""
    ours, theirs = (
        [name for name in side.outputs if name in own and name not in opposite]
        for side, own, opposite in zip(sides, values, reversed(values), strict=True)
    )
    if not ours or [values[0][name].shape for name in ours] != [values[1][name].shape for name in theirs]:
        return {}
    log.info("The other side's %s is taken for the reference's %s.", listing(theirs), listing(ours))
    return dict(zip(theirs, ours, strict=True))


def unchecked_outputs(
    sides: Sequence[TracedSide], values: Sequence[Arrays], renamed: Mapping[str, str], graph: ir.Model | None
) -> dict[str, str]:
    """Return the outputs that a comparison of these values says nothing about, each with the reason."""
    declared = [name_of(value) for value in graph.graph.outputs] if graph else []
    # With nothing else to go by, a recording ends in its output.
    ours = sides[0].outputs or declared or list(values[0])[-1:]
    theirs = [renamed.get(name, name) for name in sides[1].outputs]
    # An output beside the reference's is an extra one, but one in their place has work behind it.
    names = ours if not theirs or set(ours) <= set(theirs) else [*ours, *theirs]
    reasons = {}
    for name in names:
        if lacking := [side.name for side, own in zip(sides, values, strict=True) if name not in own]:
            reasons[name] = f"{lacking[0]} lacks it"
        elif np.isnan(values[0][name]).any() and np.isnan(values[1][name]).any():
            reasons[name] = "both sides give NaN"
    return reasons


def made_by_optimizer(sides: Sequence[TracedSide]) -> set[str]:
    """Return the tensors that no user has heard of, with the rounded copies of them."""
    made: set[str] = set()
    for model in (side.model for side in sides if side.model is not None):
        nodes = origins_of(model).nodes
        for node in model.graph:
            # A new node's result has the node's name, unless it stands in for one of the user's tensors.
            stems = [name_of(node)] if node.name in nodes else []
            stems += [name_of(value) for value in node.inputs if value is not None and value.name in made]
            made.update(name_of(each) for each in node.outputs if name_of(each).startswith(tuple(stems)))
    return made


def users_node(name: str | None, origins: Origins) -> str | None:
    """Return the user's name for a node. Of those that were fused into one, the last made its result."""
    return name and origins.of_node(name)[-1]


def in_users_names(suspect: Suspect, origins: Origins) -> Suspect:
    node = users_node(suspect.node, origins)
    behind = (original for name in (*suspect.hidden_nodes, suspect.node) if name for original in origins.of_node(name))
    return replace(suspect, node=node, hidden_nodes=tuple(name for name in dict.fromkeys(behind) if name != node))
