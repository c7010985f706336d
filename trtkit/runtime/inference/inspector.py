"""What TensorRT's engine inspector says about an engine's layers."""

import json
import logging
import re
from typing import Any

from trtkit.runtime.inference.loading import LoadedEngine

log = logging.getLogger(__name__)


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
    types = []
    for layer in information["Layers"]:
        if isinstance(layer, dict) and layer.get("LayerType") not in ("Reformat", "NoOp"):
            # With dynamic shapes a tensor may have no format, and then only the weights and the kernel tell.
            operands = [*layer.get("Inputs", ()), *(value for key, value in layer.items() if key.endswith("Weights"))]
            keys = ("Format/Datatype", "Datatype", "Type")
            types += [str(each[key]) for each in operands if isinstance(each, dict) for key in keys if key in each]
            types += re.findall("i8i8", str(layer.get("TacticName")))
    types = [text for text in types if not text.startswith("N/A")]
    return any(re.search(r"\b(int8|i8i8)\b", text, re.IGNORECASE) for text in types) if types else None


def names_in(information: dict[str, Any]) -> list[str]:
    return [str(layer.get("Name", "") if isinstance(layer, dict) else layer) for layer in information["Layers"]]
