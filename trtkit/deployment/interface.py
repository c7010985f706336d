"""What a server must know of an engine: from the engine itself where it loads, and else from its record."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from trtkit.core.errors import TrtkitError
from trtkit.core.record import Independence, Record
from trtkit.core.shapes import Dims, ShapeProfile, ShapeRange, TensorSpec, across_profiles, parse_shape
from trtkit.deployment.source_model import SourceModel
from trtkit.runtime.inference.execution import Execution
from trtkit.runtime.inference.loading import LoadedEngine, load_engine
from trtkit.spec.options import BuilderOptions


@dataclass(frozen=True)
class Interface:
    """An engine's inputs and outputs, with what is proven of its batch.

    `output_shapes` gives the outputs' shapes for those of the inputs, with -1 for a size that may depend on the data,
    or None if neither the engine nor its model runs here.
    """

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[ShapeProfile, ...]
    shape_tensors: tuple[str, ...]
    independence: Independence
    output_shapes: Callable[[Mapping[str, Dims]], Mapping[str, Dims] | None]
    dla_core: int | None


@contextmanager
def open_interface(path: Path, record: Record | None, options: BuilderOptions) -> Iterator[Interface]:
    model, core = SourceModel(record, options.plugins), record.dla_core if record else None
    try:
        engine = load_engine(path, options.backend, options.device, options.plugins)
    except TrtkitError as error:
        if record is None or not record.inputs:
            raise type(error)(
                f"{error} Only an engine that this release of trtkit has built can be exported without loading it."
            ) from error
    else:
        with closing(engine):
            outputs, profiles = engine.outputs, engine.profiles
            shapes = tuple(spec.name for spec in (*engine.inputs, *outputs) if engine.holds_shape(spec.name))
            inputs, independence = _narrowed(engine.inputs, profiles), model.independence(outputs, profiles)
            yield Interface(inputs, outputs, profiles, shapes, independence, partial(_output_shapes, engine), core)
        return
    outputs = record.outputs
    profiles = tuple({name: _stored_range(text) for name, text in each.items()} for each in record.profiles)
    inputs, independence = _narrowed(record.inputs, profiles), model.independence(outputs, profiles)
    yield Interface(inputs, outputs, profiles, record.shape_tensors, independence, model.output_shapes, core)


def _stored_range(text: str) -> ShapeRange:
    scalar = ShapeRange((), (), ())
    return scalar if text == str(scalar) else parse_shape(text)[1]


def _narrowed(inputs: tuple[TensorSpec, ...], profiles: tuple[ShapeProfile, ...]) -> tuple[TensorSpec, ...]:
    """Return the inputs with each open axis fixed that has only one size in the profiles."""
    return tuple(across_profiles(replace(spec, shape=profiles[0][spec.name].min), profiles) for spec in inputs)


def _output_shapes(engine: LoadedEngine, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
    with engine.device.active(), closing(Execution(engine)) as execution:
        for name, shape in shapes.items():
            execution.set_shape(name, shape)
        execution.find_output_shapes()
        open_ended = {spec.name: spec.shape for spec in engine.outputs if spec.name in execution.data_dependent}
        return {name: binding.shape for name, binding in execution.outputs.items()} | open_ended
