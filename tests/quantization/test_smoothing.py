"""Scales and shifts leave the float model's answers as they are."""

import re

import numpy as np
import pytest

from tests.support import models
from tests.support.models import normal, weight
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import tensors
from trtkit.graph.layers import find_layers
from trtkit.graph.load import load_model
from trtkit.quantization.formats import INT8
from trtkit.quantization.plan import Plan
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.smoothing import can_shift, rescale, with_rescaled

SCALES, SHIFTS = np.logspace(-1, 1, 16, dtype=np.float32), normal(16)
ROWS, MAPS = "float[4, 6, 16]", "float[4, 16, 6, 6]"
PRODUCTS = "p = MatMul (t, w)  y = Add (p, b)  q = MatMul (t, v)  z = Add (b, q)"
CONVOLUTIONS = 'y = Conv (t, k, b)  z = Conv <group = 16, auto_pad = "SAME_UPPER"> (t, point)'
PADDED = "y = Conv <group = 16, pads = [1, 1, 1, 1]> (t, window)  z = Conv (t, k)"
SILU = "c = Conv (x, k, b)  s = Sigmoid (c)  {} = Mul (c, s)"
EXCITED = SILU.format("a") + "  m = GlobalAveragePool (a)  f = Conv (m, k)  e = Sigmoid (f)  t = Mul (e, a)"


def opened(folder, shape, body):
    """The constants are shared between layers, as exporters leave equal ones."""
    constants = {"g": weight(16), "b": weight(16, seed=1), "w": weight(16, 16), "v": weight(16, 16, seed=1)}
    constants |= {"k": weight(16, 16, 1, 1), "point": weight(16, 1, 1, 1), "window": weight(16, 1, 3, 3)}
    used = {name: array for name, array in constants.items() if name in re.findall(r"\w+", body)}
    proto = models.model(f"({shape} x) => ({shape} y, {shape} z) {{ {body} }}", **used)
    return load_model(models.save(proto, folder / "m.onnx"))


@pytest.mark.parametrize(
    ("shape", "body", "shift", "new_nodes"),
    [
        (ROWS, f"t = LayerNormalization (x, g, b)  {PRODUCTS}", SHIFTS, 0),
        (ROWS, f"t = LayerNormalization (x, g)  {PRODUCTS}", SHIFTS, 0),
        (ROWS, f"m = Mul (x, g)  t = Add (b, m)  {PRODUCTS}", SHIFTS, 0),
        (ROWS, f"m = MatMul (x, w)  a = Add (m, b)  t = Relu (a)  {PRODUCTS}", None, 0),
        (ROWS, f"m = MatMul (x, w)  a = Add (m, b)  t = Relu (a)  {PRODUCTS}", SHIFTS, 1),
        (ROWS, f"t = Tanh (x)  {PRODUCTS}", SHIFTS[:1], 2),
        (ROWS, "t = LayerNormalization (x, g, b)  p = MatMul (t, w)  y = Add (p, b)  z = Add (y, t)", SHIFTS, 2),
        (MAPS, f"t = Conv (x, k)  {CONVOLUTIONS}", SHIFTS, 0),
        (MAPS, f"{SILU.format('t')}  {CONVOLUTIONS}", SHIFTS[:1], 2),
        (MAPS, f"{SILU.format('t')}  {PADDED}", None, 1),
        (MAPS, f"{EXCITED}  {CONVOLUTIONS}", SHIFTS[:1], 2),
        (MAPS, f"{EXCITED}  y = Conv (t, k)  z = Add (y, m)", None, 1),
        (MAPS, f"{EXCITED}  y = Conv (t, k)  z = Add (y, a)", None, 1),
        (MAPS, f"{EXCITED}  y = Conv (t, k)  z = Add (y, t)", None, 1),
    ],
)
def test_a_rescaled_float_model_computes_the_same(tmp_path, shape, body, shift, new_nodes):
    model = opened(tmp_path, shape, body)
    feed = {"x": normal(4, 6, 16) if shape == ROWS else normal(4, 16, 6, 6)}
    layers, shifts = find_layers(model)[0], {} if shift is None else {"t": shift}
    recipe = Recipe(Plan(dict.fromkeys(layers, INT8)), smoothing={"t": SCALES}, shifts=shifts)
    rescaled, beside = rescale(model, recipe), with_rescaled(model, recipe)
    changed = [name for name in tensors(beside) if name.endswith("/rescaled")]
    got, want = (OnnxRunner(each, ["y", "z", *changed]).run(feed) for each in (rescaled, beside))
    assert max(models.error(got[name], want[name]) for name in want) < 1e-5
    axis = -1 if shape == ROWS else 1
    plain = np.moveaxis(OnnxRunner(model, ["t"]).run(feed)["t"], axis, -1)
    assert models.error(np.moveaxis(got["t/rescaled"], axis, -1), plain / SCALES - shifts.get("t", 0)) < 1e-5
    assert len(rescaled.graph) - len(model.graph) == new_nodes
    assert "t/rescaled" in {layer.input for layer in find_layers(rescaled)[0].values()}
    in_float = rescale(model, recipe.with_float(layers))
    assert len(in_float.graph) == len(model.graph)
    assert models.error(OnnxRunner(in_float, ["z"]).run(feed)["z"], want["z"]) < 1e-5


@pytest.mark.parametrize(
    ("shape", "readers"),
    [
        (MAPS, PADDED),
        (MAPS, 'y = Conv <group = 16, auto_pad = "SAME_LOWER"> (t, window)  z = Conv (t, k)'),
        (
            MAPS,
            "c = Conv <pads = [0, 0, 1, 1]> (t, k)  y = Conv (t, k)  m = GlobalMaxPool (c)  z = Add (y, m)",
        ),
        (ROWS, "y = MatMul (t, w)  q = MatMul (t, v)  z = Add (b, q)"),
    ],
)
def test_padding_or_a_missing_bias_forbids_a_shift(tmp_path, shape, readers):
    assert not can_shift(tensors(opened(tmp_path, shape, f"t = Tanh (x)  {readers}"))["t"])
