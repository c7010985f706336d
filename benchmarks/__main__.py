"""The latency and accuracy of trtkit's engines, beside TensorRT's flags alone and ModelOpt's model.

Each step keeps its result in the folder, and a later run goes on from there. So calibration can be done on a machine
with no GPU, and the builds can be spread over several runs.
"""

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks import engines
from benchmarks.measure import Row, print_table
from benchmarks.suite import SUITE, open_case
from benchmarks.workload import add_suite_arguments
from trtkit.runtime.target import why_no_engines
from trtkit.spec.options import BuilderOptions


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_suite_arguments(parser, "resnet50.onnx, vit.onnx, minilm.onnx and yolov8s.onnx", Path("build/benchmark"))
    parser.add_argument("--only", nargs="+", choices=SUITE, default=list(SUITE), help="these models, in this order")
    parser.add_argument("--engines", nargs="+", choices=engines.NAMES, default=engines.NAMES, help="only these engines")
    parser.add_argument("--minutes", type=float, default=float("inf"), help="start no build after this long")
    given = parser.parse_args()
    deadline, no_engines = time.monotonic() + 60 * given.minutes, why_no_engines(BuilderOptions())
    for name in given.only:
        case = open_case(name, given.models, given.calibration, given.evaluation, given.folder / name)
        wanted = [each for each in SUITE[name].engines if each in given.engines]
        stored = case.folder / "latency.json"
        rows: dict[str, Row] = json.loads(stored.read_text()) if stored.exists() else {}
        if any("ms" not in rows.get(each, {}) for each in wanted):
            case.prepare(given.peer_python if "modelopt" in wanted else None)
            if not no_engines and (measured := engines.compare(case, wanted, deadline)):
                stored.write_text(json.dumps(rows := measured, indent=1))
        if rows:
            print_table(name, rows)
    if no_engines:
        print(f"No engines are built: {no_engines}. Take {given.folder} to a GPU and run this again.", file=sys.stderr)


if __name__ == "__main__":
    main()
