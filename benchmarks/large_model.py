"""The time and peak memory of `trtkit quantize` on a large transformer with random weights."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.measure import TRTKIT, print_table, run_command

HEAD, TOKENS, SAMPLES = 64, 16, 32


def _block(n: int) -> str:
    heads = " ".join(
        f"{role}{n} = MatMul (a{n}, {role}_weight{n})  {role}_cut{n} = Reshape ({role}{n}, by_head) "
        f"{role}_heads{n} = Transpose <perm = {order}> ({role}_cut{n})"
        for role, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
    )
    return f"""
        a{n} = LayerNormalization (x{n}, gain)  {heads}
        scores{n} = MatMul (q_heads{n}, k_heads{n})  scaled{n} = Mul (scores{n}, scale)  p{n} = Softmax (scaled{n})
        mixed{n} = MatMul (p{n}, v_heads{n})  by_token{n} = Transpose <perm = [0, 2, 1, 3]> (mixed{n})
        joined{n} = Reshape (by_token{n}, flat)  o{n} = MatMul (joined{n}, o_weight{n})  middle{n} = Add (x{n}, o{n})
        b{n} = LayerNormalization (middle{n}, gain)  up{n} = MatMul (b{n}, up_weight{n})  active{n} = Relu (up{n})
        down{n} = MatMul (active{n}, down_weight{n})  x{n + 1} = Add (middle{n}, down{n})"""


def write_model(path: Path, blocks: int, width: int, dtype: str, external: bool) -> None:
    kind, random = f"{'float16' if dtype == 'float16' else 'float'}[N, {TOKENS}, {width}]", np.random.default_rng(0)
    body = "".join(map(_block, range(blocks)))
    header = '<ir_version: 8, opset_import: ["": 17]>'
    model = onnx.parser.parse_model(f"{header} large ({kind} x0) => ({kind} x{blocks}) {{ {body} }}")
    small = {"gain": np.ones(width, dtype), "scale": np.array(HEAD**-0.5, dtype)}
    small |= {"by_head": np.array([0, 0, -1, HEAD]), "flat": np.array([0, 0, width])}
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in small.items())
    shapes = dict.fromkeys("qkvo", (width, width)) | {"up": (width, 4 * width), "down": (4 * width, width)}
    for n, (role, shape) in ((n, each) for n in range(blocks) for each in shapes.items()):
        weight = (random.random(shape, np.float32) - 0.5) * shape[0] ** -0.5
        model.graph.initializer.append(numpy_helper.from_array(weight.astype(dtype), f"{role}_weight{n}"))
    onnx.save(model, path, save_as_external_data=external, location=f"{path.name}.data")
    np.save(path.with_suffix(".npy"), random.normal(size=(SAMPLES, TOKENS, width)).astype(dtype))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.large_model", description=__doc__)
    parser.add_argument("--blocks", type=int, default=10, help="each has 12 x width x width weights")
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--one-file", action="store_true", help="keep the weights inside the ONNX file")
    parser.add_argument("--flags", default="--int4", help="trtkit's, as one text")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model, log = Path(name, "model.onnx"), Path(name, "log")
        write_model(model, given.blocks, given.width, given.dtype, not given.one_file)
        size = sum(path.stat().st_size for path in Path(name).glob("model.onnx*")) / 1e9
        flags = [f"--output={name}/quantized.onnx", f"--data={model.with_suffix('.npy')}", *given.flags.split()]
        row = run_command([*TRTKIT, "quantize", model, "--no-gate", *flags], log)
        print(log.read_text())
    print_table(f"{size:.2f} GB", {given.flags: row | {"of the model's size": float(row["peak GB"]) / size}})


if __name__ == "__main__":
    main()
