"""Train a digit classifier, build its INT8 engine, and score both on held-out images: python run.py [DIR]"""

import shlex
import subprocess
import sys
from pathlib import Path

import make_model
import numpy as np
import onnxruntime
from PIL import Image

import trtkit

BUILD = (
    "build digits.onnx --int8 --images calibration --preprocess yolo "
    "--shape image:1x1x8x8..50x1x8x8..400x1x8x8 --save-onnx digits.int8.onnx"
)


def run_onnx(path, images):
    options = onnxruntime.SessionOptions()
    # Round as the Q/DQ nodes say, without onnxruntime's own INT8 kernels, which are not TensorRT's.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return session.run(None, {"image": images})[0]


def main(folder):
    make_model.main(folder)
    print(f"\n$ trtkit {BUILD}", flush=True)
    if code := subprocess.run([sys.executable, "-m", "trtkit", *shlex.split(BUILD)], cwd=folder).returncode:
        sys.exit(code)

    paths = sorted(folder.glob("evaluation/*/*.png"))
    images = np.stack([np.asarray(Image.open(path), np.float32)[None] for path in paths]) / 255
    labels = np.array([int(path.parent.name) for path in paths])
    logits = {"float": run_onnx(folder / "digits.onnx", images)}
    if trtkit.inspect(folder / "digits.trt").record.accuracy.ran_on == "engine":
        with trtkit.Engine(folder / "digits.trt") as engine:
            logits["INT8, on the engine"] = engine.infer({"image": images})["logits"]
    else:
        logits["INT8, simulated since no GPU here runs the engine"] = run_onnx(folder / "digits.int8.onnx", images)

    print(f"\nAccuracy on {len(paths)} held-out images")
    for name, scores in logits.items():
        print(f"  {np.mean(scores.argmax(1) == labels):7.2%}  {name}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "build"))
