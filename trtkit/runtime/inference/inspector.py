"""What TensorRT's engine inspector says about an engine's layers."""

import json
import logging
import re
from collections.abc import Iterable
from typing import Any

from trtkit.runtime.inference.loading import LoadedEngine

log = logging.getLogger(__name__)

# Entries are set apart by a control character or by nothing, and a node's name may hold brackets.
ONNX_LAYER = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\s*\[ONNX Layer: |\s*$)", re.DOTALL)
_PRODUCT_TYPE = re.compile("conv|gemm|matrixmultiply|fullyconnected|correlation", re.IGNORECASE)


def layer_information(engine: LoadedEngine, context: Any = None) -> dict[str, Any]:
    """Return the inspector's JSON. `Layers` holds objects if the engine was built with layer detail, and names if not.

    With an execution context whose input shapes are set, dynamic dimensions are resolved.
    """
    with engine.device.active():
        return read_inspector(engine.backend.trt, engine.native, context)


def read_inspector(trt: Any, native: Any, context: Any = None) -> dict[str, Any]:
    """Return the inspector's JSON for one of TensorRT's own engines, with no layers if it is unreadable."""
    inspector = native.create_engine_inspector()
    try:
        if context is not None:
            inspector.execution_context = context
        # TensorRT writes raw control characters into strings.
        information = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON) or "", strict=False)
    except ValueError:
        information = None
    if not isinstance(information, dict) or not isinstance(information.get("Layers"), list):
        log.warning("TensorRT gave no readable description of the engine's layers.")
        return {"Layers": []}
    return information


def has_int8_layer(information: dict[str, Any]) -> bool | None:
    """Return whether any layer computes in INT8, or None if no types are given, as without layer detail."""
    signs: set[bool] = set()
    for layer in information["Layers"]:
        if isinstance(layer, dict) and layer.get("LayerType") not in ("Reformat", "NoOp"):
            signs |= _signs_of_int8(layer, layer.get("Inputs", ()))
    return any(signs) if signs else None


def products_in_int8(information: dict[str, Any]) -> dict[str, set[bool | None]]:
    """Return, for each ONNX node in a convolution or a matrix product, whether each such kernel computes in INT8.

    It is None where the description does not tell. A compiled subgraph hides its kernels, so its nodes are absent.
    """
    found: dict[str, set[bool | None]] = {}
    for layer in information["Layers"]:
        if isinstance(layer, dict) and _PRODUCT_TYPE.search(str(layer.get("LayerType"))):
            signs = _signs_of_int8(layer, layer.get("Inputs", ())[:1])  # a further input may be a residual
            nodes = ONNX_LAYER.findall(str(layer.get("Metadata"))) + re.split(r" \+ | \|\| ", str(layer.get("Name")))
            for node in nodes:
                found.setdefault(node, set()).update(signs or {None})
    return found


def _signs_of_int8(layer: dict[str, Any], inputs: Iterable[Any]) -> set[bool]:
    """Return whether it is INT8, for each of these inputs, the layer's weights and its kernel that shows a type."""
    # With dynamic shapes a tensor may have no format, and then only the weights and the kernel tell.
    operands = [*inputs, *(value for key, value in layer.items() if key.endswith("Weights"))]
    present = [each for each in operands if isinstance(each, dict) and each.get("Count") != 0]
    types = [str(each[key]) for each in present for key in ("Format/Datatype", "Datatype", "Type") if key in each]
    types += re.findall("i8i8", str(layer.get("TacticName")))
    return {bool(re.search(r"\b(int8|i8i8)\b", text, re.IGNORECASE)) for text in types if not text.startswith("N/A")}


def names_in(information: dict[str, Any]) -> list[str]:
    return [str(layer.get("Name", "") if isinstance(layer, dict) else layer) for layer in information["Layers"]]
