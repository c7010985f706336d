import pytest

import trtkit
from tests.support import models
from tests.support.decoders import SHAPES, decoder, steps

pytestmark = pytest.mark.gpu


def test_an_engine_takes_an_empty_cache(tmp_path):
    source, feeds = models.save(decoder(), tmp_path / "model.onnx"), list(steps([0, 6, 0, 7]))
    options = trtkit.BuilderOptions(optimization_level=0)
    built = trtkit.build(source, precision=trtkit.Precision(fp16=True), data=feeds, shapes=SHAPES, options=options)
    assert built.record.accuracy.ran_on == "engine"
    with trtkit.Engine(built.engine) as engine:
        for feed in feeds:
            got = engine.infer(feed)
            assert all(models.error(got[name], want) < 0.02 for name, want in models.run(source, feed).items())
