"""Reading a prototxt and a caffemodel."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from trtkit.core import files
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, show
from trtkit.graph.caffe import schema

MAX_RANK = 8  # TensorRT's limit
MAX_NESTING = 32  # Real networks nest five deep; protobuf's parser recurses.

_TOKEN = re.compile(r"""#.*|"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|\w+|[:{}<>\[\]]""")


@dataclass(frozen=True)
class Definition:
    """One layer of a prototxt. `unknown` names its settings that the schema lacks."""

    kind: str
    message: Any
    unknown: list[str]


@dataclass(frozen=True)
class Network:
    name: str
    inputs: dict[str, Dims]
    layers: list[Definition]


def read_network(path: Path) -> Network:
    """Read the layers that Caffe would run in its test phase."""
    text = files.read_text(path).replace("\N{NO-BREAK SPACE}", " ")
    net = schema.new("Net")
    unknown = _unknown_settings(text, path)
    try:
        text_format.Parse(text, net, allow_unknown_field=True)
    except (text_format.ParseError, ValueError) as error:
        cause = " ".join(str(error).split())
        cause = cause if len(cause) < 200 else f"{cause[:80]} ... {cause[-100:]}"
        raise InputError(f"{path} is not a valid prototxt: {cause}") from error
    if net.layer and net.layers:
        raise InputError(f"{path} mixes `layer` with the older `layers`. Use one of them throughout.")
    if any(layer.HasField("layer") for layer in net.layers):
        raise InputError(f"{path} is in Caffe's first format. Upgrade it with Caffe's upgrade_net_proto_text.")
    if not net.layer and not net.layers:
        raise InputError(f"{path} has no layers. Give the network's deploy prototxt, not its solver.")
    layers = [
        Definition(layer.type if net.layer else schema.choice(layer, "type"), layer, unknown[index])
        for index, layer in enumerate(net.layer or net.layers)
        if _is_included(layer, net.state)
    ]
    return Network(net.name, _inputs(net, layers, path), [layer for layer in layers if layer.kind != "Input"])


def _unknown_settings(text: str, path: Path) -> dict[int, list[str]]:
    """Return, by layer index, the fields of known parameter blocks that the parser will skip. Refuse deep nesting.

    Skipping is right for everything about training, but a fork's setting or a misspelt one changes the result.
    """
    known = schema.new("Layer").DESCRIPTOR.fields_by_name
    unknown: dict[int, list[str]] = defaultdict(list)
    blocks: list[str] = []
    index, word = -1, ""
    for token in _TOKEN.findall(text):
        if token in (":", "{", "<") and len(blocks) == 2 and blocks[1] in schema.PARAMETERS:
            harmless = word == "engine" or word.endswith("filler") or word.startswith("cudnn_")
            if not harmless and word not in known[blocks[1]].message_type.fields_by_name:
                unknown[index].append(f"{blocks[1]}.{word}")
        if token in ("{", "<", "["):
            index += not blocks and word in ("layer", "layers")
            blocks.append(word)
            if len(blocks) > MAX_NESTING:
                raise InputError(f"{path} nests more than {MAX_NESTING} blocks deep. Look for a missing '}}'.")
        elif token in ("}", ">", "]"):
            del blocks[-1:]
        elif token[0].isalpha():
            word = token
    return unknown


def _is_included(layer: Any, state: Any) -> bool:
    def holds(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or schema.choice(rule, "phase") == "TEST")
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and not set(rule.not_stage) & set(state.stage)
        )

    return any(map(holds, layer.include)) if layer.include else not any(map(holds, layer.exclude))


def _inputs(net: Any, layers: list[Definition], path: Path) -> dict[str, Dims]:
    shapes = [tuple(shape.dim) for shape in net.input_shape]
    shapes += [tuple(net.input_dim[start : start + 4]) for start in range(0, len(net.input_dim), 4)]
    if len(shapes) != len(net.input) or len(net.input_dim) % 4:
        raise InputError(f"{path} needs one input_shape, or four input_dim, for each input.")
    inputs = list(zip(net.input, shapes, strict=True))
    for layer in (layer.message for layer in layers if layer.kind == "Input"):
        shapes = [tuple(shape.dim) for shape in layer.input_param.shape]
        if len(shapes) not in (1, len(layer.top)):
            raise InputError(f"Layer '{layer.name}' (Input) needs one shape, or one for each top.")
        inputs += zip(layer.top, shapes * len(layer.top), strict=False)
    for name, shape in inputs:
        if not name or min(shape, default=0) < 1:
            raise InputError(f"Input '{name}' of {path} needs a name and positive dimensions, not {list(shape)}.")
    if len(dict(inputs)) < len(inputs):
        raise InputError(f"{path} declares an input twice: {listing(name for name, _ in inputs)}.")
    return dict(inputs)


def find_weights(prototxt: Path) -> Path | None:
    """Return the caffemodel of the same name, or else the only one in the folder."""
    if (same_name := prototxt.with_suffix(".caffemodel")).is_file():
        return same_name
    found = sorted(path for path in prototxt.parent.glob("*.caffemodel") if not path.name.startswith("."))
    if len(found) > 1:
        names = listing(path.name for path in found)
        raise InputError(f"Several caffemodels lie beside {prototxt}: {names}. Choose one with --weights.")
    return found[0] if found else None


def read_weights(path: Path) -> dict[str, Any]:
    """Read the blobs of each layer that has any, by the layer's name."""
    data = files.read_bytes(path)
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Fetch them with `git lfs pull`.")
    if data.startswith(b"\x89HDF"):
        raise InputError(f"{path} holds HDF5 weights. Load them in Caffe and save them as a binary .caffemodel.")
    net = schema.new("Weights")
    try:
        net.ParseFromString(data)
    except DecodeError as error:
        raise InputError(f"{path} is not a caffemodel, or is cut short. Copy or download it again.") from error
    layers = [*net.layer, *net.layers, *(layer.layer for layer in net.layers)]
    return {layer.name.decode(errors="replace"): layer.blobs for layer in layers if layer.blobs}


def blob_array(blob: Any) -> Array:
    """Return a blob of either file as float32."""
    legacy = any(blob.HasField(name) for name in ("num", "channels", "height", "width"))
    shape = (blob.num, blob.channels, blob.height, blob.width) if legacy else tuple(blob.shape.dim)
    count = math.prod(shape)
    if blob.DESCRIPTOR.name == "Blob":
        data, widths = np.array(blob.data, "<f4").tobytes(), [4]
    elif blob.raw_data:
        data, widths = blob.raw_data, [2, 4, 8]
    else:
        data, widths = (b"".join(blob.double_data), [8]) if blob.double_data else (b"".join(blob.data), [4])
    if len(shape) > MAX_RANK or min(shape, default=1) < 1 or len(data) not in [count * width for width in widths]:
        raise InputError(f"has a damaged blob: {len(data)} bytes for the shape {show(shape)}. Save the weights again.")
    return np.frombuffer(data, f"<f{len(data) // count}").astype(np.float32, copy=False).reshape(shape)
