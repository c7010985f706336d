"""Accuracy, time and memory of `trtkit quantize`, beside whichever peers are installed."""

import argparse
import sys
from pathlib import Path

from benchmarks import quantizers
from benchmarks.measure import print_table
from benchmarks.workload import Workload, add_arguments


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    add_arguments(parser)
    parser.add_argument("evaluation", type=Path, help="other images, to score on")
    parser.add_argument("--tools", nargs="+", choices=quantizers.NAMES, default=quantizers.NAMES, help="run only these")
    parser.add_argument("--peer-python", default=sys.executable, help="a Python that has ModelOpt")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmark"), help="for models and logs")
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    work = Workload(given.model, given.calibration, given.evaluation, given.style)
    print_table(f"{work.model.name}, simulated", quantizers.compare(work, given.tools, given.peer_python, given.folder))


if __name__ == "__main__":
    main()
