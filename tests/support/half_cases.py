"""Models that go wrong in plain FP16. Each function gives the model, data that shows it, and the nodes at risk."""

import numpy as np

from tests.support import models


def square():
    proto = models.model("(float[4, 32] x) => (float[4, 32] y) { square = Mul (x, x)  y = Div (square, x) }")
    return proto, {"x": 1000 + models.normal(4, 32)}, {"square_node", "y_node"}


def layer_norm():
    proto = models.model(
        """(float[4, 32] x) => (float[4, 32] y) {
            mean = ReduceMean <axes = [-1]> (x)
            centred = Sub (x, mean)
            square = Pow (centred, two)
            variance = ReduceMean <axes = [-1]> (square)
            guarded = Add (variance, epsilon)
            deviation = Sqrt (guarded)
            normal = Div (centred, deviation)
            y = MatMul (normal, w)
        }""",
        two=2.0,
        epsilon=1e-5,
        w=models.weight(32, 32),
    )
    names = ("mean", "centred", "square", "variance", "guarded", "deviation", "normal")
    return proto, {"x": 1000 * models.normal(4, 32)}, {f"{name}_node" for name in names}


def mask(fill=-1e12):
    proto = models.model(
        """(float[4, 32] x, float[4, 32] mask) => (float[4, 32] y) {
            scores = MatMul (x, w)
            padding = Sub (one, mask)
            bias = Mul (padding, fill)
            masked = Add (scores, bias)
            weights = Softmax (masked)
            y = MatMul (weights, w)
        }""",
        one=1.0,
        fill=fill,
        w=models.weight(32, 32),
    )
    # The first row is all padding, which is NaN if the fill becomes infinite.
    present = (np.arange(32) < np.array([[0], [5], [20], [32]])).astype(np.float32)
    return proto, {"x": models.normal(4, 32), "mask": present}, {"bias_node", "masked_node", "weights_node"}


def epsilon():
    proto = models.model(
        """(float[4, 32] x) => (float[4, 32] y) {
            size = Abs (x)
            guarded = Add (size, epsilon)
            sign = Div (x, guarded)
            y = MatMul (sign, w)
        }""",
        epsilon=1e-12,
        w=models.weight(32, 32),
    )
    return proto, {"x": np.round(models.normal(4, 32))}, {"guarded_node", "sign_node"}


OVERFLOWS = [square, layer_norm, mask, epsilon]
