"""What a server must know of an engine: from the engine itself where it loads, and else from its record."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from trtkit.core.errors import TrtkitError
from trtkit.core.options import BuilderOptions
from trtkit.core.record import Record
from trtkit.core.shapes import Dims, ShapeProfile, TensorSpec, across_profiles, parse_shape
from trtkit.data.samples import dtype_of
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import recorded_model
from trtkit.graph.edit import input_specs
from trtkit.runtime.execution import Execution
from trtkit.runtime.loading import LoadedEngine, load_engine

log = logging.getLogger(__name__)

OutputShapes = Callable[[Mapping[str, Dims]], Mapping[str, Dims]]
"""The outputs' shapes for those of the inputs. One that cannot be told is left out."""

_SHAPED_BY_DATA = {"Compress", "NonMaxSuppression", "NonZero", "Unique"}


@dataclass(frozen=True)
class Interface:
    """`unbatched` says why the first axis is not a batch of independent samples, and is None if it is one."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: tuple[ShapeProfile, ...]
    shape_tensors: tuple[str, ...]
    unbatched: str | None = None


def interface_of(path: Path, record: Record | None, options: BuilderOptions) -> Interface:
    try:
        engine = load_engine(path, options.backend, options.device, options.plugins)
    except TrtkitError as error:
        if record is None or not record.inputs:
            raise type(error)(
                f"{error} Only an engine that this release of trtkit has built can be exported without loading it."
            ) from error
        profiles = tuple({name: parse_shape(text)[1] for name, text in each.items()} for each in record.profiles)
        interface = Interface(record.inputs, record.outputs, profiles, record.shape_tensors)
        return _examined(interface, partial(_by_the_model, record, options))
    with closing(engine):
        names = (spec.name for spec in (*engine.inputs, *engine.outputs))
        interface = Interface(engine.inputs, engine.outputs, engine.profiles, tuple(filter(engine.holds_shape, names)))
        return _examined(interface, lambda: partial(_by_the_engine, engine))


def _examined(interface: Interface, ask: Callable[[], OutputShapes | None]) -> Interface:
    """With what only shapes at work can tell. An open first axis may as well count detections, or steps."""
    outputs, profiles = interface.outputs, interface.profiles
    # An axis that the model leaves open may have only one size in the profiles.
    inputs = tuple(
        across_profiles(replace(spec, shape=profiles[0][spec.name].min), profiles) for spec in interface.inputs
    )
    interface = replace(interface, inputs=inputs)
    if interface.shape_tensors:
        return replace(interface, unbatched=f"'{interface.shape_tensors[0]}' holds a shape")
    if all(-1 not in spec.shape for spec in inputs):
        if any(-1 in spec.shape for spec in outputs) and (shapes_of := ask()):
            found = shapes_of({spec.name: spec.shape for spec in inputs})
            outputs = tuple(replace(spec, shape=found.get(spec.name, spec.shape)) for spec in outputs)
        return replace(interface, outputs=outputs, unbatched="its shapes are fixed")
    if fixed := [spec.name for spec in (*inputs, *outputs) if spec.shape[:1] != (-1,)]:
        return replace(interface, unbatched=f"the first axis of '{fixed[0]}' does not vary")
    if any(len({(each.min[0], each.max[0]) for each in profile.values()}) > 1 for profile in profiles):
        return replace(interface, unbatched="the inputs' first axes have different ranges")
    shapes_of = ask()
    for batch, shapes in _two_batches(profiles).items():
        if not (found := shapes_of(shapes) if shapes_of else {}):
            log.warning("The outputs' first axis is taken for the batch, since neither engine nor model runs here.")
            break
        if others := [name for name, shape in found.items() if shape[:1] != (batch,)]:
            return replace(interface, unbatched=f"the first axis of '{others[0]}' is not the batch")
    return interface


def _two_batches(profiles: Sequence[ShapeProfile]) -> dict[int, dict[str, Dims]]:
    """The smallest shapes, at the two smallest batch sizes."""
    feeds = {}
    for profile in profiles:
        first = next(iter(profile.values()))
        for batch in range(max(first.min[0], 1), first.max[0] + 1)[:2]:
            feeds[batch] = {name: (batch, *ranges.min[1:]) for name, ranges in profile.items()}
    return dict(sorted(feeds.items())[:2])


def _by_the_engine(engine: LoadedEngine, shapes: Mapping[str, Dims]) -> dict[str, Dims]:
    with engine.device.active(), closing(Execution(engine)) as execution:
        if profile := execution.profile_for(shapes):
            execution.use_profile(profile)
        for name, shape in shapes.items():
            execution.set_shape(name, shape)
        execution.find_output_shapes()
        open_ended = {spec.name: spec.shape for spec in engine.outputs if spec.name in execution.data_dependent}
        return {name: binding.shape for name, binding in execution.outputs.items()} | open_ended


def _by_the_model(record: Record, options: BuilderOptions) -> OutputShapes | None:
    if (model := recorded_model(record, options.plugins)) is None:
        return None
    by_data = any(node.op_type in _SHAPED_BY_DATA for node in model.graph.all_nodes())
    in_bytes = record.settings.get("precision", {}).get("input_type") == "uint8"

    def shapes_of(shapes: Mapping[str, Dims]) -> dict[str, Dims]:
        if by_data:  # what one run gives would prove nothing
            return {spec.name: spec.shape for spec in record.outputs}
        with suppress(TrtkitError, KeyError):
            feed = {spec.name: np.zeros(shapes[spec.name], dtype_of(spec)) for spec in input_specs(model)}
            for spec in input_specs(model):
                if in_bytes and spec.shape[-1] != shapes[spec.name][-1]:  # the engine has its channels last
                    feed[spec.name] = np.moveaxis(feed[spec.name], -1, -3)
            results = OnnxRunner(model, [spec.name for spec in record.outputs]).run(feed)
            return {name: np.shape(array) for name, array in results.items()}
        return {}

    return shapes_of
