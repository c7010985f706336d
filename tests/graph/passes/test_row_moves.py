import pytest

from tests.support import models
from tests.support.models import normal
from tests.support.rewriting import rewritten
from trtkit.graph.passes.row_moves import gather_moved_rows

NUMBERS = {f"i{number}": [number] for number in range(4)} | {"end": [2**63 - 1], "back": [-1]}
NUMBERS |= {"kernel": normal(4, 4, 1, 1)}
NUMBERS |= {"grid": [-1, 2, 2, 3, 2, 16], "tokens": [-1, 4, 16], "windows": [-1, 2, 3, 2, 2, 16], "map": [-1, 4, 6, 16]}
ROLL = """top = Slice ({0}, {1}, end, i1)  bottom = Slice ({0}, i0, {1}, i1)  down = Concat <axis = 1> (top, bottom)
    left = Slice (down, {1}, end, i2)  right = Slice (down, i0, {1}, i2)  {2} = Concat <axis = 2> (left, right)"""
PARTITION = (
    "cut = Reshape (rolled, grid)  turned = Transpose <perm = [0, 1, 3, 2, 4, 5]> (cut)  y = Reshape (turned, tokens)"
)
REVERSE = (
    "cut = Reshape (x, windows)  turned = Transpose <perm = [0, 1, 3, 2, 4, 5]> (cut)  whole = Reshape (turned, map)"
)
MERGE = """even = Slice (x, i0, end, i1, i2)  odd = Slice (x, i1, end, i1, i2)
    a = Slice (even, i0, end, i2, i2)  b = Slice (odd, i0, end, i2, i2)
    c = Slice (even, i1, end, i2, i2)  d = Slice (odd, i1, end, i2, i2)  y = Concat <axis = -1> (a, b, c, d)"""


def moved(body, result, shape="N, 4, 6, 16", **settings):
    proto = models.model(f"(float[{shape}] x) => (float[{result}] y) {{ {body} }}", **NUMBERS)
    return rewritten(gather_moved_rows, proto, {"x": normal(3, 4, 6, 16)}, tolerance=0, **settings)


@pytest.mark.parametrize("shape", ["N, 4, 6, 16", "3, 4, 6, 16"])
@pytest.mark.parametrize(
    ("body", "result"),
    [
        (f"{ROLL.format('x', 'i1', 'rolled')}  {PARTITION}", "M, 4, 16"),
        (f"{REVERSE}  {ROLL.format('whole', 'back', 'y')}", "N, 4, 6, 16"),
        (MERGE, "N, 2, 3, 64"),
    ],
)
def test_rolls_windows_and_merges_are_one_gather(body, result, shape):
    assert moved(body, result, shape).ops == {"Reshape": 2, "Gather": 1}


def test_a_roll_along_the_batch_is_left_alone():
    assert (
        moved(ROLL.format("x", "i1", "y").replace("i1)", "i0)").replace("= 1>", "= 0>"), "N, 4, 6, 16").ops["Concat"]
        == 1
    )


def test_the_input_of_a_convolution_is_left_alone():
    assert moved(f"{ROLL.format('x', 'i1', 'rolled')}  y = Conv (rolled, kernel)", "N, 4, 6, 16").count == 0


def test_a_map_of_unknown_size_is_left_alone():
    assert moved(ROLL.format("x", "i1", "y"), "N, H, W, 16", "N, H, W, 16").count == 0


def test_a_tensor_that_the_user_names_stays():
    assert moved(MERGE, "N, 2, 3, 64", kept=["even"]).count == 0
