"""A small text encoder, spelt as older exports of BERT are."""

import numpy as np

from tests.support import models
from tests.support.models import weight

WORDS = 50


def _norm(source, result):
    return f"""
        {result}_mean = ReduceMean <axes = [-1]> ({source})  {result}_centred = Sub ({source}, {result}_mean)
        {result}_square = Pow ({result}_centred, two)  {result}_variance = ReduceMean <axes = [-1]> ({result}_square)
        {result}_safe = Add ({result}_variance, epsilon)  {result}_root = Sqrt ({result}_safe)
        {result}_unit = Div ({result}_centred, {result}_root)  {result}_gained = Mul ({result}_unit, gain)
        {result} = Add ({result}_gained, shift)"""


def _linear(source, result, role):
    return f"{result}_product = MatMul ({source}, w_{role})  {result} = Add (b_{role}, {result}_product)"


def _block(source, n):
    heads = "\n".join(
        f"""{_linear(source, f"{role}{n}", f"{role}{n}")}  {role}{n}_cut = Reshape ({role}{n}, by_head)
        {role}{n}_heads = Transpose <perm = {order}> ({role}{n}_cut)"""
        for role, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return f"""{heads}
        scores{n} = MatMul (q{n}_heads, k{n}_heads)  scaled{n} = Div (scores{n}, root_of_head)
        masked{n} = Add (scaled{n}, hidden)  weights{n} = Softmax <axis = -1> (masked{n})
        context{n} = MatMul (weights{n}, v{n}_heads)  by_token{n} = Transpose <perm = [0, 2, 1, 3]> (context{n})
        joined{n} = Reshape (by_token{n}, flat)  {_linear(f"joined{n}", f"o{n}", f"o{n}")}
        sum{n} = Add (o{n}, {source})  {_norm(f"sum{n}", f"middle{n}")}
        {_linear(f"middle{n}", f"up{n}", f"up{n}")}
        argument{n} = Div (up{n}, root_of_two)  erf{n} = Erf (argument{n})  gate{n} = Add (erf{n}, one)
        twice{n} = Mul (up{n}, gate{n})  gelu{n} = Mul (twice{n}, half)
        {_linear(f"gelu{n}", f"down{n}", f"down{n}")}
        total{n} = Add (down{n}, middle{n})  {_norm(f"total{n}", f"state{n}")}"""


def bert(blocks=1, width=64, head=32, length=16, batch="N", causal=False):
    """LayerNorm and GELU are in pieces, the mask is float32's most negative number, and the values are uneven."""
    weights = {}
    for n in range(blocks):
        sizes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 2 * width), "down": (2 * width, width)}
        for seed, (role, shape) in enumerate(sizes.items(), 10 * n):
            weights[f"w_{role}{n}"] = weight(*shape, seed=seed) * 0.6
            weights[f"b_{role}{n}"] = weight(shape[1], seed=seed) / 20
        gains = np.random.default_rng(n).permutation(np.logspace(-1, 1, width))
        weights[f"w_v{n}"] *= gains
        weights[f"b_v{n}"] *= gains
        weights[f"w_o{n}"] /= gains[:, None]
    body = "".join(_block(f"state{n - 1}" if n else "embedded", n) for n in range(blocks))
    weights |= {"past": np.tri(length)} if causal else {}
    seen = "keys = Cast <to = 1> (spread)  seen = Mul (keys, past)" if causal else "seen = Cast <to = 1> (spread)"
    return models.model(
        f"""(int64[{batch}, {length}] input_ids, int64[{batch}, {length}] attention_mask)
            => (float[{batch}, {length}, {width}] state{blocks - 1}) {{
            words = Gather (table, input_ids)  {_norm("words", "embedded")}
            spread = Unsqueeze (attention_mask, mask_axes)  {seen}
            unseen = Sub (one, seen)  hidden = Mul (unseen, lowest)
            {body}
        }}""",
        opset=14,
        table=weight(WORDS, width),
        gain=1 + weight(width) / 10,
        shift=weight(width, seed=1) / 10,
        by_head=[0, 0, width // head, head],
        flat=[0, 0, width],
        mask_axes=[1, 2],
        lowest=np.finfo(np.float32).min,
        root_of_head=head**0.5,
        root_of_two=2**0.5,
        epsilon=1e-12,
        half=0.5,
        one=1.0,
        two=2.0,
        **weights,
    )


def tokens(count, length=16, seed=0):
    """Sentences of several lengths, padded."""
    random = np.random.default_rng(seed)
    mask = np.arange(length) < random.integers(length // 2, length + 1, (count, 1))
    return {"input_ids": random.integers(1, WORDS, (count, length)) * mask, "attention_mask": mask.astype(np.int64)}
