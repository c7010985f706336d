"""Making the model that `evaluate` scores and its reference alike: in preprocessing, in types and in names."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from trtkit.core.ends import Ends, FrontEnd
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.record import Record
from trtkit.core.serialization import plain
from trtkit.core.shapes import knowing
from trtkit.core.threads import thread_count
from trtkit.evaluation.decoding.attach import with_ends
from trtkit.execution.loader import Side, require_same_inputs
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runner import Renamed, Runner
from trtkit.graph.widening import note_io_types, widen
from trtkit.spec.build import built_with
from trtkit.spec.data import Data, FoundImages, ImageFolder, Preprocess, resolve

log = logging.getLogger(__name__)

MAX_WORKERS = 4  # each holds one batch's activations
_ALONE = "or evaluate each alone"


def with_recorded_preprocessing(data: Data, record: Record | None) -> Data:
    """Give pictures with no settings of their own those of the engine's build, or warn where they differ."""
    source = built_with(record).data
    if not (isinstance(source, ImageFolder) and isinstance(data, ImageFolder)) or callable(data.preprocess):
        return data
    if not isinstance(built := source.preprocess, Preprocess):
        log.warning("The engine was built with your own preprocessing (%s). Give the same here.", built)
        return data
    if data.preprocess == Preprocess() != built:
        log.info("The pictures are preprocessed as they were for the engine's build.")
        return replace(data, preprocess=built)
    if isinstance(source, FoundImages) and source.others:  # the engine serves any of them
        built = next((each for each in source.others if resolve(each) == resolve(data.preprocess)), built)
    ours, theirs = vars(resolve(data.preprocess)), vars(resolve(built))
    if differing := [
        name for name in ours if ours[name] != theirs[name] and name not in ("preset", "layout", "_source")
    ]:
        log.warning(
            "The engine was built with other preprocessing: %s. Leave out the picture options to use the build's.",
            listing(f"{name} was {theirs[name]}, not {ours[name]}" for name in differing),
        )
    return data


def with_same_ends(sides: Sequence[Side], data: Data) -> list[Side]:
    """Return the model and any reference with the same inputs and outputs. A reference is widened to FP32.

    Where one has a front or a back end, a model that has none gets the same.
    """
    for reference in sides[1:]:
        if reference.model is not None:
            note_io_types(reference.model)
            widen(reference.model)
    ends = max((side.ends for side in sides), key=bool)
    if not ends and len(set(map(takes_bytes, sides))) > 1 and isinstance(data, ImageFolder):
        if not isinstance(data.preprocess, Preprocess):
            raise InputError("A model that takes uint8 needs the picture options for its reference, not a function.")
        ends = Ends(FrontEnd("", plain(data.preprocess)))  # nothing says what the model does, so it is taken for this
    shared = []
    for side in sides:
        front = ends.front
        front = replace(front, input=side.inputs[0].name) if front and len(side.inputs) == 1 else front
        if side.model is not None:
            lacks = not (side.ends or takes_bytes(side)) and (not front or front.input in [s.name for s in side.inputs])
            side = Side.of_model(side.name, with_ends(side.model, replace(ends, front=front) if lacks else Ends()))
        shared.append(replace(side, inputs=knowing(side.inputs, replace(ends, front=front))))
    require_same_inputs(shared[0], shared[-1], _ALONE, by_name=len(shared[0].inputs) > 1)
    return shared


def takes_bytes(side: Side) -> bool:
    return [spec.dtype for spec in side.inputs] == ["uint8"]


def open_runners(sides: Sequence[Side]) -> list[Runner]:
    """Return a runner for each side, with the outputs of the last. A lone input or output may have any name."""
    runners = [_runner(side) for side in sides]
    ours, theirs = runners[0].outputs, runners[-1].outputs
    lone = len(ours) == len(theirs) == 1
    if not lone and (missing := [name for name in theirs if name not in ours]):
        raise InputError(
            f"{sides[0].name} lacks the reference's output '{missing[0]}': it has {listing(ours)}. "
            f"Compare two forms of one model, {_ALONE}."
        )
    return [
        Renamed(
            runner,
            dict(zip(theirs, runner.outputs if lone else theirs, strict=True)),
            side.inputs[0].name if len(side.inputs) == 1 else None,
        )
        for side, runner in zip(sides, runners, strict=True)
    ]


def _runner(side: Side) -> Runner:
    if side.runner:
        return side.runner
    assert side.model is not None
    return OnnxRunner(side.model, workers=min(thread_count(), MAX_WORKERS))
