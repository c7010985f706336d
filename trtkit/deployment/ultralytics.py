"""The header with which Ultralytics loads an engine, by nn/backends and the predictors of its release 8.4."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.deployment.interface import Interface
from trtkit.evaluation.tasks.detect import Detect
from trtkit.evaluation.tasks.pose import Pose
from trtkit.spec.data import Data, Preprocess, resolve

STRIDE = 32  # of its usual heads. It pads a picture only to a multiple of this, if the engine has any dynamic axis
_TASKS = {"detect": "detect", "instances": "segment", "pose": "pose", "rotated": "obb"}


def ultralytics_header(interface: Interface, names: Sequence[str], data: Data) -> bytes:
    """Return the length and the JSON that go before the engine. The model's own metadata is kept."""
    if interface.ends:
        raise InputError(
            "Ultralytics prepares the pictures and decodes the outputs itself. "
            "Build the engine without --frame, --input-type and --decode."
        )
    shapes = interface.profiles[0].get("images")
    if len(interface.inputs) > 1 or shapes is None or len(shapes.opt) != 4 or shapes.opt[1] not in (1, 3):
        found = listing(f"'{spec.name}'" for spec in interface.inputs)
        raise InputError(f"Ultralytics feeds one input, 'images', with its channels first, and the engine has {found}.")
    if isinstance(given := getattr(data, "preprocess", None), Preprocess):
        settings = resolve(given)
        if settings.bgr or not settings.scale or (settings.mean, settings.std) != ((0, 0, 0), (1, 1, 1)):
            raise InputError("Ultralytics gives RGB from 0 to 1, and the engine was built for other values.")
    metadata: dict[str, Any] = dict(interface.model.metadata_props) if interface.model else {}
    for key in metadata.keys() & {"stride", "names", "args", "end2end", "kpt_shape", "kpt_names"}:
        with suppress(ValueError, SyntaxError):
            metadata[key] = ast.literal_eval(metadata[key])
    if not {"task", "names"} <= metadata.keys():
        metadata = _of_the_head(interface)
    metadata.setdefault("stride", STRIDE)
    metadata.update(channels=shapes.opt[1], batch=shapes.max[0], imgsz=shapes.opt[2:])
    if names and len(metadata.get("names", names)) != len(names):
        raise InputError(f"There are {len(names)} names for {len(metadata['names'])} classes. Give all with --names.")
    metadata |= {"names": dict(enumerate(names))} if names else {}
    metadata |= {} if interface.dla_core is None else {"dla": interface.dla_core}
    text = json.dumps(metadata, default=str).encode()
    return len(text).to_bytes(4, "little") + text


def _of_the_head(interface: Interface) -> dict[str, Any]:
    """Return the metadata of a model that has none, or fail unless Ultralytics reads its outputs as trtkit does."""
    task, *others = interface.tasks()
    # It takes the outputs in the order of their names.
    if isinstance(task, Detect) and not others and list(task.outputs) == sorted(task.outputs):
        layout = task.layout
        raw = layout.boxes.transposed and layout.centred and not layout.objectness
        final = layout.labels is not None and (layout.boxes.start, layout.labels.start) == (0, 5)
        if (raw or final) and len(layout.outputs) == 1 and not layout.normalized:
            found: dict[str, Any] = {"task": _TASKS[task.kind], "end2end": final}
            found |= {"names": {index: str(index) for index in range(task.classes)}} if task.classes else {}
            return found | ({"kpt_shape": (task.points, task.step)} if isinstance(task, Pose) else {})
    raise InputError(f"Ultralytics reads only its own heads, and this one is {task.kind} ({task.description}).")
