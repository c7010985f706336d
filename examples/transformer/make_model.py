"""Write a two-layer encoder with random weights and BERT's inputs: python make_model.py DIR"""

import sys
from pathlib import Path

import numpy as np
import onnx

VOCABULARY, WIDTH, HEADS, LAYERS = 1000, 64, 4, 2

LAYER = """
    norm{n} = LayerNormalization (hidden{n}, gain)
    qkv{n} = MatMul (norm{n}, qkv_weight{n})
    heads{n} = Reshape (qkv{n}, split_heads)
    by_head{n} = Transpose <perm = [0, 2, 1, 3]> (heads{n})
    query{n}, key{n}, value{n} = Split <axis = 3> (by_head{n})
    keys{n} = Transpose <perm = [0, 1, 3, 2]> (key{n})
    product{n} = MatMul (query{n}, keys{n})
    scaled{n} = Mul (product{n}, scale)
    masked{n} = Add (scaled{n}, mask_bias)
    attention{n} = Softmax (masked{n})
    context{n} = MatMul (attention{n}, value{n})
    by_token{n} = Transpose <perm = [0, 2, 1, 3]> (context{n})
    joined{n} = Reshape (by_token{n}, join_heads)
    projected{n} = MatMul (joined{n}, out_weight{n})
    middle{n} = Add (hidden{n}, projected{n})
    middle_norm{n} = LayerNormalization (middle{n}, gain)
    up{n} = MatMul (middle_norm{n}, up_weight{n})
    active{n} = Relu (up{n})
    down{n} = MatMul (active{n}, down_weight{n})
    hidden{next} = Add (middle{n}, down{n})
"""
GRAPH = f"""<ir_version: 8, opset_import: ["": 17]>
encoder (int64[batch, tokens] input_ids, int64[batch, tokens] attention_mask)
    => (float[batch, tokens, {WIDTH}] last_hidden_state)
<
    float one = {{1.0}}, float lowest = {{-3.0e38}}, float scale = {{{(WIDTH // HEADS) ** -0.5}}},
    int64[2] mask_axes = {{1, 2}}, int64[4] split_heads = {{0, 0, {HEADS}, {3 * WIDTH // HEADS}}},
    int64[3] join_heads = {{0, 0, {WIDTH}}}
> {{
    hidden0 = Gather (embeddings, input_ids)
    mask_float = Cast <to = 1> (attention_mask)
    mask_wide = Unsqueeze (mask_float, mask_axes)
    padding = Sub (one, mask_wide)
    mask_bias = Mul (padding, lowest)
    {"".join(LAYER.format(n=n, next=n + 1) for n in range(LAYERS))}
    last_hidden_state = LayerNormalization (hidden{LAYERS}, gain)
}}"""


def main(folder):
    random = np.random.default_rng(0)
    weights = {"embeddings": random.normal(size=(VOCABULARY, WIDTH)), "gain": np.ones(WIDTH)}
    for n in range(LAYERS):
        for name, rows, columns in (("qkv", 1, 3), ("out", 1, 1), ("up", 1, 4), ("down", 4, 1)):
            weights[f"{name}_weight{n}"] = random.normal(0, (rows * WIDTH) ** -0.5, (rows * WIDTH, columns * WIDTH))
    model = onnx.parser.parse_model(GRAPH)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.float32(w), name) for name, w in weights.items())
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / "encoder.onnx")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
