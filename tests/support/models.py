"""Small ONNX models for tests."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper


def model(text, opset=17, **weights):
    """A model from ONNX's text syntax. Nodes are named after their first output; float weights become float32."""
    proto = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> graph {text}')
    for node in proto.graph.node:
        node.name = node.name or f"{node.output[0]}_node"
    for name, array in weights.items():
        array = np.asarray(array)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def save(proto, path):
    onnx.save(proto, path)
    return path


def run(source, feed, optimize=True):
    """Outputs by name from onnxruntime alone, with Q/DQ pairs simulated in floating point."""
    options = ort.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 4
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = source.SerializeToString() if isinstance(source, onnx.ModelProto) else str(source)
    session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def error(got, want):
    return np.linalg.norm(np.float64(got) - want) / np.linalg.norm(np.float64(want))


def weight(*shape, seed=0):
    """Random weights that keep activations near unit size."""
    return np.random.default_rng([seed, *shape]).normal(size=shape) * np.sqrt(2 / max(1, np.prod(shape[1:])))


def softmax(logits, axis=-1):
    powers = np.exp(logits - logits.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def branches():
    """A stem and two chains of two layers, which TensorRT cannot merge. `x` and `y` are 1 x 16 x 8 x 8."""
    return model(
        """(float[1, 16, 8, 8] x) => (float[1, 16, 8, 8] y) {
            stem = Conv (x, w0)
            wide = Conv <pads = [1, 1, 1, 1]> (stem, w1)
            wide_relu = Relu (wide)
            wide_end = Conv (wide_relu, w2)
            narrow = Conv (stem, w3)
            narrow_relu = Relu (narrow)
            narrow_end = Conv (narrow_relu, w4)
            y = Mul (wide_end, narrow_end)
        }""",
        w1=weight(16, 16, 3, 3),
        **{f"w{index}": weight(16, 16, 1, 1, seed=index) for index in (0, 2, 3, 4)},
    )


def cnn(batch="N", gain=1.0):
    """A residual classifier: `input` is batch x 3 x 16 x 16, and `logits` has 10 classes."""
    return model(
        f"""(float[{batch}, 3, 16, 16] input) => (float[{batch}, 10] logits) {{
            stem = Conv <pads = [1, 1, 1, 1]> (input, w0, b0)
            relu0 = Relu (stem)
            pooled = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (relu0)
            conv1 = Conv <pads = [1, 1, 1, 1]> (pooled, w1, b1)
            relu1 = Relu (conv1)
            conv2 = Conv <pads = [1, 1, 1, 1]> (relu1, w2)
            sum = Add (conv2, pooled)
            relu2 = Relu (sum)
            mean = GlobalAveragePool (relu2)
            flat = Flatten (mean)
            logits = Gemm <transB = 1> (flat, w3, b3)
        }}""",
        w0=weight(32, 3, 3, 3) * gain,
        b0=weight(32) / 10,
        w1=weight(32, 32, 3, 3),
        b1=weight(32, seed=1) / 10,
        w2=weight(32, 32, 3, 3, seed=1),
        w3=weight(10, 32),
        b3=weight(10) / 10,
    )
