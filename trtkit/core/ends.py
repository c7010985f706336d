"""What an engine does before and after its model: `--frame` or `--input-type uint8`, and `--decode`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from trtkit.core.errors import InputError
from trtkit.core.serialization import restore

ENDS = "trtkit.ends"  # the key in an ONNX model's metadata, which holds `Ends` as JSON
DETECTIONS = ("num_dets", "boxes", "scores", "classes")  # a decoded detector's first outputs, in this order
# A lower confidence is for measuring mAP, so a box may then have several classes, as it has in `evaluate`.
BENCHMARK_CONFIDENCE = 0.1
Frames = tuple[tuple[int, int], tuple[int, int], tuple[int, int]]  # the smallest, usual and largest height and width


@dataclass(frozen=True)
class FrontEnd:
    """The `input` takes uint8 pictures with their channels last and in this `order`, and the engine normalizes them.

    `preprocessing` holds the fields of the model's `Preprocess`. With `frames`, the engine also resizes each frame
    to the model's `size`. Without, that is left to the caller.
    """

    input: str
    preprocessing: dict[str, Any] = field(hash=False)
    order: Literal["rgb", "bgr"] = "rgb"
    frames: Frames | None = None
    size: tuple[int, int] | None = None


@dataclass(frozen=True)
class BackEnd:
    """The engine's `outputs` are the answers of a `task`: at most `max_detections` boxes, or that many best classes.

    `classes` is how many the model can name, if it shows that. `overlap` is None where no NMS is needed, and
    `candidates` is how many boxes enter it. `head` says how the model's own outputs are read.
    """

    task: str
    outputs: tuple[str, ...]
    classes: int | None = None
    confidence: float | None = None
    overlap: float | None = None
    max_detections: int | None = None
    candidates: int | None = None
    head: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Ends:
    """Both ends. It is false if there is neither."""

    front: FrontEnd | None = None
    back: BackEnd | None = None

    def __bool__(self) -> bool:
        return bool(self.front or self.back)


def ends_in(metadata: Mapping[str, str]) -> Ends:
    """Return the ends of an ONNX model that trtkit wrote, from its metadata."""
    if ENDS not in metadata:
        return Ends()
    try:
        return restore(Ends, json.loads(metadata[ENDS]))
    except ValueError as error:
        raise InputError(f"The model's metadata '{ENDS}' is damaged: {error}. Write the model again.") from error
