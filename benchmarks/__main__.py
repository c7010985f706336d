"""The zoo: the latency, accuracy and build time of trtkit's engines, beside TensorRT's flags alone.

Each step keeps its result in the folder, and a later run goes on from there. With no GPU it only calibrates.
"""

import argparse
import json
import math
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import trtkit
from benchmarks import engines, simulation
from benchmarks.jobs import run_jobs
from benchmarks.measure import Row, print_table
from benchmarks.zoo import ZOO, Case, open_case
from trtkit.core import files
from trtkit.runtime.target import why_no_engines

STOPPED: Row = {"stopped": "at the deadline"}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a folder with images/, coco/ and text/, as docs/benchmarks.md describes")
    add("models", type=Path, nargs="+", help="folders with the models, as NAME.onnx")
    add("--only", nargs="+", choices=ZOO, help="these models, in this order; by default all that are found")
    add("--engines", nargs="+", choices=engines.NAMES, help="these engines; modelopt and tuned only on request")
    add("--samples", type=count, help="calibrate on so many; give the same in every run")
    add("--scored", type=count, help="score on so many")
    add("--calibrate", action="store_true", help="only calibrate, also where there is a GPU")
    add("--simulate", nargs="+", choices=simulation.NAMES, help="only score these INT8 models, on the CPU")
    add("--jobs", type=count, default=1, help="work on so many models at once; TensorRT builds for one at a time")
    add("--minutes", type=float, default=math.inf, help="then stop the builds, and time what was built")
    add("--rounds", type=count, default=5, help="of timing, each about 0.4 s for an engine")
    add("--json", type=Path, help="write the rows here too")
    add("--peer-python", default=sys.executable, help="a Python that has ModelOpt")
    add("--folder", type=Path, default=Path("build/benchmark"), help="for every step's result")
    given = parser.parse_args()
    paths = ((name, folder / f"{name}.onnx") for name in given.only or ZOO for folder in reversed(given.models))
    given.found = {name: path for name, path in paths if path.is_file()}
    if not given.found or given.found.keys() < set(given.only or ()):
        missing = (f"{name}.onnx" for name in given.only or ZOO if name not in given.found)
        parser.error(f"no folder of models has {', '.join(missing)}")
    return given


def _wanted(case: Case, chosen: Sequence[str] | None) -> list[str]:
    one_picture = isinstance(case.calibration, trtkit.ImageFolder) and not case.entry.feed
    offered = (*case.entry.engines, "tuned", *["modelopt"] * one_picture)
    return [name for name in chosen or case.entry.engines if name in offered]


def _calibrate(steps: Sequence[tuple[Case, str]], given: argparse.Namespace, deadline: float) -> bool:
    """Calibrate for the INT8 engines, and return whether none failed."""
    jobs = {
        case.folder / f"{name}.calibration.log": partial(engines.calibrate, case, name, given.peer_python)
        for case, name in steps
        if name.startswith("int8") or name == "modelopt"
    }
    return not any(dict(run_jobs(jobs, given.jobs, deadline)).values())


def _build(steps: Sequence[tuple[Case, str]], given: argparse.Namespace, deadline: float) -> None:
    left = {case.folder / f"{name}.log": (case, name) for case, name in steps if not engines.is_done(case, name)}
    work = partial(engines.build_and_score, peer_python=given.peer_python)
    for log, failure in run_jobs({log: partial(work, *step) for log, step in left.items()}, given.jobs, deadline):
        if failure:
            engines.write_row(*left[log], engines.read_row(*left[log]) | {"failed": failure})


def _simulated_rows(cases: Mapping[str, Case], given: argparse.Namespace, deadline: float) -> Iterator[Row]:
    """Simulate what has no score yet, and print and yield the rows."""
    steps = {cases[model].folder / f"{name}.log": (model, name) for model in cases for name in given.simulate}
    left = {log: (cases[model], name) for log, (model, name) in steps.items()}
    jobs = {log: partial(simulation.simulate, *step) for log, step in left.items() if not engines.read_row(*step)}
    failures = dict(run_jobs(jobs, given.jobs, deadline))
    rows = {
        steps[log]: engines.read_row(*step) or ({"failed": failures[log]} if log in failures else STOPPED)
        for log, step in left.items()
    }
    print_table("INT8", {", ".join(step): row for step, row in rows.items()})
    return ({"model": model, "engine": name, **row} for (model, name), row in rows.items())


def _timed_rows(cases: Mapping[str, Case], given: argparse.Namespace) -> Iterator[Row]:
    """Time all of a model's engines again if one of them is new, and print and yield its rows."""
    for model, case in cases.items():
        built, trouble = [name for name in engines.NAMES if engines.is_built(case, name)], {}
        if any("ms" not in engines.read_row(case, name) for name in built):
            try:
                engines.time_in_turns(case, built, given.rounds)
            except trtkit.TrtkitError as error:
                trouble = {"failed": f"the model's engines are not timed: {error}"}
        rows = {name: row | trouble for name in engines.NAMES if (row := engines.read_row(case, name))}
        rows |= {name: STOPPED for name in _wanted(case, given.engines) if name not in rows}
        if rows:
            print_table(f"{model}, batch {case.entry.batch}", rows)
        for name, row in rows.items():
            yield {"model": model, "engine": name, "batch": case.entry.batch, **row}


def main() -> int:
    given = _arguments()
    deadline = time.monotonic() + 60 * given.minutes
    try:
        cases = {
            name: open_case(ZOO[name], path, given.data, given.folder / name, given.samples, given.scored)
            for name, path in given.found.items()
        }
    except OSError as error:
        sys.exit(f"The data cannot be prepared: {error}")
    steps = [(case, name) for case in cases.values() for name in _wanted(case, given.engines)]
    if given.simulate:
        found = _simulated_rows(cases, given, deadline)
    elif reason := "--calibrate is given" if given.calibrate else why_no_engines(trtkit.BuilderOptions()):
        print(f"No engines are built: {reason}. Take {given.folder} to a GPU and run this again.", file=sys.stderr)
        return int(not _calibrate(steps, given, deadline))
    else:
        _build(steps, given, deadline)
        found = _timed_rows(cases, given)
    rows = []
    for row in found:
        rows.append(row)
        if given.json:
            files.write(given.json, json.dumps(rows, indent=1))
    return int(any("failed" in row for row in rows))


if __name__ == "__main__":
    sys.exit(main())
