"""The number formats that a layer can compute in."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array
from trtkit.graph.layers import WeightedLayer

MIN_SCALE = 1e-30  # TensorRT refuses a scale of 0


@dataclass(frozen=True)
class Format:
    """A number format. `opset` is the first in which a graph can hold the format.

    A quantized format has a `granularity`, which says what share of a weight has one scale. Half precision has none.
    A `block` is so many weights along the axis that is summed.
    """

    name: str
    dtype: ir.DataType
    largest: float
    smallest_normal: float
    opset: int
    granularity: Literal["channel", "block"] | None = None
    block: int = 0

    def __str__(self) -> str:
        return self.name.upper()

    @property
    def weights_only(self) -> bool:
        """Return whether activations stay in float. TensorRT has such kernels for matrix products alone."""
        return self.granularity == "block"

    @property
    def lowest(self) -> float:
        """Return the lowest value. INT4 has too few values to leave one out for the sake of symmetry."""
        return -self.largest - (self.weights_only and self.dtype.is_integer())

    def obstacle(self, layer: WeightedLayer) -> str | None:
        """Return why the layer cannot have the format."""
        if self.weights_only and layer.is_convolution:
            return f"{self} is for matrix products only"
        # ONNX allows a short last block, but TensorRT works the block size out from the number of scales.
        if self.block and layer.inputs % self.block:
            return f"{self} needs a multiple of {self.block} inputs"
        return None

    def round(self, array: Array) -> Array:
        """Return the nearest values that the format has, in a byte or two each. Those beyond its range saturate."""
        clipped = np.clip(array, self.lowest, self.largest)
        is_integer = self.dtype.is_integer()
        rounded: Array = np.rint(clipped).astype(np.int8) if is_integer else clipped.astype(self.dtype.numpy())
        return rounded

    def weight_scales(self, layer: WeightedLayer, weight: Array) -> Array:
        """Return a scale for each output channel, shaped to broadcast against the weight, or one for each block."""
        if self.block:
            blocks = np.moveaxis(weight, layer.axis, 0).reshape(layer.outputs, -1, self.block)
            scales = np.maximum(blocks.max(2) / np.float32(self.largest), blocks.min(2) / np.float32(self.lowest))
        else:
            others = tuple(axis for axis in range(weight.ndim) if axis != layer.axis)
            peaks = np.maximum(weight.max(others, keepdims=True), -weight.min(others, keepdims=True))
            scales = peaks / np.float32(self.largest)
        scales = np.maximum(scales, np.float32(MIN_SCALE))
        return np.asarray(scales if self.dtype.is_integer() else power_of_two_above(scales), np.float32)

    def spread(self, layer: WeightedLayer, scales: Array) -> Array:
        """Return the `weight_scales`, shaped to broadcast against the weight."""
        if not self.block:
            return scales
        return np.repeat(scales if layer.axis == 0 else scales.T, self.block, axis=1 - layer.axis)


def power_of_two_above(scales: Array) -> Array:
    """Such a scale costs a floating-point format no precision, and half precision holds it exactly, however small."""
    return np.asarray(np.exp2(np.ceil(np.log2(np.asarray(scales, np.float64)))))


INT8 = Format("int8", ir.DataType.INT8, 127, 1, opset=13, granularity="channel")
FP8 = Format("fp8", ir.DataType.FLOAT8E4M3FN, 448, 2.0**-6, opset=19, granularity="channel")
INT4 = Format("int4", ir.DataType.INT4, 7, 1, opset=21, granularity="block", block=64)
FP4 = Format("fp4", ir.DataType.FLOAT4E2M1, 6, 1, opset=23, granularity="block", block=16)
FP16 = Format("fp16", ir.DataType.FLOAT16, (2 - 2**-10) * 2.0**15, 2.0**-14, opset=1)
BF16 = Format("bf16", ir.DataType.BFLOAT16, (2 - 2**-7) * 2.0**127, 2.0**-126, opset=22)
FORMATS = {each.name: each for each in (INT8, FP8, INT4, FP4, FP16, BF16)}


def formats_in(model: ir.Model) -> set[Format]:
    """Return the quantized formats that the graph dequantizes, and the half-precision ones that it computes in."""
    dequantizers = (node for node in model.graph.all_nodes() if node.op_type.endswith("DequantizeLinear"))
    quantized = {node.inputs[0].dtype for node in dequantizers if node.inputs[0] is not None}
    working = (node for node in model.graph.all_nodes() if node.op_type not in ("Cast", "Shape", "Size"))
    present = {value.dtype for node in working for value in (*node.inputs, *node.outputs) if value is not None}
    return {each for each in FORMATS.values() if each.dtype in (quantized if each.granularity else present)}


def label_of(formats: Collection[Format]) -> str:
    """Return `INT8+FP16` and so on, or `FP32` for none."""
    return "+".join(str(each) for each in FORMATS.values() if each in formats) or "FP32"
