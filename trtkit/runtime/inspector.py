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
        inspector = engine.native.create_engine_inspector()
        if context is not None:
            inspector.execution_context = context
        try:
            text = inspector.get_engine_information(engine.backend.trt.LayerInformationFormat.JSON)
        except UnicodeDecodeError:  # the bindings fail on a name that is not UTF-8
            text = None
        finally:
            del inspector
    try:
        # TensorRT writes raw control characters into strings.
        information = json.loads(text or "", strict=False)
    except ValueError:
        information = None
    if not isinstance(information, dict) or not isinstance(information.get("Layers"), list):
        log.warning("%s gave no readable description of the engine's layers.", engine.backend)
        return {"Layers": []}
    return information
