"""The ends of a build. Every step up to the compiler works on the model between them, so neither is quantized."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.ends import Ends, FrontEnd, ends_in
from trtkit.core.errors import InputError
from trtkit.core.names import fits_any, listing
from trtkit.core.serialization import plain
from trtkit.core.shapes import ShapeProfile, ShapeRange, TensorSpec, knowing, parse_frames, show
from trtkit.data.batching import open_data
from trtkit.data.dataset import Dataset
from trtkit.data.images.folder import find_layout, normalization
from trtkit.data.images.frames import ThroughFrontEnd, frame_range, take_frames
from trtkit.data.images.picture import place
from trtkit.data.text.pairs import Pairs
from trtkit.evaluation.decoding.attach import with_ends
from trtkit.evaluation.decoding.finding import find_back_end
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, name_of, output_shapes
from trtkit.graph.ends.tensors import OPSET
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data, Preprocess, resolve
from trtkit.spec.tasks import TaskOptions

log = logging.getLogger(__name__)


def own_frames(spec: BuildSpec, model: ir.Model) -> list[str]:
    """Return the default shapes of a model that trtkit wrote with `--frame`. A second pair of ends is refused."""
    own = ends_in(model.metadata_props)
    if own and (option := spec.front_option or "--decode" * spec.options.decode):
        raise InputError(f"{spec.model} has its ends already. Leave out {option}, or give the original.")
    if not (own.front and own.front.frames) or spec.shapes not in ((), spec.info and spec.info.shapes):
        return []
    batch = (max(1, next(each.shape[0] for each in input_specs(model) if each._ends)),)
    return [f"{own.front.input}:{frame_range(own.front, ShapeRange(batch, batch, batch))}"]


def find_front_end(spec: BuildSpec, model: ir.Model, data: Data, profiles: Sequence[ShapeProfile]) -> FrontEnd | None:
    """Return the front end that the spec asks for, with the preprocessing of its `data` or of the model's files."""
    option, options = spec.front_option, spec.options
    if option is None:
        return None
    stated = Preprocess(**(spec.info and spec.info.preprocessing) or {})
    settings = getattr(data, "preprocess", stated)
    if not isinstance(settings, Preprocess):
        raise InputError(f"{option} takes its preprocessing from the picture options, and not from a function.")
    specs = [each for each in input_specs(model) if not fits_any(each.name, getattr(data, "feed", ()))]
    pictures = [each for each in specs if len(each.shape) in (4, 4 if options.frame else 3) and "float" in each.dtype]
    if len(pictures) != 1:
        found = ", ".join(f"'{each.name}' ({each.dtype} {show(each.shape)})" for each in specs)
        raise InputError(f"{option} needs a model with one input that is a batch of float pictures, not {found}.")
    name = pictures[0].name
    if any(value.name == name for value in model.graph.outputs):
        raise InputError(f"Input '{name}' is also an output, so it cannot become uint8. Leave out {option}.")
    shapes = [shape for profile in profiles for shape in (profile[name].min, profile[name].max)]
    settings = replace(settings, layout=find_layout(name, shapes[0], settings.layout))
    normalization(settings, shapes[0][-3 if settings.layout == "nchw" else -1])  # for its refusals
    if evidence := getattr(data, "evidence", None):
        log.info("%s builds in the preprocessing that was found (%s).", option, evidence)
    front = FrontEnd(name, plain(settings), options.frame_order or "rgb")
    if options.frame is None:
        return front
    sizes = {shape[2:] if settings.layout == "nchw" else shape[1:3] for shape in shapes}
    if len(sizes) > 1:
        raise InputError(f"--frame resizes every frame to one size, so give '{name}' one height and width in --shape.")
    (height, width), frames = sizes.pop(), parse_frames(str(options.frame))
    # The front end multiplies a frame's side by its resized length, in INT32.
    for size in ((frames[0][1], frames[2][0]), (frames[2][1], frames[0][0])):
        if 4 * max(size) * max(place(size, (width, height), resolve(settings)).resized) >= 2**31:
            raise InputError(f"--frame allows {show(size[::-1])}, which is too narrow to crop. Raise its minimum.")
    return replace(front, frames=frames, size=(height, width))


def with_back_end(spec: BuildSpec, workload: Workload, outputs: Sequence[str]) -> Workload:
    """Return the workload with the back end that the spec asks for. `outputs` are those of the model's file."""
    if not spec.options.decode:
        return workload
    back, front = find_back_end(workload, outputs, spec.task), workload.ends.front
    if back.task == "rotated" and front and front.frames and front.preprocessing["resize"] == "stretch":
        raise InputError("A rotated box is no rectangle once it is stretched onto the frame. Leave out --frame.")
    if back.candidates and front and front.frames and (others := workload.profiles[0].keys() - {front.input}):
        log.warning(
            "The boxes are moved onto the frame from the model's own %s. If %s scales them, give it that size and not "
            "the frame's, best with --freeze.",
            *(show(front.size or ()), listing(map(repr, sorted(others)))),
        )
    return replace(workload, ends=Ends(front, back))


def outer_profiles(profiles: Sequence[ShapeProfile], front: FrontEnd | None) -> list[ShapeProfile]:
    """Return the engine's profiles for the model's own."""
    return [each | ({front.input: frame_range(front, each[front.input])} if front else {}) for each in profiles]


def outer(workload: Workload) -> Workload:
    """Return the workload as its engine has it: between its ends, and fed with frames."""
    if not (ends := workload.ends):
        return workload
    original, model = with_ends(workload.original, ends), with_ends(workload.model, ends)
    profiles, data = outer_profiles(workload.profiles, ends.front), cache(lambda: workload.data.frames)
    return replace(workload, original=original, model=model, profiles=profiles, open_data=data, ends=Ends())


def front_alone(spec: TensorSpec, front: FrontEnd) -> ir.Model:
    """Return a model that gives what the front end makes for this input."""
    sizes = [size if size >= 0 else spec.symbol(axis) for axis, size in enumerate(spec.shape)]
    picture = ir.val(spec.name, ir.DataType.FLOAT, sizes)
    node = ir.node("Identity", [picture], outputs=[ir.val("trtkit/front", ir.DataType.FLOAT)], name="trtkit/front")
    graph = ir.Graph([picture], node.outputs, nodes=[node], opset_imports={"": OPSET}, name="front")
    take_frames(model := ir.Model(graph, ir_version=8), front)
    return model


def open_source(workload: Workload, source: Data, task: TaskOptions) -> Dataset:
    """Open data for the workload's model. Behind a front end, frames go through the very nodes that the engine gets."""
    front, inputs = workload.ends.front, input_specs(workload.model)
    first = outer_profiles(workload.profiles, front)[0]
    pairs = Pairs.of(output_shapes(workload.model), task)
    opened = partial(open_data, source, profile=first, model=workload.model, pairs=pairs)
    if front is None:
        return opened(inputs)
    spec = next(each for each in inputs if each.name == front.input)
    model = front_alone(spec, front)
    runner, output = OnnxRunner(model), name_of(model.graph.outputs[0])
    frames = opened([knowing(input_specs(model), Ends(front))[0] if each is spec else each for each in inputs])

    def run(frame: Array) -> Array:
        return runner.run({spec.name: frame})[output]

    return frames.behind(
        inputs, lambda each: ThroughFrontEnd(each, front, spec, workload.profiles[0][spec.name].opt, run)
    )
