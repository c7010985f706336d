import numpy as np
import pytest

import trtkit
from tests.support import encoders, models

pytestmark = pytest.mark.gpu


def test_the_tuned_engine_is_right_and_its_plan_builds_it_again(tmp_path):
    model = models.save(encoders.bert(batch=4), tmp_path / "bert.onnx")
    np.savez(tmp_path / "tokens.npz", **encoders.tokens(24))
    given = {"data": trtkit.DataFiles(tmp_path / "tokens.npz"), "check": trtkit.Check(max_error=0.1)}
    result = trtkit.tune(model, options=trtkit.BuilderOptions(optimization_level=0), **given)

    rows = {row.name: row for row in result.candidates}
    assert rows["FP16"].latency_ms > 0 and rows["INT8"].latency_ms > 0
    assert result.stopped == "finished" and result.record.accuracy.ran_on == "engine"
    again = trtkit.build(model, tmp_path / "again.trt", plan=result.plan, **given)
    assert again.record.precision == result.record.precision
    feed = encoders.tokens(4, seed=1)
    for path in (result.engine, again.engine):
        with trtkit.Engine(path) as engine:
            assert models.error(engine.infer(feed)["state0"], models.run(model, feed)["state0"]) < 0.1
