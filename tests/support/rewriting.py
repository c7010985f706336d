"""Running one of the optimizer's passes on a small model."""

from collections import Counter
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir

from tests.support import models
from trtkit.graph.inference import infer_types
from trtkit.graph.normal_form import normalize
from trtkit.graph.origins import origins_of
from trtkit.graph.passes import Pass


def rewritten(rewrite, proto, feed, *, kept=(), opset=17, tolerance=1e-5):
    """Gives the `count`, the `model`, its `ops` and its `origins`, once onnxruntime has given the same answers."""
    model = ir.from_proto(proto)
    normalize(model)
    infer_types(model)
    model, count = Pass("test", rewrite).apply(model, kept, opset)
    result = ir.to_proto(model)
    onnx.checker.check_model(result, full_check=True)
    got, want = models.run(result, feed), models.run(proto, feed)
    assert list(got) == list(want)
    for name in want:
        np.testing.assert_allclose(got[name], want[name], atol=tolerance * np.abs(want[name]).max(), strict=True)
    ops = Counter(node.op_type for node in result.graph.node)
    return SimpleNamespace(count=count, model=result, ops=ops, origins=origins_of(model))
