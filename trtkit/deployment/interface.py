"""What a server must know of an engine: from the engine itself where it loads, and else from its record and model."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtkit.core.ends import Ends, ends_in
from trtkit.core.errors import TrtkitError
from trtkit.core.record import Independence, Record
from trtkit.core.shapes import Dims, ShapeRange, across_profiles, parse_shape
from trtkit.data.dataset import Batch
from trtkit.data.samples import dtype_of
from trtkit.evaluation.decoding.attach import with_ends
from trtkit.evaluation.recognition import find_tasks, seen_outputs
from trtkit.evaluation.sample import Case
from trtkit.evaluation.task import Task
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import recorded_model
from trtkit.graph.batching.proof import prove_independence
from trtkit.graph.edit import input_specs, tensors
from trtkit.graph.sizes import from_data
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.spec.build import built_with
from trtkit.spec.options import BuilderOptions
from trtkit.spec.tasks import given_kinds


class Interface:
    """An engine's inputs and outputs, with what is proven of its batch. `stack` closes the engine.

    The model that the record names is loaded only if it is needed, and counts only if it has not changed.
    """

    def __init__(self, path: Path, record: Record | None, options: BuilderOptions, stack: ExitStack) -> None:
        self.path, self.record, self._options = path, record, options
        self.ends, self.dla_core = record.ends if record else Ends(), record.dla_core if record else None
        self.plugins = record.plugins if record else tuple(map(str, options.plugins))
        self._engine: LoadedEngine | None = None
        try:
            engine = stack.enter_context(closing(load_engine(path, options)))
        except TrtkitError as error:
            if record is None or not record.inputs:
                raise type(error)(
                    f"{error} Only an engine that this release of trtkit has built can be exported without loading it."
                ) from error
            inputs, self.outputs, self.shape_tensors = record.inputs, record.outputs, record.shape_tensors
            self.profiles = tuple(
                {name: _stored_range(text) for name, text in each.items()} for each in record.profiles
            )
        else:
            self._engine, inputs, self.outputs, self.profiles = engine, engine.inputs, engine.outputs, engine.profiles
            self.shape_tensors = tuple(spec.name for spec in (*inputs, *self.outputs) if engine.holds_shape(spec.name))
        # Each open axis that has only one size in the profiles is fixed.
        smallest = (replace(spec, shape=self.profiles[0][spec.name].min) for spec in inputs)
        self.inputs = tuple(across_profiles(spec, self.profiles) for spec in smallest)
        self.independence = self._independence()

    @cached_property
    def model(self) -> ir.Model | None:
        """The model as the engine has it, between its ends."""
        model = recorded_model(self.record, self._options.plugins)
        return model if model is None or ends_in(model.metadata_props) else with_ends(model, self.ends)

    def class_scores(self, classes: int) -> str | None:
        """Return the output that has a score for each of so many classes, if there is just one."""
        found = [spec.name for spec in self.outputs if spec.shape[1:2] == (classes,) and set(spec.shape[2:]) <= {1}]
        return found[0] if len(found) == 1 and not self.ends.back else None

    def tasks(self) -> list[Task]:
        """Return what the outputs mean, from a run of the model or else the engine on noise."""
        shapes, random = self.profiles[0], np.random.default_rng(0)
        feed = {name: random.random((each.min[0], *each.opt[1:]), np.float32) for name, each in shapes.items()}
        names = [spec.name for spec in self.outputs]
        with OnnxRunner(self.model, names) if self.model else EngineRunner(self.path, self._options) as runner:
            case = Case(Batch(feed, 1, [""], [0]), runner.run(feed), self.inputs)
        return list(find_tasks(seen_outputs([case], names), given_kinds(built_with(self.record).task)))

    def _independence(self) -> Independence:
        """Return what the build proved about the batch or, if its record is too old, what the model proves now."""
        if self.record and self.record.independence:
            return self.record.independence
        if (model := self.model) is None:
            lack = f"{self.record.model} is gone or has changed" if self.record else "the engine has no record"
            return Independence(False, f"nothing shows that samples are independent: {lack}, so build it again")
        known = tensors(model)
        if absent := [spec.name for spec in self.outputs if spec.name not in known]:
            return Independence(False, f"the model has no tensor '{absent[0]}'")
        model.graph.outputs.clear()
        model.graph.outputs.extend(known[spec.name] for spec in self.outputs)  # with those of --extra-output
        ranges = [{spec.name: profile[spec.name] for spec in input_specs(model)} for profile in self.profiles]
        return prove_independence(model, ranges)

    def output_shapes(self, shapes: Mapping[str, Dims]) -> dict[str, Dims] | None:
        """Return the outputs' shapes for those of the inputs, or None if neither the engine nor its model runs here.

        The model runs on zeros. A size that may depend on the data stays -1.
        """
        if self._engine:
            return _output_shapes(self._engine, shapes)
        if self.ends.back:  # whose outputs have only the batch open
            return {spec.name: (next(iter(shapes.values()))[0], *spec.shape[1:]) for spec in self.outputs}
        if self.record is None or (model := self.model) is None:
            return None
        by_data = {value.name for value in from_data(model)[1]}
        found = {spec.name: spec.shape for spec in self.record.outputs}
        wanted = [name for name, shape in found.items() if -1 in shape and name not in by_data]
        feed = {spec.name: np.zeros(shapes[spec.name], dtype_of(spec)) for spec in input_specs(model)}
        try:
            return found | {name: array.shape for name, array in OnnxRunner(model, wanted).run(feed).items()}
        except TrtkitError:
            return None


def _stored_range(text: str) -> ShapeRange:
    scalar = ShapeRange((), (), ())
    return scalar if text == str(scalar) else parse_shape(text)[1]


def _output_shapes(engine: LoadedEngine, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
    with engine.device.active(), closing(Execution(engine)) as execution:
        for name, shape in shapes.items():
            execution.set_shape(name, shape)
        execution.find_output_shapes()
        open_ended = {spec.name: spec.shape for spec in engine.outputs if spec.name in execution.data_dependent}
        return {name: binding.shape for name, binding in execution.outputs.items()} | open_ended
