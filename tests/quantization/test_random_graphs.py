"""The graph rewrites on seeded random graphs: whatever the wiring, the result is valid and computes much the same."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtkit
from tests.support import models
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model
from trtkit.graph.opsets import upgrade

# Each keeps the shape N x 8 x 8 x 8. `t` is the result, `a` the tensor before it and `b` any earlier one.
LAYERS = [
    "{t} = Conv <pads = [1, 1, 1, 1]> ({a}, kernel, bias)",
    "{t} = Conv ({a}, point)",
    "{t} = Conv ({a}, uneven, bias)",
    "{t} = Conv <pads = [1, 1, 1, 1], group = 8> ({a}, depthwise)",
    "{t} = Conv <pads = [2, 2, 2, 2], dilations = [2, 2], group = 2> ({a}, grouped, bias)",
    "{t} = ConvTranspose <pads = [1, 1, 1, 1]> ({a}, kernel, bias)",
    "{t}c = Concat <axis = 1> ({a}, {b})  {t} = Conv ({t}c, wide)",
    "{t}d = Conv <strides = [2, 2]> ({a}, point)  {t} = ConvTranspose <strides = [2, 2]> ({t}d, up)",
    "{t} = MatMul ({a}, matrix)",
    "{t}m = MatMul ({a}, matrix)  {t} = Add (bias, {t}m)",
    "{t}f = Flatten <axis = 3> ({a})  {t}g = Gemm <transB = 1> ({t}f, matrix, bias)  {t} = Reshape ({t}g, shape)",
]
GLUE = [
    "{t} = Relu ({a})",
    "{t} = LeakyRelu ({a})",
    "{t} = Tanh ({a})",
    "{t} = Identity ({a})",
    "{t} = Add ({a}, {b})",
    "{t} = Add ({b}, {a})",
    "{t} = Max ({a}, {b})",
    "{t} = Mul ({a}, gains)",
    "{t}s = Sigmoid ({a})  {t} = Mul ({a}, {t}s)",
    "{t}p = GlobalAveragePool ({b})  {t}s = Sigmoid ({t}p)  {t} = Mul ({a}, {t}s)",
    "{t} = MaxPool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ({a})",
    "{t} = AveragePool <kernel_shape = [3, 3], pads = [1, 1, 1, 1]> ({a})",
    "{t} = BatchNormalization ({a}, positive, bias, bias, positive)",
    "{t} = Transpose <perm = [0, 2, 3, 1]> ({a})",
    "{t}s = Shape ({b})  {t} = Reshape ({a}, {t}s)",
    "{t}m = ReduceMean <axes = [1]> ({a})  {t} = Sub ({a}, {t}m)",
    "{t}u, {t}v = Split <axis = 1> ({a})  {t} = Concat <axis = 1> ({t}v, {t}u)",
]
GAINS = np.geomspace(0.3, 3, 8).reshape(8, 1, 1)
WEIGHTS = {
    "kernel": models.weight(8, 8, 3, 3),
    "point": models.weight(8, 8, 1, 1),
    "uneven": models.weight(8, 8, 1, 1, seed=1) * GAINS[..., None],
    "depthwise": models.weight(8, 1, 3, 3),
    "grouped": models.weight(8, 4, 3, 3),
    "wide": models.weight(8, 16, 1, 1),
    "up": models.weight(8, 8, 2, 2),
    "matrix": models.weight(8, 8),
    "bias": models.normal(8) / 4,
    "positive": np.linspace(0.5, 2, 8),
    "gains": GAINS,
    "shape": [-1, 8, 8, 8],
}
SAMPLES = models.normal(8, 8, 8, 8)


def random_model(random):
    """Two outputs, of which one may feed later nodes. Some nodes have no name."""
    names, lines = ["x"], []
    for index in range(random.integers(3, 10)):
        step = random.choice(LAYERS if index == 1 or random.random() < 0.4 else GLUE)
        lines.append(step.format(t=f"t{index}", a=names[-1], b=random.choice(names)))
        names.append(f"t{index}")
    kind = f"float[{random.choice(['N', '2'])}, 8, 8, 8]"
    text = f"({kind} x) => ({kind} {names[-1]}, {kind} {random.choice(names[1:-1])}) {{ {'  '.join(lines)} }}"
    proto = models.model(text, int(random.choice([9, 11, 13, 17])), **WEIGHTS)
    for node in proto.graph.node:
        node.name = node.name if random.random() < 0.7 else ""
    return proto


def joined(results):
    results = list(results)
    return {name: np.concatenate([each[name] for each in results]) for name in results[0]}


def worst_error(path, proto):
    feeds = [{"x": pair} for pair in SAMPLES.reshape(-1, 2, 8, 8, 8)]
    got = joined(OnnxRunner(load_model(path)).run_all(feeds))
    want = joined(models.run(proto, feed) for feed in feeds)
    assert {name: array.dtype for name, array in got.items()} == {name: array.dtype for name, array in want.items()}
    return max(models.error(got[name], want[name]) for name in want)


@pytest.mark.parametrize("seed", range(12))
def test_an_upgrade_computes_the_same(tmp_path, seed):
    random = np.random.default_rng([0, seed])
    proto = random_model(random)
    upgraded = upgrade(load_model(models.save(proto, tmp_path / "model.onnx")), int(random.choice([18, 19, 22])))
    onnx.checker.check_model(ir.to_proto(upgraded), full_check=True)
    assert worst_error(models.save(ir.to_proto(upgraded), tmp_path / "new.onnx"), proto) < 1e-5


@pytest.mark.parametrize("seed", range(24))
def test_a_reduced_model_is_valid_close_and_builds(tmp_path, seed):
    random = np.random.default_rng([1, seed])
    proto = random_model(random)
    kinds = ["int8", "int8 fp16", "int8 bf16", "int8 fp16", "fp16", "bf16"][seed % 6].split()
    settings = dict.fromkeys(kinds, True)
    if "int8" in kinds:
        settings["method"] = str(random.choice(["auto", "auto", "mse", "max"]))
    if len(kinds) > 1 or "int8" not in kinds:
        settings["keep_fp32"] = [node.name for node in proto.graph.node if node.name and random.random() < 0.15]
    source, reduced = models.save(proto, tmp_path / "model.onnx"), tmp_path / "reduced.onnx"

    precision = trtkit.Precision(**settings)
    result = trtkit.quantize(source, reduced, precision=precision, data=[SAMPLES], validation=[SAMPLES])

    onnx.checker.check_model(reduced, full_check=True)
    operators = {node.op_type for node in onnx.load(reduced).graph.node}
    assert ("QuantizeLinear" in operators) == ("INT8" in result.precision)
    assert "INT8" in result.precision or "int8" not in kinds or settings["keep_fp32"]
    error = worst_error(reduced, proto)
    assert error < (0.1 if "int8" in kinds else 0.03 if "bf16" in kinds else 0.005)
    assert result.accuracy.error == pytest.approx(error, rel=0.01, abs=1e-7)
    assert trtkit.build(reduced, options=trtkit.BuilderOptions(backend="rtx", target_gpus="8.9")).engine.exists()
