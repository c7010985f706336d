"""Refusing, before any work, a model that this TensorRT cannot build. Every node at fault is named, with a remedy."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.names import fits_any, listing
from trtkit.execution.engine_runner import parser_source
from trtkit.execution.workload import Workload
from trtkit.graph.edit import constant, name_of, operand
from trtkit.graph.inference import is_standard
from trtkit.graph.isolation import alone, form_of
from trtkit.graph.lowerings.antialiasing import is_antialiased
from trtkit.graph.lowerings.partial_sort import MAX_K
from trtkit.graph.lowerings.sequences import SEQUENCE_OPERATORS
from trtkit.graph.old_parser import ignored_part
from trtkit.graph.ops import EVERYDAY, subgraphs
from trtkit.graph.origins import origins_of
from trtkit.graph.passes import Pass
from trtkit.graph.passes.fold_constants import fold_constants
from trtkit.graph.passes.rewriter import Setting
from trtkit.graph.patterns import integers, made_by
from trtkit.graph.sizes import deciding_inputs, inputs_that_size, settling_options
from trtkit.quantization.existing import is_quantized
from trtkit.runtime.backend import Backend
from trtkit.runtime.building.compile import parser_problems
from trtkit.runtime.plugins.registry import require_op

_REPLACE = "Export the model without it, or with that step moved into your own code"
_FIX_SIZES = "trtkit rewrites it where its sizes are fixed: give --shape one size, or --freeze the inputs that set them"
_NO_LISTS = "Give --shape one size if that fixes the list's length, or else export the model with a tensor in its place"
_UNFUSED = "Use the model from before onnxruntime's optimizer ran"
_REMEDIES = {
    "Attention": _FIX_SIZES,
    "Col2Im": _FIX_SIZES,
    "MaxPool": "Export the model without the indices",
    "Resize": "If it is antialiased, give --shape one height and width, or export the model with antialias=False",
    **dict.fromkeys(SEQUENCE_OPERATORS, _NO_LISTS),
}
# What TensorRT 10 builds, and TensorRT-RTX or 8.6 does not.
_IN_TENSORRT_10 = ("Hardmax", "IsInf", "NonMaxSuppression", "NonZero", "RoiAlign", "ScatterElements")
_TELLING = ("antialias", "mode", "reduction")
_PLAIN_TYPES = {ir.DataType[name] for name in ("FLOAT", "FLOAT16", "INT32", "INT64", "BOOL")}


@dataclass(frozen=True)
class Fault:
    """Why a node cannot be built. `elsewhere` says that another TensorRT would do."""

    node: ir.Node | None
    reason: str
    remedy: str
    elsewhere: bool = False


def require_supported(workload: Workload, backend: Backend) -> None:
    """Fail on the nodes that this TensorRT cannot build. Call `load_plugins` first."""
    model = workload.model
    is_quantized(model)  # which explains a form of quantization that TensorRT cannot use
    _require_fixed_sizes(workload)
    faults = _faults(model, workload, backend)
    # A node that only computes a constant never reaches TensorRT.
    if faults and workload.options.optimize and (folded := _folded(model)) is not model:
        faults = _faults(model := folded, workload, backend)
    if not faults:
        return
    groups: dict[tuple[str, str, str], list[str]] = {}
    for fault in faults:
        users = origins_of(model).of_node(name_of(fault.node)) if fault.node else ()
        groups.setdefault((_kind(fault.node), fault.reason, fault.remedy), []).extend(map(repr, users))
    lines = [
        f"At {_place(kind, list(dict.fromkeys(nodes)))}: {reason}. {remedy}."
        for (kind, reason, remedy), nodes in groups.items()
    ]
    error = UnsupportedError if all(fault.elsewhere for fault in faults) else InputError
    raise error(" ".join([f"{backend} cannot build this model.", *lines]))


def _folded(model: ir.Model) -> ir.Model:
    try:
        return Pass("constant-nodes", "constant nodes", fold_constants).apply(model, Setting())[0]
    except Exception:  # on a graph that it cannot handle, the library may raise anything
        return model


def _kind(node: ir.Node | None) -> str:
    if node is None:
        return "the graph"
    told = [f"{name}={node.attributes[name].value}" for name in _TELLING if name in node.attributes]
    return ", ".join([node.op_type, *told])


def _place(kind: str, nodes: list[str]) -> str:
    return f"{'nodes' if len(nodes) > 1 else 'node'} {listing(nodes)} ({kind})" if nodes else kind


def _require_fixed_sizes(workload: Workload) -> None:
    if not (sizing := inputs_that_size(workload.model)):
        return
    data, fed = workload.data, getattr(workload.source, "feed", ())
    known = [name_of(value) for value in sizing if not data.synthetic or fits_any(name_of(value), fed)]
    inputs = {value: node for value, node in sizing.items() if value.dtype and value.dtype.is_floating_point()}
    if not inputs:
        if unknown := [name_of(value) for value in sizing if value.name not in known]:
            options = " ".join(f"--freeze {name}:VALUE" for name in unknown)
            raise InputError(
                f"Input {listing(map(repr, unknown))} holds a shape. Give --data that contains its value, or {options}."
            )
        return
    feed = next(data.batches(1)).feed if all(value.name in known for value in inputs) else {}
    values = {value: ",".join(f"{x:g}" for x in feed[name_of(value)].flat) if feed else "VALUE" for value in inputs}
    causes = [f"'{value.name}' sets the size of the {node.op_type} '{node.name}'" for value, node in inputs.items()]
    raise InputError(
        f"The input {' and '.join(causes)}, and TensorRT takes no size from a float input. Make it a constant with "
        + " ".join(f"--freeze {value.name}:{text}" for value, text in values.items())
        + (", which is its value in the first sample." if feed else ".")
    )


def _faults(model: ir.Model, workload: Workload, backend: Backend) -> list[Fault]:
    unusual = [node for node in model.graph.all_nodes() if not _is_everyday(node)]
    faults = [fault for node in unusual for fault in _known_faults(node, backend, workload.shapes_vary)]
    for node in () if backend.can.opset_18 else model.graph.all_nodes():
        if ignored := ignored_part(node):
            faults.append(Fault(node, f"it would ignore its {ignored}", _other_tensorrt(backend), elsewhere=True))
    # Starting a parser takes seconds on some TensorRTs, and it needs a copy of the weights.
    if not unusual:
        return faults

    def problems(part: ir.Model) -> list[str]:
        with parser_source(part, backend) as source:
            return parser_problems(backend, source, workload.options, strongly_typed=False)

    if not (whole := problems(model)):
        return faults
    # The parser stops at the first of most faults, and does not always say where. So each form is also tried alone.
    rest = [node for node in unusual if node not in {fault.node for fault in faults}]
    verdicts: dict[object, list[str]] = {}
    for node in rest:
        if (form := form_of(node)) not in verdicts:
            verdicts[form] = problems(part) if (part := alone(model, node)) else []
        faults += [_rejected(node, problem, backend) for problem in verdicts[form][:1]]
    blamed = {fault.node for fault in faults}
    for problem in whole:
        named = next((node for node in model.graph.all_nodes() if problem.startswith(f"node '{node.name}' (")), None)
        if not (named in blamed or (named is None and faults)):
            faults.append(_rejected(named, problem, backend))
    return faults


def _is_everyday(node: ir.Node) -> bool:
    if node.domain or node.op_type not in EVERYDAY or (node.op_type == "MaxPool" and len(node.outputs) > 1):
        return False
    if node.op_type == "Resize" and (
        is_antialiased(node) or node.attributes.get_string("mode", "nearest") != "nearest"
    ):
        return False
    types = {value.dtype for value in (*node.inputs, *node.outputs) if value is not None and value.dtype}
    return types <= _PLAIN_TYPES or node.op_type.endswith("uantizeLinear")


def _other_tensorrt(backend: Backend) -> str:
    other = "TensorRT (`pip install tensorrt`, on a machine with a GPU)" if backend.name == "rtx" else "TensorRT 10"
    return f"Build with {other}, or export the model without it"


def _known_faults(node: ir.Node, backend: Backend, is_ranged: bool) -> Iterator[Fault]:
    """Yield the faults that the parser would let through, or would blame on a plugin."""
    count = constant(operand(node, 1)) if node.op_type == "TopK" else None
    if count is not None and count.item() > MAX_K:
        yield Fault(node, f"it keeps {count.item()} values", f"Export the model so that it keeps {MAX_K} at most")
    elif node.op_type == "NonMaxSuppression" and backend.name == "rtx":
        yield Fault(
            node, "it has no such layer", f"--decode replaces a final one. {_other_tensorrt(backend)}", elsewhere=True
        )
    elif node.op_type == "If" and (is_ranged or deciding_inputs(node.inputs[0])) and _ranks_differ(node):
        remedy = f"Settle its condition with {how}" if (how := settling_options(node)) else _REPLACE
        if is_ranged and not deciding_inputs(node.inputs[0]):
            remedy += ". With --save-onnx that must be one size, since the file cannot declare a range"
        yield Fault(node, "its branches give results of different ranks", remedy)
    elif not is_standard(node):
        try:
            require_op(backend, node.op_type)
        except TrtkitError as error:
            if node.domain.startswith("com.microsoft"):
                yield Fault(node, "onnxruntime's optimizer made it", _UNFUSED)
            else:
                reason, _, remedy = str(error).rstrip(".").partition(". ")
                yield Fault(node, reason[0].lower() + reason[1:], remedy, isinstance(error, UnsupportedError))


def _ranks_differ(branch: ir.Node) -> bool:
    pairs = zip(*(graph.outputs for graph in subgraphs(branch)), strict=False)
    return any(len(set(map(_rank, pair)) - {None}) > 1 for pair in pairs)


def _rank(value: ir.Value) -> int | None:
    """Return a value's rank. Inference misses the axes of a Squeeze in a branch, which the outer graph holds."""
    if value.shape is not None:
        return len(value.shape)
    squeeze = made_by(value, "Squeeze")
    source, axes = (squeeze.inputs[0], integers(squeeze, "axes", 1)) if squeeze else (None, None)
    return len(source.shape) - len(axes) if source is not None and source.shape is not None and axes else None


def _rejected(node: ir.Node | None, problem: str, backend: Backend) -> Fault:
    reason = problem.partition("): " if problem.startswith("node '") else ": ")[2] or problem
    if node is not None and is_standard(node) and "plugin" in reason.lower():
        reason = "it does not implement this operator"
    if node is not None and node.domain.startswith("com.microsoft"):
        return Fault(node, reason, _UNFUSED)
    is_tensorrt_10 = backend.name != "rtx" and backend.can.strong_typing
    if node is not None and node.op_type in _IN_TENSORRT_10 and not is_tensorrt_10:
        return Fault(node, reason, _other_tensorrt(backend), elsewhere=True)
    return Fault(node, reason, _REMEDIES.get(node.op_type if node else "", _REPLACE))
