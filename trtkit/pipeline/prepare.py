"""Preparing: from a spec to its float model, in operators that TensorRT has, with the shapes and the data."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import onnx
import onnx_ir as ir

from trtkit.core import files, names
from trtkit.core.arrays import Arrays
from trtkit.core.ends import Ends
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.names import listing
from trtkit.core.shapes import ShapeProfile, named_sizes, opt_shapes, resolve_profiles
from trtkit.data.dataset import Dataset
from trtkit.data.fixed_values import fixed_arrays
from trtkit.data.freezing import freeze
from trtkit.execution.equivalence import OutputCheck, seeded_feed
from trtkit.execution.onnx_runner import CannotRun, OnnxRunner
from trtkit.execution.workload import Workload
from trtkit.graph.dimensions import forget_names
from trtkit.graph.edit import input_specs, name_of, tensors
from trtkit.graph.load import load_model, model_files
from trtkit.graph.lowerings import Lowering, lowerings
from trtkit.graph.ops import EVERYDAY, QDQ
from trtkit.graph.opsets import opset_of, upgrade
from trtkit.graph.origins import Origins, set_origins
from trtkit.graph.passes import LEAST_OPSET
from trtkit.graph.widening import half_nodes, note_io_types, widen
from trtkit.pipeline.ends import find_front_end, open_source, own_frames, with_back_end
from trtkit.pipeline.preflight.profile_sizes import require_runnable
from trtkit.pipeline.preflight.requirements import require_writable
from trtkit.pipeline.preprocessing import find_preprocessing
from trtkit.pipeline.synthetic import for_front_end, source_of_samples
from trtkit.quantization.formats import INT8
from trtkit.runtime.backend import Backend
from trtkit.runtime.plugins.registry import implemented_ops
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Source, with_found

log = logging.getLogger(__name__)

# A round can settle more for the next, as a branch that is inlined does for those inside it. The limit only ends a
# circle of rewrites, since it is far deeper than exporters nest.
MAX_ROUNDS = 16
_LAYER_NORM_OPSET = 17


def prepare(spec: BuildSpec, backend: Backend | None = None, opset: int | None = None) -> Workload:
    """Load the model, with the inputs and outputs that the spec asks for, in a form that the `backend` can build.

    Operators from after the `opset` are replaced by their definitions.
    """
    precision, data = spec.precision, spec.data
    sources = model_files(spec.model, spec.weights)
    require_writable(spec, sources)
    digest = files.digest_all(sources)
    model = load_model(spec.model, spec.weights, spec.shapes)
    given_shapes = freeze(model, spec.options.freeze, spec.shapes)
    if isinstance(data, Source):  # an FP32 build never opens its data, and would pass over a mistake
        fixed_arrays(data.feed, input_specs(model), "--feed")
    has_pairs = any(node.op_type in QDQ for node in model.graph.all_nodes())
    has_ends = spec.options.frame or spec.options.decode
    if precision.quantized or precision.half == "bf16" or has_ends or (precision.half and has_pairs):
        model = checked_upgrade(model, INT8.opset)
    profiles = resolve_profiles(input_specs(model), own_frames(spec, model) or given_shapes)
    _untie_contradictions(model, profiles)
    outputs = list(map(name_of, model.graph.outputs))
    _add_outputs(model, spec.options.extra_outputs)
    halves = _widen(spec, model)
    found = find_preprocessing(spec, model, profiles[0])
    data = for_front_end(spec, model, profiles[0], with_found(data, found))
    ends = Ends(find_front_end(spec, model, data, profiles))
    set_origins(model, Origins())  # a model that trtkit wrote is now the user's own

    @cache
    def open_data() -> Dataset:
        return open_source(ready, source_of_samples(spec, ready), spec.task)

    workload = Workload(
        model,
        model,
        profiles,
        data,
        spec.options,
        sources,
        digest,
        open_data,
        half_nodes=halves,
        found=found,
        gpu=None if precision.calibrate_on == "cpu" else spec.options.device,
        ends=ends,
    )
    # With no engine to build and no --shape, the profile is only a default, which the written model must outlive.
    binding = profiles if backend or spec.shapes else ()
    require_runnable(workload, binding)
    # An engine takes no shape outside its profiles, but a model that is written takes all that it declares.
    lacks = _lacks(backend) if opset is None else lambda op: not onnx.defs.has(op, opset)
    ready: Workload = _lower(workload, lowerings(lacks), binding, bool(backend) and not spec.save_onnx)
    return with_back_end(spec, ready, outputs)


def _lacks(backend: Backend | None) -> Callable[[str], bool]:
    """Return a test for the operators that the parser lacks. That takes seconds to start, so it is asked once."""

    @cache
    def lacking() -> set[str]:
        every = {schema.name for schema in onnx.defs.get_all_schemas()}
        return every - implemented_ops(backend, every) if backend else set()

    return lambda op: op not in EVERYDAY and op in lacking()


def _widen(spec: BuildSpec, model: ir.Model) -> dict[str, ir.DataType]:
    """Widen a model that is stored in half precision, unless it is only to be built as it is. Return those nodes."""
    halves, precision = half_nodes(model), spec.precision
    if (
        halves
        and precision.label == "FP32"
        and not (precision.keep_fp32 or precision.layer_precision or spec.check.gated)
    ):
        log.info("The model is in half precision, and is taken as it is. --fp16 would check it for overflow.")
        return {}
    if halves:
        note_io_types(model)
        widen(model)
    return halves


def _untie_contradictions(model: ir.Model, profiles: Sequence[ShapeProfile]) -> None:
    """Forget a name that an exporter gave to unrelated sizes, if the model runs with them apart."""
    for profile in profiles:
        clashes = {name: sizes for name, sizes in named_sizes(input_specs(model), profile).items() if len(sizes) > 1}
        if not clashes:
            continue
        inputs = [spec.name for spec in input_specs(model) if clashes.keys() & map(spec.symbol, range(len(spec.shape)))]
        given = f"--shape gives the dimension {listing(map(repr, clashes))} different sizes in {listing(inputs)}"
        forget_names(model, clashes)
        try:
            OnnxRunner(model).run(seeded_feed(model, opt_shapes(profile)))
        except CannotRun:
            pass
        except TrtkitError as error:
            raise InputError(f"{given}, and the model does not run so. One --shape is enough to set it.") from error
        log.info("%s, so that name ties nothing together.", given)


def checked_upgrade(model: ir.Model, opset: int) -> ir.Model:
    """Upgrade the model and compare it with the original, since ONNX's converter gets some operators wrong."""
    upgraded = upgrade(model, opset)
    check = OutputCheck(model, lambda each: OnnxRunner(each).run(seeded_feed(model)), "upgraded")
    if upgraded is not model and (fault := check.fault(upgraded)):
        raise InputError(f"Upgrading the model from opset {opset_of(model)} {fault}. Export it at opset 13 or later.")
    return upgraded


