"""Each tool that writes a Q/DQ model: its time, its memory, and the model's accuracy in simulation."""

import shutil
import subprocess
import sys
from collections.abc import Collection
from pathlib import Path

import numpy as np

from benchmarks.measure import TRTKIT, Row, run_command
from benchmarks.workload import Array, Workload, simulate

NAMES = ("trtkit", "trtkit-portable", "trtkit-entropy", "modelopt", "onnxruntime")
PEER_BATCH = 8


def compare(
    work: Workload, names: Collection[str], peer_python: str, folder: Path, scored: bool = True
) -> dict[str, Row]:
    """Leaves each model in `folder` as NAME.onnx. The peers get the images already decoded, which is not timed."""
    arrays = folder / "calibration.npy"
    np.save(arrays, decoded(work))
    rows = {}
    for name in (name for name in NAMES if name in names):
        if (
            name == "modelopt"
            and subprocess.run([peer_python, "-c", "import modelopt"], capture_output=True).returncode
        ):
            print(f"ModelOpt is not installed for {peer_python}, and is left out.", file=sys.stderr)
            continue
        output = folder / f"{name}.onnx"
        rows[name] = run_command(_command(name, work, arrays, output, peer_python), folder / f"{name}.log")
        if scored and "failed" not in rows[name]:
            try:
                run = simulate(output)
            except Exception as error:  # onnxruntime's errors share no narrower base
                print(f"{output} does not load: {error}", file=sys.stderr)
                rows[name]["failed"] = "its model does not load"
            else:
                rows[name] |= work.score(run)
    arrays.unlink()
    return rows


def decoded(work: Workload) -> Array:
    """The calibration images, as the model's input."""
    batches = work.dataset(work.calibration).batches(PEER_BATCH)
    return np.concatenate([batch.feed[work.input.name][: batch.count] for batch in batches])


def modelopt_command(work: Workload, arrays: Path, output: Path, python: str, **settings: object) -> list[str | Path]:
    """ModelOpt overwrites the model that it is given, so it gets a copy."""
    settings |= {
        "onnx_path": shutil.copyfile(work.model, output.with_suffix(".source.onnx")),
        "output_path": output,
        "calibration_data_path": arrays,
        "calibration_shapes": work.shape_text(PEER_BATCH),
        "calibration_eps": "cpu",
        "high_precision_dtype": "fp32",
    }
    return [python, "-m", "modelopt.onnx.quantization", *(f"--{k}={v}" for k, v in settings.items())]


def _command(name: str, work: Workload, arrays: Path, output: Path, peer_python: str) -> list[str | Path]:
    if name == "modelopt":
        settings = {"quantize_mode": "int8", "calibration_method": "entropy", "opset": 17}
        return modelopt_command(work, arrays, output, peer_python, **settings)
    if name == "onnxruntime":
        script = Path(__file__).with_name("onnxruntime_quantizer.py")
        return [sys.executable, script, work.model, arrays, work.input.name, str(work.shape(PEER_BATCH)[0]), output]
    method = {"trtkit-entropy": ["--method=entropy"], "trtkit-portable": ["--portable"]}.get(name, [])
    return [*TRTKIT, "quantize", work.model, "-o", output, "--no-gate", *work.flags, *method]
