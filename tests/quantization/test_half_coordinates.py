import numpy as np
import onnxruntime as ort
import pytest

import trtkit
from tests.support import models
from tests.support.lowering import integers

WIDTH = 1600
GRID = np.stack(np.meshgrid(np.linspace(-1, 1, WIDTH), np.linspace(-1, 1, 4)), -1)[None]
SAMPLERS = {
    "flow": """t = Transpose <perm = [0, 2, 3, 1]> (flow)  shift = Div (t, width)  places = Add (shift, grid)
        y = GridSample <align_corners = 1> (x, places)""",
    "transform": """mean = GlobalAveragePool (flow)  row = Reshape (mean, flat)  small = Div (row, width)
        matrix = Add (small, identity)  places = MatMul (grid, matrix)
        y = GridSample <align_corners = 1> (x, places)""",
    "index": """nudge = Mul (flow, tenth)  places = Add (nudge, columns)  index = Cast <to = 7> (places)
        y = GatherElements <axis = 3> (x, index)""",
}


def to_half(folder, proto, **settings):
    source = models.save(proto, folder / "a.onnx")
    return trtkit.quantize(source, folder / "b.onnx", precision=trtkit.Precision(fp16=True), **settings)


@pytest.mark.parametrize("kind", SAMPLERS)
def test_the_places_that_are_sampled_are_computed_in_fp32(tmp_path, kind):
    shape = f"float[1, 2, 4, {WIDTH}]"
    proto = models.model(
        f"({shape} x) => ({shape} y) {{ flow = Conv (x, w)  {SAMPLERS[kind]} }}",
        **{"w": models.weight(2, 2, 1, 1), "grid": GRID, "width": np.float32(WIDTH), "flat": integers(1, 2)},
        **{"identity": np.eye(2), "tenth": np.float32(0.1), "columns": np.arange(WIDTH) + 0.6},
    )
    result = to_half(tmp_path, proto, data=trtkit.RandomData(2))
    assert result.fp32_nodes["places_node"] == "coordinates"
    assert "flow_node" not in result.fp32_nodes
    assert result.accuracy.error < 0.003


@pytest.mark.parametrize("optimize", [False, True])
@pytest.mark.parametrize("operands", [", scales", ", , size"])
@pytest.mark.parametrize("side", ["Identity (whole)", "Cast <to = 7> (root)"])
def test_onnxruntime_runs_a_model_with_a_cubic_resize_of_its_positions(tmp_path, side, operands, optimize):
    proto = models.model(
        f"""(float[1, 6, 6, 64] x) => (float[1, 6, 6, 64] y) {{
            root = Pow (count, half)  side = {side}  square = Concat <axis = 0> (one, side, side, width)
            table = Reshape (positions, square)  planes = Transpose <perm = [0, 3, 1, 2]> (table)
            fitted = Resize <mode = "cubic"> (planes, {operands})
            rows = Transpose <perm = [0, 2, 3, 1]> (fitted)  h = MatMul (x, w)  y = Add (h, rows)
        }}""",
        **{"w": models.weight(64, 64), "positions": models.weight(144, 64), "count": [144.0], "half": [0.5]},
        **{"whole": integers(12), "one": integers(1), "width": integers(64), "size": integers(1, 64, 6, 6)},
        scales=[1, 1, 0.5, 0.5],
    )
    result = to_half(tmp_path, proto, options=trtkit.BuilderOptions(optimize=optimize))
    feed = {"x": models.normal(1, 6, 6, 64)}
    (got,) = ort.InferenceSession(result.model).run(None, feed)
    assert models.error(got, models.run(proto, feed)["y"]) < 0.003
