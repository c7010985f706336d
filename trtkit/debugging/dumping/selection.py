"""Which of a model's tensors can be dumped, and which the user's globs ask for."""

from collections.abc import Sequence

import onnx_ir as ir

from trtkit.core.names import fits, select
from trtkit.graph.edit import name_of
from trtkit.graph.ops import HALF_TYPES, QDQ
from trtkit.quantization.smoothing import rescaled_name

RESCALED = rescaled_name("")


def matches(name: str, globs: Sequence[str]) -> bool:
    """Return whether a name matches any glob, or there are none. A rescaled tensor also matches by its old name."""
    return not globs or any(fits(name, glob) or fits(name.removesuffix(RESCALED), glob) for glob in globs)


def choose(globs: Sequence[str], known: Sequence[str], kind: str) -> list[str]:
    """Return the names that match, or with no globs all. A glob that matches nothing is an error."""
    select(globs, list(dict.fromkeys([*known, *(name.removesuffix(RESCALED) for name in known)])), "--tensor", kind)
    return [name for name in known if matches(name, globs)]


def computed_tensors(model: ir.Model) -> tuple[list[str], dict[str, str]]:
    """Return the tensors that onnxruntime can output, in graph order, and the others, each with the reason."""
    names: list[str] = []
    skipped: dict[str | None, str] = {}
    for node in model.graph:
        fixed = all(
            not value or value.is_initializer() or skipped.get(value.name) == "a weight" for value in node.inputs
        )
        for value in filter(lambda value: value.name, node.outputs):
            dtype = value.dtype
            if fixed and node.op_type in QDQ and not value.is_graph_output():
                skipped[value.name] = "a weight"
            elif not isinstance(value.type, ir.TensorType | None) or dtype == ir.DataType.STRING:
                skipped[value.name] = "not a tensor of numbers"
            elif dtype is not None and dtype.numpy().isbuiltin != 1 and dtype not in HALF_TYPES:
                skipped[value.name] = "of a type that onnxruntime cannot hand over"
            else:
                names.append(name_of(value))
    inner = (value for graph in model.graph.subgraphs() for node in graph for value in node.outputs if value.name)
    skipped |= {value.name: "inside a subgraph" for value in inner}
    return names, {str(name): reason for name, reason in skipped.items()}
