"""Loading a model in a form that onnxruntime can run."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import fits, listing
from trtkit.core.record import Record
from trtkit.core.shapes import Shapes
from trtkit.core.values import Values
from trtkit.data.freezing import freeze
from trtkit.graph.load import load_model
from trtkit.plugins.equivalents import substitute
from trtkit.spec.build import built_with

log = logging.getLogger(__name__)


def load_runnable(
    path: PathLike, weights: PathLike | None, shapes: Shapes, plugins: Sequence[PathLike], frozen: Values | None = None
) -> ir.Model:
    """Load a model, with standard ops in place of the plugins that have an equivalent.

    The `frozen` inputs become constants, unless they are already, as in a model that was written with them frozen.
    """
    model = load_model(path, weights, shapes)
    inputs, values = [str(value.name) for value in model.graph.inputs], frozen or {}
    if absent := [glob for glob in values if not any(fits(name, glob) for name in inputs)]:
        log.info("%s has no input %s to freeze.", path, listing(map(repr, absent)))
    freeze(model, {name: value for name, value in values.items() if name not in absent}, shapes)
    return substitute(model, plugins)


def recorded_model(record: Record | None, plugins: Sequence[PathLike]) -> ir.Model | None:
    """Load the model that an engine was built from, if it is still there and has not changed."""
    with suppress(InputError):
        if record:
            built, beside = built_with(record), [Path(record.model).parent / name for name in record.model_files]
            sources = [record.model, *([built.weights] if built.weights else beside)]
            if files.digest_all(sources) == record.key.get("model"):
                return load_runnable(record.model, built.weights, built.shapes, plugins, built.options.freeze)
    return None
