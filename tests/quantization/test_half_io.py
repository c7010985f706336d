import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models

PICTURES = models.normal(8, 3, 16, 16)


@pytest.mark.parametrize("precision", [{"fp16": True}, {"int8": True}, {"int8": True, "fp16": True}])
def test_the_ends_are_fp16_and_keep_their_names(workdir, precision):
    precision = trtkit.Precision(io_type="fp16", **precision)
    result = trtkit.quantize("model.onnx", "out.onnx", precision=precision, data=PICTURES)
    got = models.run("out.onnx", {"input": PICTURES.astype(np.float16)})["logits"]
    assert got.dtype == np.float16 and models.error(got, models.run("model.onnx", {"input": PICTURES})["logits"]) < 0.03
    casts = sum(node.op_type == "Cast" for node in onnx.load(result.model).graph.node)
    assert casts == (0 if precision.fp16 else 2)
    assert trtkit.build(
        "model.onnx", precision=precision, data=PICTURES, shapes={"input": (2, 3, 16, 16)}
    ).engine.exists()


@pytest.mark.parametrize(("gain", "scale", "name"), [(1e6, 1, "logits"), (1e-6, 1e6, "input")])
@pytest.mark.parametrize("precision", [{"fp16": True}, {"int8": True}])
def test_values_that_fp16_cannot_hold_are_refused(workdir, precision, gain, scale, name):
    models.save(models.cnn(gain=gain), "model.onnx")
    with pytest.raises(trtkit.InputError, match=f"'{name}' reaches .* --io-type"):
        trtkit.quantize(
            "model.onnx", "out.onnx", precision=trtkit.Precision(io_type="fp16", **precision), data=PICTURES * scale
        )
