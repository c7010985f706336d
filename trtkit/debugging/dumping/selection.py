"""Which of a model's tensors can be dumped, and which the user's globs ask for."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import fits, select
from trtkit.core.record import Record
from trtkit.core.shapes import Shapes
from trtkit.graph.edit import name_of
from trtkit.graph.load import load_model
from trtkit.graph.ops import HALF_TYPES
from trtkit.plugins.equivalents import substitute
from trtkit.quantization.smoothing import rescaled_name

RESCALED = rescaled_name("")


def load_runnable(path: PathLike, weights: PathLike | None, shapes: Shapes, plugins: Sequence[PathLike]) -> ir.Model:
    """A model with standard ops in place of the plugins that have an equivalent."""
    return substitute(load_model(path, weights, shapes), plugins)


def matches(name: str, globs: Sequence[str]) -> bool:
    """A tensor that quantization has rescaled still answers to its name in the model."""
    return not globs or any(fits(name, glob) or fits(name.removesuffix(RESCALED), glob) for glob in globs)


def choose(globs: Sequence[str], known: Sequence[str], kind: str) -> list[str]:
    """The names that match, or with no globs all. A glob that matches nothing is an error."""
    select(globs, list(dict.fromkeys([*known, *(name.removesuffix(RESCALED) for name in known)])), "--tensor", kind)
    return [name for name in known if matches(name, globs)]


def computed_tensors(model: ir.Model) -> tuple[list[str], dict[str, str]]:
    """The tensors that onnxruntime can hand over, in graph order, and the others, each with the reason."""
    names: list[str] = []
    skipped: dict[str | None, str] = {}
    for node in model.graph:
        fixed = all(
            not value or value.is_initializer() or skipped.get(value.name) == "a weight" for value in node.inputs
        )
        for value in filter(lambda value: value.name, node.outputs):
            dtype = value.dtype
            if fixed and node.op_type in ("QuantizeLinear", "DequantizeLinear") and not value.is_graph_output():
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


def recorded_model(record: Record | None, plugins: Sequence[PathLike]) -> ir.Model | None:
    """The model that an engine was built from, if it is still there and has not changed."""
    with suppress(InputError):
        if record:
            weights = record.settings.get("weights")
            beside = [Path(record.model).parent / name for name in record.model_files]
            if files.digest_all([record.model, *([weights] if weights else beside)]) == record.key.get("model"):
                return load_runnable(record.model, weights, record.settings.get("shapes", ()), plugins)
    return None
