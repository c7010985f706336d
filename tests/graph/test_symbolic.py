"""What symbolic inference claims is what onnxruntime computes, at every size within the bounds."""

import random

import numpy as np
import onnx_ir as ir
import pytest

from tests.support import models
from trtkit.graph.edit import tensors
from trtkit.graph.normal_form import normalize
from trtkit.graph.symbolic.analysis import Analysis

NUMBERS = {f"n{number}".replace("-", "m"): [number] for number in (-8, -3, -2, -1, 0, 1, 2, 3, 4, 8, 2**31 - 1)}
# `t` and `u` are tensors of three axes, and `a` and `b` are sizes.
TENSORS = [
    "{new} = Slice ({t}, {a}, {b}, n2)",
    "{new} = Slice ({t}, {a}, {b}, n2, {step})",
    "{new} = Concat <axis = 2> ({t}, {u})",
    "{new} = Add ({t}, {u})",
    "{new} = Transpose <perm = [0, 2, 1]> ({t})",
    "{new}s = Concat <axis = 0> (n1, {a}, nm1)  {new} = Reshape ({t}, {new}s)",
    "{new}s = Concat <axis = 0> (n1, n1, {a})  {new} = Expand ({t}, {new}s)",
    "{new}p = Abs ({a})  {new}s = Concat <axis = 0> (n0, n0, {new}p, n0, n0, n1)  {new} = Pad ({t}, {new}s)",
    "{new} = MaxPool <kernel_shape = [2], strides = [{stride}], ceil_mode = {flag}, pads = [{flag}, 1]> ({t})",
    '{new} = AveragePool <kernel_shape = [3], strides = [{stride}], auto_pad = "SAME_UPPER"> ({t})',
    "{new} = Resize ({t}, , scales{flag})",
    "{new}k = Abs ({a})  {new}, {new}i = TopK ({t}, {new}k)",
]
SIZES = [
    "{new} = Shape <start = 2> ({t})",
    "{new} = Shape <start = 1, end = 2> ({t})",
    *(f"{{new}} = {op} ({{a}}, {{b}})" for op in ("Add", "Sub", "Min", "Max")),
    "{new} = Mul (h, w)",  # and no product of products, which would soon outgrow the memory
    *(f"{{new}} = {op} ({{a}}, {{step}})" for op in ("Mul", "Div", "Mod")),
    *(f"{{new}}c = {op} ({{a}}, {{b}})  {{new}} = Where ({{new}}c, {{a}}, n3)" for op in ("Less", "Equal")),
    *(
        f"""{{new}}a = Cast <to = 1> ({{a}})  {{new}}b = Cast <to = 1> ({{step}})  {{new}}f = {op} ({{new}}a, {{new}}b)
        {{new}}r = Floor ({{new}}f)  {{new}} = Cast <to = 7> ({{new}}r)"""
        for op in ("Mul", "Div", "Sub")
    ),
]


def program(generator):
    pools, lines = {"t": ["x"], "a": ["h", "w"]}, ["h = Shape <start = 1, end = 2> (x)  w = Shape <start = 2> (x)"]
    for index in range(7):
        kind = generator.choice("ta")
        names = {key: generator.choice(pools["t"]) for key in "tu"}
        names |= {key: generator.choice(generator.choice([pools["a"], list(NUMBERS)[:-1]])) for key in "ab"}
        names |= {"step": generator.choice(["n2", "n3", "nm1", "nm2"]), "new": f"v{index}"}
        line = generator.choice(TENSORS if kind == "t" else SIZES)
        lines.append(line.format(**names, stride=generator.randint(1, 3), flag=generator.randint(0, 1)))
        pools[kind].append(f"v{index}")
    outputs = ", ".join([f"float[] {name}" for name in pools["t"][1:]] + [f"int64[] {name}" for name in pools["a"]])
    text = f"(float[1, H, W] x) => ({outputs}) {{ {'  '.join(lines)} }}"
    return models.model(text, 19, scales0=[1.0, 1, 2], scales1=[1, 1, 0.7], **NUMBERS)


def holds(algebra, claim, actual, sizes):
    """Whether a claim allows a number. `sizes` has the symbols met so far, each of which must keep its value."""
    low, high = algebra.bounds(claim)
    rest = claim if isinstance(claim, int) else claim.subs(sizes)
    if getattr(rest, "is_Symbol", False):
        sizes[rest] = actual
    return low <= actual <= high and (bool(getattr(rest, "free_symbols", ())) or rest == actual)


def test_random_programs():
    generator, ran, proved = random.Random(0), 0, 0
    for _ in range(120):
        proto, low = program(generator), generator.randint(1, 6)
        normalize(model := ir.from_proto(proto))
        bounds = generator.choice([{}, {("x", 1): (low, low), ("x", 2): (low, low + 4)}])
        known = Analysis(model, bounds)
        if any(0 in (known.shape(value) or ()) for value in tensors(model).values()):  # which can abort onnxruntime
            continue
        for height, width in [(low, width) for width in range(low, low + 5)]:
            try:
                got = models.run(proto, optimize=False, feed={"x": np.ones((1, height, width), "f")})
            except Exception:
                continue
            if not all(array.size for array in got.values()):
                continue
            ran, sizes = ran + 1, {}
            assert not any(map(known.failure, model.graph)), model
            for name, value in tensors(model).items():
                if name in got:
                    is_size = got[name].dtype == np.int64
                    claims, actual = (
                        (known.entries(value), got[name]) if is_size else (known.shape(value), got[name].shape)
                    )
                    proved += claims is not None
                    for claim, number in zip(actual if claims is None else claims, actual, strict=True):
                        assert claims is None or holds(known.algebra, claim, int(number), sizes), (name, str(model))
    assert ran > 100 and proved > 6 * ran


@pytest.mark.parametrize(
    ("body", "size"),
    [
        ("windows = Reshape (x, cut)  y = Reshape (windows, joined)", 16),
        (
            """shape = Shape (x)  n = Gather (shape, n0)  k = Mul (n, n4)  s = Concat <axis = 0> (k, nm1)
            y = Reshape (x, s)""",
            4,
        ),
        ("shape = Shape (x)  n = Gather (shape, n0)  s = Concat <axis = 0> (n4, nm1)  y = Reshape (x, s)", None),
    ],
)
def test_a_dynamic_batch_cancels_out(body, size):
    proto = models.model(
        f"(float[N, 16] x) => (float[A, 7] y) {{ {body} }}", cut=[-1, 2, 2], joined=[-1, 16], **NUMBERS
    )
    normalize(model := ir.from_proto(proto))
    assert Analysis(model).size(model.graph.outputs[0], 1) == size


@pytest.mark.parametrize(("most", "followed"), [(2**24, True), (2**24 + 1, False)])
def test_a_size_is_followed_through_floats_while_they_hold_it(most, followed):
    text = "(float[N] x) => (int64[1] y) { s = Shape (x)  f = Cast <to = 1> (s)  y = Cast <to = 7> (f) }"
    normalize(model := ir.from_proto(models.model(text)))
    known = Analysis(model, {("x", 0): (1, most)})
    [entry], [size] = known.entries(model.graph.outputs[0]), known.shape(model.graph.inputs[0])
    assert (entry == size) == followed and size in known.algebra.sources(entry)
