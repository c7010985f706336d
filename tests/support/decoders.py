"""A decoder with a KV cache, and its feeds."""

import numpy as np

from tests.support import models
from tests.support.lowering import integers
from tests.support.models import normal, weight


def decoder():
    """One step of attention over a cache of keys and one of values."""
    text = """(int64[1, S] input_ids, float[1, 1, P, 32] past_key, float[1, 1, P, 32] past_value)
        => (float[1, 1, S, 50] logits, float[1, 1, T, 32] present_key, float[1, 1, T, 32] present_value) {
        flat = Gather (table, input_ids)
        h = Unsqueeze (flat, one)
        k = MatMul (h, wk)
        present_key = Concat <axis = 2> (past_key, k)
        present_value = Concat <axis = 2> (past_value, h)
        keys = Transpose <perm = [0, 1, 3, 2]> (present_key)
        scores = MatMul (h, keys)
        shares = Softmax (scores)
        mixed = MatMul (shares, present_value)
        logits = MatMul (mixed, out)
    }"""
    return models.model(text, table=weight(50, 32), wk=weight(32, 32), out=weight(32, 50), one=integers(1))


def steps(pasts):
    for seed, past in enumerate(pasts):
        cache = {f"past_{name}": normal(1, 1, past, 32, seed=seed + len(name)) / 4 for name in ("key", "value")}
        yield {"input_ids": np.random.default_rng(seed).integers(50, size=(1, 1 if past else 6)), **cache}


SHAPES = ["input_ids:1x1..1x1..1x8", "past_*:1x1x0x32..1x1x4x32..1x1x16x32"]
