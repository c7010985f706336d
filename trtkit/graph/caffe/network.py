"""Walking a Caffe network and wiring its layers into an ONNX graph."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.core.names import UniqueNames, suggest
from trtkit.core.shapes import Dims, Shapes, TensorSpec, given_shapes
from trtkit.graph.caffe import arithmetic, layout, windows
from trtkit.graph.caffe.layer import Blob, CaffeLayer, require
from trtkit.graph.caffe.reading import Definition, Network, find_weights, read_network, read_weights

log = logging.getLogger(__name__)

OPSET = 17

Converter = Callable[[CaffeLayer], Blob | list[Blob]]
CONVERTERS: dict[str, Converter] = {
    "AbsVal": lambda layer: layer.add("Abs", layer.bottom),
    "ArgMax": arithmetic.argmax,
    "BatchNorm": arithmetic.batch_norm,
    "Bias": partial(arithmetic.scale, bias_only=True),
    "Concat": layout.concat,
    "Convolution": windows.convolution,
    "Crop": layout.crop,
    "Deconvolution": partial(windows.convolution, transposed=True),
    "Dropout": arithmetic.dropout,
    "Eltwise": arithmetic.eltwise,
    "ELU": lambda layer: layer.add("Elu", layer.bottom, alpha=layer.settings.elu_param.alpha),
    "Flatten": layout.flatten,
    "InnerProduct": arithmetic.inner_product,
    "LRN": windows.lrn,
    "Padding": layout.padding,
    "Permute": layout.permute,
    "Pooling": windows.pooling,
    "Power": arithmetic.power,
    "PReLU": arithmetic.prelu,
    "ReLU": arithmetic.relu,
    "Reshape": layout.reshape,
    "Scale": arithmetic.scale,
    "Sigmoid": lambda layer: layer.add("Sigmoid", layer.bottom),
    "Silence": lambda layer: [],
    "Slice": layout.slices,
    "Softmax": arithmetic.softmax,
    "Split": lambda layer: [layer.bottom] * len(layer.settings.top),
    "TanH": lambda layer: layer.add("Tanh", layer.bottom),
}
# The old `layers` spell InnerProduct as INNER_PRODUCT.
_ANY_SPELLING = {kind.upper(): converter for kind, converter in CONVERTERS.items()}


def convert(prototxt: Path, weights: Path | None = None, shapes: Shapes = ()) -> ir.Model:
    """Convert a Caffe network to ONNX, with a dynamic batch unless a layer depends on its size.

    `weights` defaults to the caffemodel beside the prototxt. `shapes` reshapes inputs, as Caffe itself can.
    """
    network = read_network(prototxt)
    converters = [_converter(layer) for layer in network.layers]
    require(network.inputs, f"{prototxt} declares no input. Add an Input layer.")
    weights = weights or find_weights(prototxt)
    if weights:
        log.info("Reading the weights of %s from %s.", prototxt.name, weights)
    stored = read_weights(weights) if weights else {}
    build = partial(_build, network, converters, stored, f"in {weights}" if weights else f"beside {prototxt}")

    inputs = _reshaped(network.inputs, shapes)
    if len({shape[0] for shape in inputs.values()}) == 1:
        # Whatever fails for a dynamic batch alone is a reason to fix it; any other fault comes up again below.
        with suppress(InputError):
            return build({name: (-1, *shape[1:]) for name, shape in inputs.items()})
    return build(inputs)


def _reshaped(declared: dict[str, Dims], shapes: Shapes) -> dict[str, Dims]:
    inputs = dict(declared)
    specs = [TensorSpec(name, "float32", (-1,) * len(shape)) for name, shape in declared.items()]
    for name, ranges in given_shapes(specs, shapes).items():
        require(
            len({shape[1:] for item in ranges for shape in (item.min, item.max)}) == 1,
            f"--shape may vary only the batch of '{name}': a Caffe network is converted for one size at a time.",
        )
        inputs[name] = ranges[0].opt
    return inputs


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject} {error}") from error


def _title(layer: Definition) -> str:
    return f"Layer '{layer.message.name}' ({layer.kind or 'no type'})"


def _converter(layer: Definition) -> Converter:
    kind = layer.kind.upper().replace("_", "")
    with _about(_title(layer)):
        require(
            not kind.endswith(("DATA", "LOSS", "ACCURACY")),
            "is for training. Use the deploy prototxt, which has an Input layer and no data or loss layers.",
        )
        require(
            kind in _ANY_SPELLING,
            "is of a type that trtkit cannot convert. Remove it and the layers after it, and do their work on the "
            f"engine's outputs. The types are: Input, {', '.join(CONVERTERS)}.",
        )
        require(
            not layer.unknown,
            f"sets {', '.join(dict.fromkeys(layer.unknown))}, which trtkit does not know. "
            "Correct the spelling, or remove the setting if it does not change the result.",
        )
    return _ANY_SPELLING[kind]


def _build(
    network: Network, converters: list[Converter], stored: Mapping[str, Any], source: str, inputs: dict[str, Dims]
) -> ir.Model:
    blobs: dict[str, Blob] = {}
    for name, shape in inputs.items():
        with _about(f"Input '{name}'"):
            blobs[name] = Blob.new(name, shape)
    values = [blob.value for blob in blobs.values()]
    graph = ir.Graph(values, [], nodes=[], opset_imports={"": OPSET}, name=network.name or "caffe")
    node_names = UniqueNames()
    value_names = UniqueNames([*inputs, *(top for layer in network.layers for top in layer.message.top)])
    unread: dict[str, None] = {}

    for definition, converter in zip(network.layers, converters, strict=True):
        message = definition.message
        with _about(_title(definition)):
            for name in message.bottom:
                if name not in blobs:
                    raise InputError(f"reads '{name}', which no earlier layer writes. {suggest(name, blobs)}")
                unread.pop(name, None)
            bottoms = [blobs[name] for name in message.bottom]
            weights = stored.get(message.name, message.blobs)
            name = message.name or definition.kind
            layer = CaffeLayer(name, message, bottoms, weights, source, graph, node_names, value_names)
            result = converter(layer)
            tops = result if isinstance(result, list) else [result]
            require(len(tops) == len(message.top), f"has {len(message.top)} tops, where it needs {len(tops)}.")
            for index, (name, top) in enumerate(zip(message.top, tops, strict=True)):
                in_place = [name] == message.bottom[index : index + 1]
                require(name and (in_place or name not in blobs), f"needs a new name for its top '{name}'.")
                # A layer that passes its bottom on still makes a blob of its own.
                blobs[name] = layer.add("Identity", top) if top in bottoms and not in_place else top
                unread[name] = None

    # In-place layers write a blob several times; the last version gets its name.
    for name, blob in blobs.items():
        if name not in inputs:
            blob.value.name = name
    graph.outputs.extend(blobs[name].value for name in unread if blobs[name].value.producer())
    require(graph.outputs, "The network has no outputs. Check that its layers run in the TEST phase.")
    return ir.Model(graph, ir_version=8, producer_name="trtkit")
