"""Giving every run of a model the same random numbers, so that its own noise is not taken for an error."""

from functools import partial

import numpy as np
import onnx_ir as ir

from trtkit.core.names import listing
from trtkit.graph.edit import Editor, name_of, remove_node
from trtkit.graph.ops import FLOAT, is_random

DRAWN = 65521  # numbers for each node, which then repeat. A prime, so that no two rows of a tensor get the same
_FIXABLE = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")


def random_nodes(model: ir.Model) -> list[ir.Node]:
    """Return the nodes that draw random numbers which something reads."""
    nodes = (node for node in model.graph.all_nodes() if is_random(node))
    return [node for node in nodes if any(value.uses() or value.is_graph_output() for value in node.outputs)]


def fix_noise(model: ir.Model) -> None:
    """Replace the random nodes by seeded tables, in place.

    A seed on the node would not do: what it draws depends on how often the session has run, and in which order.
    """
    if not (nodes := [node for node in random_nodes(model) if _is_fixable(node, model)]):
        return
    editor = Editor(model)
    for seed, node in enumerate(nodes):
        old, new = node.outputs[0], _from_table(node, np.random.default_rng(seed), editor)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        remove_node(node)
        new.name = old.name


def own_noise(model: ir.Model | None, on_engine: bool) -> str | None:
    """Return a sentence that names the nodes whose random numbers the two sides of a comparison do not share."""
    nodes = [node for node in random_nodes(model) if on_engine or not _is_fixable(node, model)] if model else []
    if not nodes:
        return None
    names = listing(f"{node.name or node.outputs[0].name} ({node.op_type})" for node in nodes)
    return (
        f"The model draws random numbers in {names}, and each side draws its own, so the outputs differ at any "
        "precision. Export it with the noise as an input" + (", or check it in simulation." if on_engine else ".")
    )


def _is_fixable(node: ir.Node, model: ir.Model) -> bool:
    return node.op_type in _FIXABLE and model.opset_imports.get("", 0) >= 11  # the first with Range


def _from_table(node: ir.Node, random: np.random.Generator, editor: Editor) -> ir.Value:
    name, setting = f"{name_of(node.outputs[0])}_fixed", node.attributes.get_float
    if "Normal" in node.op_type:
        table = random.normal(setting("mean", 0.0), setting("scale", 1.0), DRAWN)
    else:
        table = random.uniform(setting("low", 0.0), setting("high", 1.0), DRAWN)
    number, whole = partial(editor.constant, name), ir.DataType.INT64
    source = node.inputs[0] if node.inputs else None

    def add(op_type: str, dtype: ir.DataType, *inputs: ir.Value, **attributes: int) -> ir.Value:
        value = editor.insert(node, op_type, inputs, name, dtype, **attributes)
        value.shape = None
        return value

    shape = add("Shape", whole, source) if source else number(np.array(node.attributes.get_ints("shape"), np.int64))
    places = add("Range", whole, number(np.int64(0)), add("ReduceProd", whole, shape, keepdims=0), number(np.int64(1)))
    drawn = add("Gather", FLOAT, number(table.astype(np.float32)), add("Mod", whole, places, number(np.int64(DRAWN))))
    drawn = add("Reshape", FLOAT, drawn, shape)
    if source and node.op_type == "Bernoulli":
        drawn = add("Less", ir.DataType.BOOL, drawn, add("Cast", FLOAT, source, to=int(FLOAT)))
    dtype = ir.DataType(node.attributes.get_int("dtype", int((source and source.dtype) or FLOAT)))
    return add("Cast", dtype, drawn, to=int(dtype))
