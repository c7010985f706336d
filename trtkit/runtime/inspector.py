"""What TensorRT's engine inspector says about an engine's layers."""

import json
import logging
from typing import Any

from trtkit.runtime.loading import LoadedEngine

log = logging.getLogger(__name__)


def layer_information(engine: LoadedEngine, context: Any = None) -> dict[str, Any]:
    """The inspector's JSON. `Layers` holds objects if the engine was built with layer detail, and names if not.

    With an execution context whose input shapes are set, dynamic dimensions are resolved.
    """
    with engine.device.active():
        return read_inspector(engine.backend.trt, engine.native, context)


def read_inspector(trt: Any, native: Any, context: Any = None) -> dict[str, Any]:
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


def names_in(information: dict[str, Any]) -> list[str]:
    return [str(layer.get("Name", "") if isinstance(layer, dict) else layer) for layer in information["Layers"]]
