"""What INT8 with default options loses on the zoo's models, simulated on the CPU."""

import time

import trtkit
from benchmarks.engines import score, shapes_of, write_row
from benchmarks.zoo import Case

WITH_DATA, NO_DATA = NAMES = ("simulated", "simulated-no-data")


def simulate(case: Case, name: str) -> None:
    """Quantize the model as for TensorRT 8.6, score it on samples that it has not seen, and store its row."""
    path, started = case.folder / f"{name}.onnx", time.process_time()
    data = case.calibration if name == WITH_DATA else None
    summary = trtkit.quantize(case.model, path, data=data, shapes=shapes_of(case, name), portable=True).int8
    seconds, share = round(time.process_time() - started), summary.share if summary else None
    write_row(case, name, {"INT8 planned": share or 0.0, "CPU s": seconds} | score(case, path))
    path.unlink()
