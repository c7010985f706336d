"""A profile that ends at a size which the model cannot run."""

from pathlib import Path

import numpy as np
import pytest

from tests.support import models
from tests.support.models import weight

pytestmark = pytest.mark.usefixtures("workdir")

PICTURE, TOKENS = "float[N, 3, H, W] x", "int64[N, L] x"
POSITIONS = "words = Gather (table, x)  length = Shape <start = 1> (x)"
BODIES = {
    "skip": """small = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (x)  large = Resize (small, , scales)
        y = Add (large, x)""",
    "joined": """small = MaxPool <kernel_shape = [8, 8], strides = [8, 8]> (x)  large = Resize (small, , scales)
        y = Concat <axis = 1> (large, x)""",
    "kernel": "y = Conv (x, kernel)",
    "flattened": "flat = Flatten (x)  y = MatMul (flat, head)",
    "one picture": "y = Reshape (x, alone)",
    "best": "flat = Flatten (x)  y, places = TopK (flat, many)",
    "reflected": 'y = Pad <mode = "reflect"> (x, pads)',
    "sliced positions": f"{POSITIONS}  here = Slice (table, zero, length, zero)  y = Add (words, here)",
    "counted positions": """words = Gather (table, x)  real = GreaterOrEqual (x, zero)  ones = Cast <to = 7> (real)
        count = CumSum (ones, axis)  here = Gather (table, count)  y = Add (words, here)""",
}


def save(name):
    weights = {"scales": [1.0, 1, 8, 8], "kernel": weight(4, 3, 9, 9), "head": weight(768, 4), "alone": [1, 3, 16, 16]}
    weights |= {"many": [500], "pads": [0, 0, 9, 9] * 2, "table": weight(16, 4), "zero": [0], "axis": 1}
    text = f"({TOKENS if 'positions' in name else PICTURE}) => (float[] y) {{ {BODIES[name]} }}"
    return models.save(models.model(text, **weights), "sized.onnx")


@pytest.mark.parametrize(
    ("name", "shapes", "size", "end"),
    [
        ("skip", "1x3x16x16..1x3x64x64..1x3x100x100", "1x3x100x100", "the MAX of the profile"),
        ("skip", "1x3x16x16..1x3x60x64..1x3x96x96", "1x3x60x64", "the OPT of the profile"),
        ("skip", "1x3x16x16 1x3x20x16", "1x3x20x16", "the size of profile 2"),
        ("joined", "1x3x16x16..1x3x64x64..8x3x8000x8004", "8x3x8000x8004", "MAX"),
        ("kernel", "1x3x8x8..1x3x16x16..1x3x32x32", "1x3x8x8", "MIN"),
        ("flattened", "1x3x16x16..1x3x16x16..1x3x32x32", "1x3x32x32", "MAX"),
        ("one picture", "1x3x16x16..1x3x16x16..4x3x16x16", "4x3x16x16", "MAX"),
        ("best", "1x3x8x8..1x3x16x16..1x3x32x32", "1x3x8x8", "MIN"),
        ("reflected", "1x3x8x8..1x3x16x16..1x3x32x32", "1x3x8x8", "MIN"),
        ("sliced positions", "1x1..1x8..1x32", "1x32", "MAX"),
        ("counted positions", "1x1..1x8..64x16", "64x16", "MAX"),
        ("counted positions", "2x40", "2x40", "the size of the profile"),
    ],
)
@pytest.mark.parametrize("command", ["build", "build --fp16", "build --int8 --no-optimize", "quantize -o q.onnx"])
def test_the_size_and_the_option_are_named(cli, command, name, shapes, size, end):
    result = cli(*command.split(), save(name), *(f"--shape={each}" for each in shapes.split()))
    assert result.code == 2
    assert f"cannot run at x:{size}, " in result.err and end in result.err and "--shape" in result.err
    assert not Path("sized.trt").exists() and not Path("q.onnx").exists()


@pytest.mark.parametrize(
    ("name", "shape"),
    [("skip", "1x3x8x8..1x3x64x64..2x3x96x96"), ("sliced positions", "1x1..1x8..2x16"), ("counted positions", "2x15")],
)
def test_ends_that_run_are_built(cli, name, shape):
    cli.ok("build", save(name), "--shape", shape, "--optimization-level", "0")


def test_random_data_that_the_model_never_takes_is_not_blamed_on_the_size(cli):
    text = """(float[1, L] x) => (float[1, L] y) { far = Add (x, offset)  index = Cast <to = 7> (far)
    y = Gather (table, index) }"""
    proto = models.model(text, offset=np.float32(1000), table=weight(16))
    cli.ok("build", models.save(proto, "sized.onnx"), "--shape", "1x1..1x8..1x32")
