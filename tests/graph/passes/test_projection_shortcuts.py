import onnx
import pytest

import trtkit
from tests.support import models
from tests.support.models import normal, weight
from tests.support.rewriting import rewritten
from trtkit.graph.passes.projection_shortcuts import merge_shortcuts

FEED = {"x": normal(16, 32, 6, 6)}


def block(stride=1, act="Relu", width=128, gain=1.0):
    text = f"""(float[N, 32, 6, 6] x) => (float[N, 32, H, W] y) {{
        inner = Conv <pads = [1, 1, 1, 1], strides = [{stride}, {stride}]> (x, w0, b0)  h = {act} (inner)
        branch = Conv (h, w1, b1)  skip = Conv <strides = [{stride}, {stride}]> (x, w2)  sum = Add (skip, branch)
        out = Relu (sum)  y = Conv (out, w3)
    }}"""
    weights = {"w0": gain * weight(32, 32, 3, 3), "w1": weight(width, 32, 1, 1) / gain, "w3": weight(32, width, 1, 1)}
    return models.model(text, b0=gain * weight(32), b1=weight(width), w2=weight(width, 32, 1, 1, seed=1), **weights)


def test_the_two_convolutions_become_one():
    got = rewritten(merge_shortcuts, block(), FEED)
    assert (got.count, got.ops["Conv"], got.ops["Add"]) == (1, 3, 0)


@pytest.mark.parametrize(
    ("form", "setting"),
    [({"stride": 2}, {}), ({"width": 64}, {}), ({}, {"kept": ["skip"]}), ({}, {"fp32_nodes": ["skip_node"]})],
)
def test_other_blocks_are_left_alone(form, setting):
    assert rewritten(merge_shortcuts, block(**form), FEED, **setting).count == 0


@pytest.mark.parametrize("gain", [0.05, 20])
def test_in_int8_inputs_of_unlike_sizes_lose_nothing_by_it(tmp_path, gain):
    source, errors = models.save(block(gain=gain), tmp_path / "block.onnx"), {}
    given = {"precision": trtkit.Precision(int8=True, method="max"), "data": [FEED], "check": trtkit.Check(gate=False)}
    for optimize in (True, False):
        path = tmp_path / f"{optimize}.onnx"
        trtkit.quantize(source, path, options=trtkit.BuilderOptions(optimize=optimize), **given)
        assert sum(node.op_type == "Conv" for node in onnx.load(path).graph.node) == 4 - optimize
        errors[optimize] = models.error(models.run(path, FEED)["y"], models.run(source, FEED)["y"])
    assert errors[True] < 1.1 * errors[False]
    # A model that comes quantized keeps its own rounding.
    assert not trtkit.quantize(tmp_path / "False.onnx", tmp_path / "again.onnx", **given).rewrites
