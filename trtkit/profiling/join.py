"""Layer times joined with the engine inspector's description, and traced back to ONNX nodes."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from trtkit.core.record import Record
from trtkit.core.results import summaries_of
from trtkit.core.shapes import show
from trtkit.profiler import LayerTime
from trtkit.profiling.results import Layer
from trtkit.runtime.inference.inspector import ONNX_LAYER

# The inspector spells types in several ways: "Half", "FP16", or a sentence such as "Row major linear FP32".
_TYPES = {
    "BF16": "bf16|bfloat16",
    "FP16": "fp16|half|float16",
    "FP8": r"fp8\w*",
    "FP4": r"fp4\w*",
    "FP32": "fp32|float|float32",
    "INT8": "int8",
    "INT4": "int4",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_NOT_ARITHMETIC = ("UINT8", "INT32", "INT64", "BOOL")
_FOREIGN = re.compile(r"\{ForeignNode\[(.*)\]\}", re.DOTALL)
_PROFILE_SUFFIX = re.compile(r" \[profile \d+\]")
# trtkit's casts are named after a tensor. Only those of an exporter's tensors are sure not to be the user's nodes.
_ADDED_NODE = re.compile(r".*(/quantize|/dequantize|/rescale|_output_\d+(_fp16|_bf16|_fp32)+)(_\d+)?", re.DOTALL)
_CONSTANT = re.compile(r".*([./](weight|bias|scale|zero|factors|mask|(rescaled_)?\d+)|_output_\d+)|onnx::.*", re.DOTALL)
_INTERNAL_NAME = re.compile(r"\(Unnamed Layer|__my|ONNXTRT_|reshape_(before|after)_|\[trainStation")
_REFORMAT_BESIDE = re.compile(r"Reformatting CopyNode for (In|Out)put Tensor \d+ to (.*)", re.DOTALL)
_REFORMAT_NAMES = ("Reformatting CopyNode", "Reformat ")


def join(
    times: Iterable[LayerTime], information: Mapping[str, Any] | None, record: Record | None = None
) -> list[Layer]:
    """Join each layer's times with its description, the nth of a name with the nth. Without one, the name is read."""
    described: dict[str, deque[dict[str, Any]]] = {}
    for entry in information["Layers"] if information else ():
        if isinstance(entry, dict):
            described.setdefault(plain_name(str(entry.get("Name"))), deque()).append(entry)
    layers = []
    for row in times:
        layer = Layer(**vars(row), type=_type_from_name(row.name), nodes=_nodes_from_name(row.name))
        if entries := described.get(plain_name(row.name)):
            layer = _describe(layer, entries.popleft() if len(entries) > 1 else entries[0])
        if record:
            layer = replace(layer, nodes=_own(own for node in layer.nodes for own in record.origins.get(node, [node])))
            layer = replace(layer, modules={n: record.modules[n] for n in layer.nodes if n in record.modules})
        layers.append(replace(layer, reason=_reason(layer, record)))
    return layers


def plain_name(name: str) -> str:
    """Return a layer's name without the ` [profile N]` that TensorRT adds."""
    return _PROFILE_SUFFIX.sub("", name)


def brief_name(name: str) -> str:
    """Shorten a reformat's name, which quotes the whole of its neighbour's, to that layer's first node."""
    if not (match := _REFORMAT_BESIDE.fullmatch(name)):
        return name
    return f"Reformat {'into' if match[1] == 'In' else 'after'} {(*_nodes_from_name(match[2]), match[2])[0]}"


def is_reformat(layer: Layer) -> bool:
    return layer.type == "Reformat"


def is_opaque(layer: Layer) -> bool:
    """Return whether it is a whole subgraph that TensorRT's compiler, Myelin, times as one."""
    return layer.type == "Myelin"


