"""`dump_tensors`: run an engine or a model once, and write the tensors inside it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import onnx_ir as ir

from trtkit.core import files, progress
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.record import is_engine, read_record
from trtkit.core.scratch import temporary
from trtkit.core.shapes import ShapeProfile, Shapes, TensorSpec, as_texts
from trtkit.data import batching
from trtkit.data.dataset import Batch
from trtkit.data.freezing import without_frozen
from trtkit.data.tensor_files.folder import older_dump
from trtkit.data.tensor_files.summary import INPUTS, DumpedTensor
from trtkit.debug_writer import DebugWriter, check_formats
from trtkit.debugging.dumping import selection
from trtkit.debugging.dumping.like import Reproduction, reproduce, spec_like
from trtkit.debugging.dumping.sources import build_debug_engine, open_engine, simulate
from trtkit.evaluation.conventions import as_the_model_takes
from trtkit.execution.outputs import require_inputs_kept, require_outputs
from trtkit.execution.runnable import load_runnable, recorded_model
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.modules import tensor_globs
from trtkit.pipeline.preflight.requirements import inputs_of
from trtkit.sources.info import informed_run
from trtkit.sources.resolve import resolve
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data, ImageFolder, RandomData
from trtkit.spec.options import BuilderOptions, Check, Precision, changed
from trtkit.spec.tasks import TaskOptions

log = logging.getLogger(__name__)

MAX_ARRAY_SAMPLES = 8  # so few arrays are likely the very batch that goes wrong, and more a calibration set


@dataclass(frozen=True)
class Dump:
    """What was dumped. `skipped` has the model's tensors that could not be, each with the reason.

    `changes_fusion` says that marking kept layers apart, so that this is not quite the engine that would be deployed.
    """

    folder: Path
    source: str
    runtime: str
    precision: str | None
    data: str
    samples: tuple[str, ...]
    tensors: tuple[DumpedTensor, ...]
    skipped: dict[str, str]
    first_non_finite: str | None
    changes_fusion: bool
    like: Reproduction | None


@files.protecting()
def dump_tensors(
    source: PathLike,
    output: PathLike,
    *,
    tensors: Sequence[str] = (),
    formats: Sequence[str] = ("npy",),
    assigned: Mapping[str, PathLike] | None = None,
    runtime: Literal["tensorrt", "onnxruntime"] = "tensorrt",
    precision: Precision = Precision(),
    like: PathLike | None = None,
    data: Data = None,
    shapes: Shapes = (),
    check: Check = Check(),
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
) -> Dump:
    """Run an engine or a model on the first batch of `data`, and write its tensors into the folder `output`.

    `tensors` holds globs; with none, all that can be dumped is. With no `formats`, only the summary is written.
    A model gets a debug engine, or a simulation in onnxruntime, in just that `precision` and with no default gate, or
    as the engine `like` was built.
    """
    source, output = resolve(source), Path(output)
    globs = [*([tensors] if isinstance(tensors, str) else tensors), *options.debug_tensors]
    globs += list(assigned or ()) if globs else []
    formats = check_formats(formats)
    data = list(data) if isinstance(data, Iterator) else data  # calibration reads it too
    data, shapes, info = informed_run([*map(Path, filter(None, [like])), source], data, shapes)
    spec = BuildSpec(
        source, None, precision, data, shapes, check, options, weights, task=TaskOptions(_info=info), info=info
    )
    from_engine = is_engine(source)
    _check_request(source, from_engine, runtime, spec, like)
    if like is None:  # a default gate would hide the fault that the dump is to show
        spec = replace(spec, precision=precision.with_default_fp16(False), check=replace(check, gate=False))
    else:
        spec = spec_like(Path(like), spec)
        data, shapes = spec.data if data is None else data, shapes or spec.shapes
    shapes = without_frozen(shapes, spec.options.freeze)
    inputs = [like, data, *inputs_of(spec)]
    require_outputs((assigned or {}).values(), [*inputs, *spec.cache_files, spec.options.timing_cache])
    # The folder is refused before the long build. A dump that is run again on its own inputs writes those back.
    require_inputs_kept([path for path in older_dump(output) if path.name != INPUTS or not formats], inputs)
    with ExitStack() as stack:
        kept: list[str] = []
        if from_engine:
            model = recorded_model(read_record(source), options.plugins)
            globs = tensor_globs(globs, model)
            opened = open_engine(source, globs, options, model, stack)
        else:
            model = load_runnable(source, spec.weights, spec.shapes, spec.options.plugins, spec.options.freeze)
            globs = tensor_globs(globs, model)
            kept = [name_of(value) for value in model.graph.outputs] if like is not None else []
            scratch = stack.enter_context(temporary())
            if not shapes:
                feed = _first_batch(data, input_specs(model), shapes, (), model)[0].feed
                dynamic = {spec.name: feed[spec.name].shape for spec in input_specs(model) if -1 in spec.shape}
                spec = replace(spec, shapes=[*as_texts(spec.shapes), *as_texts(dynamic)])
            if like is None and not spec.front_option:
                data = as_the_model_takes(data, model, without_frozen(spec.shapes, spec.options.freeze))
            if runtime == "onnxruntime":
                opened = simulate(spec, model, globs, kept, scratch)
            else:
                opened = build_debug_engine(spec, model, globs, kept, scratch, stack)
        batch, description = _first_batch(data, opened.inputs, shapes, opened.profiles, model)
        files.require_distinct(older_dump(output), ())  # against what a data script has read
        metadata: dict[str, object] = {
            "runtime": runtime,
            "precision": opened.precision,
            "data": description,
            "samples": batch.labels,
        }
        if opened.model_path:
            metadata |= {
                "model": Path(opened.model_path).resolve(),
                "model_sha256": files.digest(opened.model_path),
                "weights": opened.weights and Path(opened.weights).resolve(),
            }
        metadata["quantized"] = opened.pairs
        outputs: dict[str, Array] = {}
        stack.enter_context(files.locked(output))
        writer = DebugWriter(output, formats=formats, assigned=assigned, engine_name=str(source), metadata=metadata)
        expected = sum(selection.matches(name, globs) for name in {*opened.marked, *opened.runner.outputs})
        with writer, progress.track("Dumping tensors", expected or None) as advance:

            def emit(name: str, array: Array) -> None:
                if name in kept:
                    outputs[name] = array
                if selection.matches(name, globs):
                    if formats and not writer.tensors:
                        writer.write_inputs(batch.feed)
                    writer.write(name, array)
                    advance(1)

            opened.runner.stream(batch.feed, emit)
            opened.verify()
    reproduction = None
    if like is not None and model is not None:
        if not (spec.front_option or spec.options.decode):
            reproduction = reproduce(Path(like), spec.options, model, batch.feed, outputs)
        else:
            log.warning("Cannot tell whether the fault of %s shows, since its ends are not the model's.", like)
    dumped = {tensor.name.removesuffix(selection.RESCALED) for tensor in writer.tensors}
    return Dump(
        folder=output,
        source=str(source),
        runtime=runtime,
        precision=opened.precision,
        data=description,
        samples=tuple(batch.labels),
        tensors=tuple(writer.tensors),
        skipped={
            name: why for name, why in opened.skipped.items() if name not in dumped and selection.matches(name, globs)
        },
        first_non_finite=next((t.name for t in writer.tensors if t.statistics.nan or t.statistics.inf), None),
        changes_fusion=opened.changes_fusion,
        like=reproduction,
    )


def _check_request(source: Path, from_engine: bool, runtime: str, spec: BuildSpec, like: PathLike | None) -> None:
    if runtime not in ("tensorrt", "onnxruntime"):
        raise InputError(f"--runtime must be tensorrt or onnxruntime, not {runtime!r}.")
    simulated = runtime == "onnxruntime"
    for option, given in (
        ("--runtime onnxruntime", simulated),
        ("--like", like is not None),
        ("A precision option", changed(spec.precision)),
        ("A check option", changed(spec.check)),
    ):
        if given and from_engine:
            raise InputError(f"{option} applies to a model, and {source} is an engine. Give the model it came from.")
    if simulated and spec.check.check_on == "engine":
        raise InputError("--check-on engine needs an engine, and --runtime onnxruntime builds none. Choose one.")
    if simulated and like is None and changed(spec.check) and spec.precision.label == "FP32":
        raise InputError("The float model on the CPU has nothing to check. Add a precision, or drop the check options.")


def _first_batch(
    data: Data, inputs: Sequence[TensorSpec], shapes: Shapes, profiles: Sequence[ShapeProfile], model: ir.Model | None
) -> tuple[Batch, str]:
    wanted = batching.wanted_shapes(inputs, shapes, profiles)
    dataset = batching.open_data(data, inputs, batching.wanted_profile(inputs, shapes, profiles), model)
    whole = not isinstance(data, ImageFolder | RandomData | None) and len(dataset) <= MAX_ARRAY_SAMPLES
    return next(batching.batches(dataset, wanted, len(dataset) if whole else 1)), dataset.description
