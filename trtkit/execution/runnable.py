"""Loading a model in a form that onnxruntime can run."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import onnx_ir as ir

from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.record import Record
from trtkit.core.shapes import Shapes
from trtkit.graph.load import load_model
from trtkit.plugins.equivalents import substitute


def load_runnable(path: PathLike, weights: PathLike | None, shapes: Shapes, plugins: Sequence[PathLike]) -> ir.Model:
    """A model with standard ops in place of the plugins that have an equivalent."""
    return substitute(load_model(path, weights, shapes), plugins)


def recorded_model(record: Record | None, plugins: Sequence[PathLike]) -> ir.Model | None:
    """The model that an engine was built from, if it is still there and has not changed."""
    with suppress(InputError):
        if record:
            weights = record.settings.get("weights")
            beside = [Path(record.model).parent / name for name in record.model_files]
            if files.digest_all([record.model, *([weights] if weights else beside)]) == record.key.get("model"):
                return load_runnable(record.model, weights, record.settings.get("shapes", ()), plugins)
    return None
