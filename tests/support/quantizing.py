"""Quantizing a small model, and reading the result without trtkit's help."""

from types import SimpleNamespace

import numpy as np
import onnx
from onnx import numpy_helper

import trtkit
from tests.support import models


def quantize(folder, proto, data, check=None, validation=None, format="int8", **precision):
    """Gives trtkit's `result`, the `model` written, and `ranges` by quantized activation.

    With the data as its own `validation`, every sample both calibrates and checks.
    There is no default gate unless `check` is given, so that a method's own result shows.
    """
    source, output = models.save(proto, folder / "float.onnx"), folder / f"{format}.onnx"
    precision = trtkit.Precision(**{format: True}, **precision)
    check = trtkit.Check(gate=False) if check is None else trtkit.Check(**check)
    result = trtkit.quantize(source, output, precision=precision, data=data, check=check, validation=validation)
    model = onnx.load(output)
    onnx.checker.check_model(model, full_check=True)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    largest = 448 if format == "fp8" else 127
    pairs = [node for node in model.graph.node if node.op_type == "QuantizeLinear"]
    return SimpleNamespace(
        result=result,
        source=source,
        model=model,
        constants=constants,
        ranges={n.input[0]: largest * float(constants[n.input[1]]) for n in pairs if n.input[0] not in constants},
        scales=[constants[node.input[1]].astype(np.float64) for node in pairs],
    )


def error_on(quantized, feed):
    got, want = models.run(quantized.model, feed), models.run(quantized.source, feed)
    return max(models.error(got[name], want[name]) for name in want)


def uneven_depthwise(decades=2):
    """`spread` gives its channels gains from 0.01 to 100, which `depthwise` undoes. 1.1 `decades` are no collapse."""
    gains = np.logspace(-decades, decades, 16)
    return models.model(
        """(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
            first = Conv <pads = [1, 1, 1, 1]> (x, w0)
            spread = Conv (first, w1)
            depthwise = Conv <group = 16, pads = [1, 1, 1, 1]> (spread, w2)
            y = Conv <pads = [1, 1, 1, 1]> (depthwise, w3)
        }""",
        w0=models.weight(16, 16, 3, 3),
        w1=models.weight(16, 16, 1, 1) * gains[:, None, None, None],
        w2=models.weight(16, 1, 3, 3) / gains[:, None, None, None],
        w3=models.weight(16, 16, 3, 3, seed=1),
    )


def perceptron(width=128, rows="N, 4"):
    """A MatMul with a bias, one without, and a third, between `x` and `y`."""
    return models.model(
        f"""(float[{rows}, {width}] x) => (float[{rows}, {width}] y) {{
            first = MatMul (x, w0)  shifted = Add (first, b0)  active = Tanh (shifted)
            second = MatMul (active, w1)  bent = Tanh (second)  y = MatMul (bent, w2)
        }}""",
        b0=models.weight(width) / 10,
        **{f"w{index}": models.weight(width, width, seed=index) / 2 for index in range(3)},
    )


def correlated(count, width=128, seed=0):
    """Inputs for `perceptron` that lie near a few directions, as real activations do."""
    return models.normal(count, 4, 12, seed=seed) @ models.normal(12, width) / 4 + models.normal(count, 4, width) / 20
