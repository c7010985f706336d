import numpy as np
import pytest

import trtkit
from tests.support import half_cases, models

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("case", half_cases.OVERFLOWS)
def test_fp16_engine_survives_what_would_overflow(case, tmp_path):
    proto, feed, at_risk = case()
    out = tmp_path / "model.trt"
    result = trtkit.build(
        models.save(proto, tmp_path / "model.onnx"),
        out,
        precision=trtkit.Precision(fp16=True),
        data=[feed],
        options=trtkit.BuilderOptions(optimization_level=0, optimize=False),
    )
    assert at_risk <= set(result.record.fp32_nodes) and result.record.gate.first_miss is None
    with trtkit.Engine(out) as engine:
        got = engine.infer(feed)["y"]
    assert got.dtype == np.float32
    assert models.error(got, models.run(proto, feed)["y"]) < 0.01