def _describe(layer: Layer, entry: Mapping[str, Any]) -> Layer:
    inputs, outputs = (_tensors(entry.get(side)) for side in ("Inputs", "Outputs"))
    told = _own(ONNX_LAYER.findall(str(entry.get("Metadata", ""))))
    tactic = entry.get("TacticName") or entry.get("TacticValue")
    layer = replace(
        layer,
        type=str(entry["LayerType"]) if entry.get("LayerType") else layer.type,
        inputs=tuple(map(_show_tensor, inputs)),
        outputs=tuple(map(_show_tensor, outputs)),
        tactic=str(tactic) if tactic and not re.fullmatch("0x0+", str(tactic)) else None,
    )
    # A compiled subgraph has precisions of its own inside, of which its inputs and outputs say nothing.
    precision = None if is_opaque(layer) else _precision([*inputs, *outputs])
    return replace(layer, precision=precision, nodes=told or (() if is_reformat(layer) else layer.nodes))


def _tensors(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _type_of(tensor: Mapping[str, Any]) -> str | None:
    text = str(tensor.get("Datatype") or tensor.get("DataType") or tensor.get("Format/Datatype"))
    return next((name for name, words in _TYPES.items() if re.search(rf"\b({words})\b", text, re.IGNORECASE)), None)


def _precision(tensors: Iterable[Mapping[str, Any]]) -> str | None:
    """Return the type of the first operand that holds numbers rather than indices or flags."""
    types = [kind for kind in map(_type_of, tensors) if kind]
    return next((kind for kind in types if kind not in _NOT_ARITHMETIC), types[0] if types else None)


def _show_tensor(tensor: Mapping[str, Any]) -> str:
    dims = tensor.get("Dimensions")
    shape = show(dims) if isinstance(dims, list) and all(isinstance(size, int) for size in dims) else "?"
    return f"{shape} {_type_of(tensor) or ''}".strip()


def _type_from_name(name: str) -> str | None:
    return "Reformat" if name.startswith(_REFORMAT_NAMES) else "Myelin" if _FOREIGN.match(name) else None


def _nodes_from_name(name: str) -> tuple[str, ...]:
    """Return the nodes in a layer's name: a fused layer's parts, or a compiled subgraph's first and last."""
    if name.startswith(_REFORMAT_NAMES):
        return ()
    name = re.sub(r"_myl\d+_\d+$", "", plain_name(name))
    if foreign := _FOREIGN.match(name):
        first, _, last = foreign[1].partition("...")
        name = " + ".join([*(part for part in first.split(" + ") if not _is_constant(part, last)), last])
    if "PWN(" in name:
        name = re.sub(r"PWN\(|\)+(?=$|, | \+ )", "", name).replace(", ", " + ")
    parts = re.split(r" \+ | \|\| ", name)
    # An INT8 layer's name starts with its weights and the node that quantizes them.
    if len(parts) > 2 and re.fullmatch(re.escape(parts[0]) + r"[/_](q|quantize\w*)", parts[1], re.IGNORECASE):
        parts = parts[2:]
    return _own(part for part in parts if not _INTERNAL_NAME.match(part))


def _is_constant(name: str, last_node: str) -> bool:
    """Return whether a part of a subgraph's name is a weight. TensorRT names a weight's layer after it."""
    styles = ("/", "node_")  # how torch's two exporters begin the names of nodes
    return bool(_CONSTANT.fullmatch(name)) or (last_node.startswith(styles) and not name.startswith(styles))


def _own(nodes: Iterable[str]) -> tuple[str, ...]:
    """Return each node once, without those that trtkit added, which the user's model does not have."""
    return tuple(node for node in dict.fromkeys(nodes) if node and not _ADDED_NODE.fullmatch(node))


def _reason(layer: Layer, record: Record | None) -> str | None:
    if record is None or layer.precision in ("INT8", "FP8"):
        return None
    recorded = [
        *(each.float_nodes for each in summaries_of(record).values()),
        {} if layer.precision == "FP16" else record.fp32_nodes,
    ]
    reasons = dict.fromkeys(why[node] for why in recorded for node in layer.nodes if node in why)
    return "; ".join(reasons) or None
