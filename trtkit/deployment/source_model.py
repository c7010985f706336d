"""What only the model behind an engine can tell a server."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import cached_property

import numpy as np
import onnx_ir as ir

from trtkit.core.errors import TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.record import Independence, Record
from trtkit.core.shapes import Dims, ShapeProfile, ShapeRange, TensorSpec
from trtkit.data.samples import dtype_of
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import recorded_model
from trtkit.graph.batching.proof import prove_independence
from trtkit.graph.edit import input_specs, tensors
from trtkit.graph.sizes import from_data
from trtkit.spec.build import built_with


class SourceModel:
    """The model that a record names. It is loaded only if it is needed, and counts only if it has not changed."""

    def __init__(self, record: Record | None, plugins: Sequence[PathLike]) -> None:
        self._record, self._plugins = record, plugins

    @cached_property
    def _model(self) -> ir.Model | None:
        return recorded_model(self._record, self._plugins)

    def independence(self, outputs: Sequence[TensorSpec], profiles: Sequence[ShapeProfile]) -> Independence:
        """Return what the build proved about the batch or, if its record is too old, what the model proves now."""
        if self._record and self._record.independence:
            return self._record.independence
        if (model := self._model) is None:
            lack = f"{self._record.model} is gone or has changed" if self._record else "the engine has no record"
            return Independence(False, f"nothing shows that samples are independent: {lack}, so build it again")
        known = tensors(model)
        if absent := [spec.name for spec in outputs if spec.name not in known]:
            return Independence(False, f"the model has no tensor '{absent[0]}'")
        model.graph.outputs.clear()
        model.graph.outputs.extend(known[spec.name] for spec in outputs)  # with those of --extra-output
        ranges = [
            {
                spec.name: ShapeRange(*(self._as_in_model(spec, shape) for shape in astuple(profile[spec.name])))
                for spec in input_specs(model)
            }
            for profile in profiles
        ]
        return prove_independence(model, ranges)

    def output_shapes(self, shapes: Mapping[str, Dims]) -> dict[str, Dims] | None:
        """Return the outputs' shapes in a run on zeros. One that the data may change stays as the record has it."""
        if self._record is None or (model := self._model) is None:
            return None
        by_data = {value.name for value in from_data(model)[1]}
        found = {spec.name: spec.shape for spec in self._record.outputs}
        wanted = [name for name, shape in found.items() if -1 in shape and name not in by_data]
        specs = input_specs(model)
        feed = {spec.name: np.zeros(self._as_in_model(spec, shapes[spec.name]), dtype_of(spec)) for spec in specs}
        try:
            return found | {name: array.shape for name, array in OnnxRunner(model, wanted).run(feed).items()}
        except TrtkitError:
            return None

    def _as_in_model(self, spec: TensorSpec, shape: Dims) -> Dims:
        """Return an input's shape as the model has it. An engine that takes bytes has a picture's channels last."""
        built = built_with(self._record)
        is_picture = spec.name not in getattr(built.data, "feed", ())
        moved = built.precision.input_type == "uint8" and is_picture and spec.shape[-1] != shape[-1]
        return (*shape[:-3], shape[-1], *shape[-3:-1]) if moved else shape
