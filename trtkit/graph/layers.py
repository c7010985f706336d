"""The weighted layers of a model, each seen as a matrix product."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims
from trtkit.graph.edit import name_of, operand
from trtkit.graph.origins import origins_of

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_GATES = {"GRU": 3, "LSTM": 4, "RNN": 1}
MOST_DEPTHWISE_TAPS = 25  # TensorRT 8.6 runs EfficientNet's 5 x 5 layers in FP16, and ConvNeXt's 7 x 7 in FP32


@dataclass(frozen=True)
class Product:
    """A weighted node as a matrix product. `axis` is the weight's axis of output channels."""

    name: str
    op_type: str
    input: str
    shape: Dims
    axis: int
    groups: int
    strides: Dims
    dilations: Dims

    @property
    def is_convolution(self) -> bool:
        return self.op_type.startswith("Conv")

    @property
    def channel_axis(self) -> int:
        """The axis on which the input has its channels."""
        return 1 if self.is_convolution else -1

    @property
    def inputs(self) -> int:
        return self.shape[1 - self.axis] * (self.groups if self.op_type == "Conv" else 1)

    @property
    def outputs(self) -> int:
        return self.shape[self.axis] * (self.groups if self.op_type == "ConvTranspose" else 1)

    @property
    def taps(self) -> int:
        return math.prod(self.shape[2:])

    def work(self, input_size: int) -> float:
        """Return the multiply-adds for an input of that many elements."""
        skipped = math.prod(self.strides) if self.op_type == "Conv" else 1
        return input_size * math.prod(self.shape) / self.inputs / skipped

    def as_matrix(self, weight: Array) -> Array:
        """Reshape a weight to groups x outputs x (inputs * taps). A ConvTranspose has no such form."""
        return np.moveaxis(weight, self.axis, 0).reshape(self.groups, self.outputs // self.groups, -1)

    def from_matrix(self, matrix: Array) -> Array:
        return matrix.reshape(self.shape) if self.axis == 0 else np.ascontiguousarray(matrix[0].T)

    def per_column(self, by_channel: Array) -> Array:
        """Spread a value per input channel to groups x (inputs * taps)."""
        return np.repeat(by_channel, self.taps).reshape(self.groups, -1)


@dataclass(frozen=True)
class WeightedLayer(Product):
    """A product in its model. `origin` is the user's node that it is, or is a part of."""

    origin: str


def weight_of(node: ir.Node) -> Array:
    value = node.inputs[1]
    assert value is not None and value.const_value is not None
    return value.const_value.numpy()


def is_weighted(node: ir.Node) -> bool:
    """Return whether a node is a convolution or a matrix product with a stored weight."""
    weight = operand(node, 1)
    return node.domain == "" and node.op_type in WEIGHTED and weight is not None and weight.const_value is not None


def is_recurrent(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type in _GATES


def recurrent_work(node: ir.Node, shape: Dims) -> float:
    """Return the multiply-adds of a recurrent layer for an input of this shape."""
    hidden = node.attributes.get_int("hidden_size", 0)
    directions = 1 + (node.attributes.get_string("direction") == "bidirectional")
    return math.prod(shape[:-1]) * directions * _GATES[node.op_type] * hidden * (shape[-1] + hidden)


def is_large_depthwise(shape: Dims, groups: int) -> bool:
    """Return whether a convolution with such weights is depthwise, with a window that TensorRT has no kernel for."""
    return len(shape) == 4 and shape[:2] == (groups, 1) and groups > 1 and math.prod(shape[2:]) > MOST_DEPTHWISE_TAPS


def before_layers(model: ir.Model) -> set[ir.Node]:
    """Return the nodes whose results reach a weighted layer. The rest are the model's tail."""
    body: set[ir.Node] = set()
    for node in reversed(model.graph):
        if any(is_weighted(later) or later in body for later in node.successors()):
            body.add(node)
    return body


def side_share(model: ir.Model, layers: Mapping[str, Product]) -> float:
    """Return the share of the layers that are not on the longest chain, and so could run beside it.

    Layers that read one tensor with kernels of one size count as one, since TensorRT merges them.
    """
    depths: dict[ir.Node, int] = {}
    for node in model.graph:
        before = max((depths.get(earlier, 0) for earlier in node.predecessors()), default=0)
        depths[node] = before + (name_of(node) in layers)
    merged = {(each.input, each.shape[2:], each.strides, each.dilations, each.groups) for each in layers.values()}
    return 1 - max(depths.values()) / len(merged) if merged else 0


def describe(node: ir.Node) -> Product | str:
    """Return the product that a weighted node is, or the reason why it cannot run in INT8."""
    source, weight = node.inputs[:2]
    assert source is not None and weight is not None and weight.const_value is not None
    shape = tuple(weight.const_value.shape.numpy())
    if weight.const_value.dtype != ir.DataType.FLOAT:
        return f"its weights are {weight.const_value.dtype.name}"
    if source.const_value is not None or 0 in shape:
        return "it computes a constant"
    if node.op_type == "MatMul" and len(shape) != 2:
        return "its weights are not a matrix"
    if node.attributes.get_int("transA", 0):
        return "its input is transposed"
    ones = (1,) * (len(shape) - 2)
    return Product(
        name=name_of(node),
        op_type=node.op_type,
        input=name_of(source),
        shape=shape,
        axis=0 if node.op_type == "Conv" or node.attributes.get_int("transB") == 1 else 1,
        groups=node.attributes.get_int("group", 1),
        strides=tuple(node.attributes.get_ints("strides", ones)),
        dilations=tuple(node.attributes.get_ints("dilations", ones)),
    )


def find_layers(model: ir.Model) -> tuple[dict[str, WeightedLayer], dict[str, str]]:
    """Return the layers that could run in INT8, and the reason for each weighted node that could not."""
    origins = origins_of(model)
    found = {
        name_of(node): describe(node) if node.graph is model.graph else "it is inside a branch or a loop"
        for node in model.graph.all_nodes()
        if is_weighted(node)
    }
    recurrent = filter(is_recurrent, model.graph.all_nodes())
    found |= {name_of(node): "TensorRT has recurrent layers only in float" for node in recurrent}
    layers = {
        name: WeightedLayer(**vars(product), origin=origins.of_node(name)[0])
        for name, product in found.items()
        if isinstance(product, Product)
    }
    return layers, origins.by_original({name: reason for name, reason in found.items() if isinstance(reason, str)})
