"""The model or engine that is evaluated, its reference, and data that suits them both."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.record import Record, is_engine, read_record
from trtkit.core.serialization import restore
from trtkit.core.shapes import ShapeProfile, Shapes, TensorSpec, show
from trtkit.core.threads import thread_count
from trtkit.data.images.uint8_input import accept_bytes, as_bytes
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import load_runnable, recorded_model
from trtkit.execution.runner import Renamed, Runner
from trtkit.graph.edit import input_specs
from trtkit.graph.load import is_caffe
from trtkit.graph.widening import note_io_types, widen
from trtkit.spec.data import Data, ImageFolder, Preprocess, resolve
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

MAX_WORKERS = 4  # each holds one batch's activations


@dataclass(frozen=True)
class Side:
    """A `model` that runs on the CPU, or an engine with its `profiles`."""

    name: str
    runner: Runner
    inputs: Sequence[TensorSpec]
    model: ir.Model | None = None
    profiles: Sequence[ShapeProfile] = ()
    record: Record | None = None

    @classmethod
    def of_model(cls, name: str, model: ir.Model) -> "Side":
        return cls(name, OnnxRunner(model, workers=min(thread_count(), MAX_WORKERS)), input_specs(model), model)

    @property
    def takes_bytes(self) -> bool:
        return [spec.dtype for spec in self.inputs] == ["uint8"]


def open_sides(
    paths: Sequence[Path], weights: PathLike | None, shapes: Shapes, options: BuilderOptions, stack: ExitStack
) -> list[Side]:
    """The `weights` go to the first Caffe network. A reference that is stored in half precision is widened."""
    caffe = next((path for path in paths if is_caffe(path)), None)
    if weights is not None and caffe is None:
        raise InputError("--weights is for a Caffe network, and neither the model nor the reference is one.")
    owner = paths.index(caffe) if caffe else None
    return [
        _open(path, weights if place == owner else None, shapes, options, stack, place > 0)
        for place, path in enumerate(paths)
    ]


def _open(
    path: Path, weights: PathLike | None, shapes: Shapes, options: BuilderOptions, stack: ExitStack, is_reference: bool
) -> Side:
    if not is_engine(path):
        model = load_runnable(path, weights, shapes, options.plugins, options.freeze)
        if is_reference:
            note_io_types(model)
            widen(model)
        return Side.of_model(str(path), model)
    runner = stack.enter_context(EngineRunner(path, options))
    return Side(str(path), runner, runner.inputs, profiles=runner.profiles, record=read_record(path))


def recorded_side(record: Record | None, options: BuilderOptions) -> Side | None:
    """The model that an engine was built from, if that is still as it was."""
    model = recorded_model(record, options.plugins)
    if record is None or model is None:
        return None
    log.info("The reference is %s, which the engine was built from.", record.model)
    note_io_types(model)
    widen(model)
    return Side.of_model(record.model, model)


def with_recorded_preprocessing(data: Data, record: Record | None) -> Data:
    """Pictures with no settings of their own get those that an engine was built with. Other settings are compared."""
    try:
        built = restore(Preprocess, record.settings["data"]["preprocess"]) if record else None
    except (InputError, KeyError, TypeError, ValueError):
        built = None
    if not isinstance(data, ImageFolder) or not isinstance(data.preprocess, Preprocess):
        return data
    if built is None:
        with suppress(KeyError, TypeError):
            own = record.settings["data"]["transform"] if record else None
            if own:
                log.warning("The engine was built with your own preprocessing (%s). Give the same here.", own)
        return data
    if data.preprocess == Preprocess() != built:
        log.info("The pictures are preprocessed as they were for the engine's build.")
        return replace(data, preprocess=built)
    ours, theirs = vars(resolve(data.preprocess)), vars(resolve(built))
    if differing := [name for name in ours if ours[name] != theirs[name] and name not in ("preset", "layout")]:
        log.warning(
            "The engine was built with other preprocessing: %s. Leave out the picture options to use the build's.",
            listing(f"{name} was {theirs[name]}, not {ours[name]}" for name in differing),
        )
    return data


def share_data(sides: Sequence[Side], data: Data) -> tuple[list[Side], Data]:
    """The sides with the same inputs. Where `--input-type uint8` put the normalisation in one, the other follows."""
    built_so = any(
        side.record and side.record.settings.get("precision", {}).get("input_type") == "uint8" for side in sides
    )
    mixed = len({side.takes_bytes for side in sides}) > 1
    shared = []
    for side in sides:
        if mixed and side.model is not None and not side.takes_bytes and isinstance(data, ImageFolder):
            accept_bytes(side.model, data)
            side = Side.of_model(side.name, side.model)
        shared.append(side)
    if not _fit(shared[0].inputs, shared[-1].inputs):
        takes = [listing(f"{spec.name} {spec.dtype} {show(spec.shape)}" for spec in side.inputs) for side in shared]
        raise InputError(
            f"{shared[0].name} takes {takes[0]}, but {shared[1].name} takes {takes[1]}, so they cannot share data. "
            "Compare two forms of one model, or evaluate each alone."
        )
    return shared, as_bytes(data) if mixed or built_so else data


def _fit(first: Sequence[TensorSpec], second: Sequence[TensorSpec]) -> bool:
    """Types may differ, as INT64 does on TensorRT 8.6, but bytes mean something else than floats do."""
    first, second = (sorted(specs, key=lambda spec: spec.name) for specs in (first, second))
    return len(first) == len(second) and all(
        (ours.name == theirs.name or len(first) == 1)
        and (ours.dtype == "uint8") == (theirs.dtype == "uint8")
        and len(ours.shape) == len(theirs.shape)
        and all(-1 in sizes or sizes[0] == sizes[1] for sizes in zip(ours.shape, theirs.shape, strict=True))
        for ours, theirs in zip(first, second, strict=True)
    )


def renamed(side: Side, reference: Side) -> Runner:
    """Return the side's runner with the reference's outputs. A lone input or output may have another name."""
    ours, theirs = side.runner.outputs, reference.runner.outputs
    lone = len(ours) == len(theirs) == 1
    if not lone and (missing := [name for name in theirs if name not in ours]):
        raise InputError(
            f"{side.name} lacks the reference's output '{missing[0]}': it has {listing(ours)}. "
            "Compare two forms of one model, or evaluate each alone."
        )
    outputs = dict(zip(theirs, ours if lone else theirs, strict=True))
    return Renamed(side.runner, outputs, side.inputs[0].name if len(side.inputs) == 1 else None)
