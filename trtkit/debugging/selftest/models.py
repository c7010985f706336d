"""The small models of the self-test, with seeded random weights. Each has the input `x` and the output `y`."""

from typing import Any

import numpy as np
import onnx

from trtkit.core.arrays import Array

PICTURE = (3, 32, 32)


def samples(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(0).normal(size=(32, *shape)).astype(np.float32)


def network(pool: str = "MaxPool") -> onnx.ModelProto:
    """Return a residual convolutional network."""
    return _model(
        f"""(float[N, 3, 32, 32] x) => (float[N, 32, 16, 16] y) <float[N, 32, 16, 16] pooled> {{
            stem = Conv <pads = [1, 1, 1, 1]> (x, w0)
            active = Relu (stem)
            pooled = {pool} <kernel_shape = [2, 2], strides = [2, 2], pads = [0, 0, 0, 0]> (active)
            first = Conv <pads = [1, 1, 1, 1]> (pooled, w1)
            inner = Relu (first)
            second = Conv <pads = [1, 1, 1, 1]> (inner, w2)
            sum = Add (second, pooled)
            y = Relu (sum)
        }}""",
        w0=(32, 3, 3, 3),
        w1=(32, 32, 3, 3),
        w2=(32, 32, 3, 3),
    )


def attention() -> onnx.ModelProto:
    """Return a transformer's attention, with two heads of 64 channels."""
    projections = "".join(
        f"{name}0 = MatMul (x, w{name})  {name}1 = Reshape ({name}0, heads)  "
        f"{name} = Transpose <perm = {order}> ({name}1)  "
        for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return _model(
        f"""(float[N, 64, 128] x) => (float[N, 64, 128] y)
            <int64[4] heads = {{0, 0, 2, 64}}, int64[3] joined = {{0, 0, 128}}, float scale = {{0.125}}> {{
            {projections}
            scores = MatMul (q, k)
            scaled = Mul (scores, scale)
            weights = Softmax <axis = -1> (scaled)
            context = MatMul (weights, v)
            turned = Transpose <perm = [0, 2, 1, 3]> (context)
            merged = Reshape (turned, joined)
            y = MatMul (merged, wo)
        }}""",
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (128, 128)),
    )


def misread_operators(newest: bool) -> onnx.ModelProto:
    """Return operators whose forms of opset 20, the `newest`, must be rewritten for TensorRT 10's parsers."""
    prefix = "" if newest else "bi"
    reduction = "(both, axes)" if newest else "<axes = [1]> (both)"
    return _model(
        f"""(float[4, 3, 32, 32] x) => (float[4, 1, 8, 8] y) <int64[1] axes = {{1}}> {{
            linear = GridSample <mode = "{prefix}linear"> (x, grid)
            cubic = GridSample <mode = "{prefix}cubic"> (x, grid)
            both = Add (linear, cubic)
            y = ReduceLogSumExp {reduction}
        }}""",
        20 if newest else 17,
        grid=(4, 8, 8, 2),
    )


def _model(text: str, opset: int = 17, /, **weights: Any) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "trt.plugins": 1]> test {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        array = random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    return model