def _add_outputs(model: ir.Model, globs: Sequence[str]) -> None:
    computed = {name: value for name, value in tensors(model).items() if value.producer()}
    for name in names.select(globs, list(computed), "--extra-output", "tensor"):
        if computed[name].type is None:
            raise InputError(f"The type of '{name}' cannot be inferred, so it cannot be an --extra-output.")
        if not computed[name].is_graph_output():
            model.graph.outputs.append(computed[name])


def _lower(
    workload: Workload, lowerings: Sequence[Lowering], profiles: Sequence[ShapeProfile], within_ranges: bool
) -> Workload:
    """Return the workload with a model that TensorRT has every operator for, as far as the passes can make it so.

    A pass may rely on a size that the `profiles` fix, which then becomes static. See `Settled` for `within_ranges`.
    """
    model, rewrites = workload.model, dict[str, int]()
    # onnxruntime's optimizer writes LayerNormalization into opsets that do not have it.
    early = opset_of(model) < _LAYER_NORM_OPSET and any(n.op_type == "LayerNormalization" for n in model.graph)
    if not (early or any(_wanted(model, each) for each in lowerings)):
        return workload
    try:
        model = upgrade(model, _LAYER_NORM_OPSET if early else LEAST_OPSET)
    except InputError as error:
        log.info("The model is not rewritten. %s", error)
        return workload
    shapes = opt_shapes(workload.profiles[0])

    def outputs(each: ir.Model) -> Arrays:
        widen(each := workload.runnable(each).clone())  # in half precision, the two would round at different places
        return OnnxRunner(each).run(seeded_feed(each, shapes))

    pending, check = list(lowerings), OutputCheck(workload.model, outputs, "rewritten")
    for _ in range(MAX_ROUNDS):
        before = model
        for each in list(pending):
            if not _wanted(model, each):
                continue
            try:
                rewritten, count, fixed = each.apply(model, profiles, within_ranges)
                fault = check.fault(rewritten) if count else None
            except Exception as error:  # a malformed node may raise anything, and is for the parser to explain
                count, fault = 0, f"failed: {str(error).rstrip('.')}"
            if fault:
                log.warning("The rewrite of %s is dropped, since it %s.", each.name, fault)
                pending.remove(each)
            if fault or not count:
                continue
            if fixed:
                sizes = listing(f"axis {axis} of '{name}' at {size}" for (name, axis), size in fixed.items())
                log.info("The rewrite of %s fixes %s.", each.name, sizes)
            model, rewrites[each.name] = rewritten, rewrites.get(each.name, 0) + count
        if model is before:
            break
    if not (rewrites or early):
        return workload
    present = {node.name for node in model.graph.all_nodes()}
    removed = [name_of(node) for node in workload.model.graph.all_nodes() if node.name not in present]
    return replace(workload, original=model, model=model, rewrites=rewrites, removed_nodes=removed)


def _wanted(model: ir.Model, lowering: Lowering) -> bool:
    return any(map(lowering.matches, model.graph.all_nodes()))
