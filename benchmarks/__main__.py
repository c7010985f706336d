"""Accuracy, time and memory of trtkit beside whichever peers are installed, and of their engines if there is a GPU."""

import argparse
import sys
from pathlib import Path

from benchmarks import engines, quantizers
from benchmarks.measure import print_table
from benchmarks.workload import Workload, add_arguments
from trtkit.core.options import BuilderOptions
from trtkit.runtime.target import why_no_engines


def main() -> None:
    tools = [*quantizers.NAMES, *engines.FLAGS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add_arguments(parser)
    parser.add_argument("evaluation", type=Path, help="other images, to score on")
    parser.add_argument("--tools", nargs="+", choices=tools, default=tools, help="run only these")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has ModelOpt")
    parser.add_argument("--peer-model", type=Path, action="append", default=[], help="a Q/DQ model made elsewhere")
    parser.add_argument("--batch", type=int, default=32, help="the engines' batch, where the model leaves it open")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"), help="for models, engines and logs")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    work = Workload(given.model, given.calibration, given.evaluation, given.style)

    rows = quantizers.compare(work, given.tools, given.peer_python, given.folder)
    if rows:
        print_table(f"{work.model.name}, simulated", rows)
    if reason := why_no_engines(BuilderOptions()):
        print(f"No engines are timed: {reason}.", file=sys.stderr)
        return
    made = [name for name, row in rows.items() if "failed" not in row and not name.startswith("trtkit")]
    peers = {path.stem: path for path in (*(given.folder / f"{name}.onnx" for name in made), *given.peer_model)}
    print_table(f"{work.model.name}, engines", engines.compare(work, given.tools, peers, given.batch, given.folder))


main()
