"""Run ONNX's single-operator test cases in reduced precision: python tools/operator_sweep.py RESULTS.jsonl

Each case is built by TensorRT-RTX alone, and then by trtkit. The model that trtkit gave the builder is run on the
CPU and compared with the case's expected output. The cases take even their weights as inputs, so each also runs with
all inputs but the first made constants. No GPU is needed.

A run continues where RESULTS ends. The exit status is 1 if any case ends in one of the FAULTS.
"""

import argparse
import faulthandler
import json
import logging
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import onnx
import tensorrt_rtx as trt
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import trtkit
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.load import load_model

# The largest relative L2 error that counts as close.
TOLERANCES = {"fp16": 0.01, "bf16": 0.05, "int8": 0.05, "int8+fp16": 0.05}
FAULTS = ("far", "unexpected", "crashed")
SECONDS_PER_STEP = 300
SETTLED_OPSET = 24
LOGGER = trt.Logger(trt.Logger.INTERNAL_ERROR)


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    feed: dict[str, np.ndarray]
    expected: list[np.ndarray]


def cases(glob: str) -> Iterator[Case]:
    """Those whose inputs and outputs are tensors. The `expanded` ones are graphs of many operators."""
    from onnx.backend.test.case.node import collect_testcases

    for test in collect_testcases(None):
        graph = test.model.graph
        if "expanded" in test.name or not all(v.type.HasField("tensor_type") for v in (*graph.input, *graph.output)):
            continue
        inputs, expected = ([as_array(value) for value in values] for values in test.data_sets[0])
        feed = dict(zip((value.name for value in graph.input), inputs, strict=True))
        case = Case(test.name, at_settled_opset(test.model), feed, expected)
        variants = [case, with_constants(case)] if len(feed) > 1 else [case]
        yield from (variant for variant in variants if fnmatchcase(variant.name, glob))


def as_array(value: object) -> np.ndarray:
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def at_settled_opset(model: onnx.ModelProto) -> onnx.ModelProto:
    """A case has the last opset that touched its operator, often only to add a type, and onnxruntime may lack that."""
    older = onnx.ModelProto.FromString(model.SerializeToString())
    for opset in older.opset_import:
        opset.version = min(opset.version, SETTLED_OPSET)
    older.ir_version = min(older.ir_version, onnx.helper.find_min_ir_version_for(older.opset_import, True))
    try:
        onnx.checker.check_model(older, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return model
    return older if any(opset.version > SETTLED_OPSET for opset in model.opset_import) else model


def with_constants(case: Case) -> Case:
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    first, *others = case.feed
    model.graph.initializer.extend(numpy_helper.from_array(case.feed[name], name) for name in others)
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    return Case(f"{case.name}+constants", model, {first: case.feed[first]}, case.expected)


def build_unchanged(case: Case) -> dict[str, object]:
    builder = trt.Builder(LOGGER)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, LOGGER)
    if not parser.parse(case.model.SerializeToString()):
        return {"outcome": "rejected"}
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        array = case.feed[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[array.astype(np.int64).ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    return {"outcome": "rejected" if builder.build_serialized_network(network, config) is None else "accepted"}


def build_reduced(case: Case, precision: str, folder: Path) -> dict[str, object]:
    source, reduced = folder / "model.onnx", folder / "reduced.onnx"
    onnx.save(case.model, source)
    try:
        record = trtkit.build(
            source,
            precision=trtkit.Precision(**dict.fromkeys(precision.split("+"), True)),
            data=[case.feed],
            options=trtkit.BuilderOptions(backend="rtx"),
            check=trtkit.Check(check_on="simulation"),
            save_onnx=reduced,
        ).record
    except trtkit.TrtkitError as error:
        return {"outcome": "refused", "detail": str(error)}
    except Exception as error:
        return {"outcome": "unexpected", "detail": f"{type(error).__name__}: {error}"}
    after = distance(reduced, case)
    if after is not None and after <= TOLERANCES[precision]:
        outcome = "close"
    elif (before := distance(source, case)) is None or before > TOLERANCES[precision]:
        outcome = "no reference"  # random operators, for example, miss their expected output in any precision
    else:
        outcome = "far, and reported" if record.accuracy and record.accuracy.collapsed else "far"
    return {"outcome": outcome, "reached": record.precision, "error": after}


def distance(model: Path, case: Case) -> float | None:
    """The worst output's relative L2 error, or None if the model cannot be run."""
    if (outputs := run(model, case.feed)) is None:
        return None
    worst = 0.0
    for got, want in zip(map(np.asarray, outputs), case.expected, strict=True):
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            return np.inf
        if want.dtype.kind in "OUS":
            worst = max(worst, float(np.any(got != want)))
            continue
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.isfinite(want)
        if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
            return np.inf
        worst = max(worst, np.linalg.norm(got[finite] - want[finite]) / (np.linalg.norm(want[finite]) or 1))
    return float(worst)


def run(path: Path, feed: dict[str, np.ndarray]) -> list[np.ndarray] | None:
    """By onnxruntime with half precision's rounding simulated, or by ONNX's evaluator for what onnxruntime lacks."""
    try:
        return list(OnnxRunner(load_model(path)).run(feed).values())
    except trtkit.TrtkitError:
        try:
            return ReferenceEvaluator(str(path)).run(None, feed)
        except Exception:
            return None


def read(path: Path) -> dict[tuple[str, str], dict[str, object]]:
    """The last line for each case and step."""
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {(row["case"], row["step"]): row for row in rows}


def work(path: Path, glob: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    done = read(path)

    def note(case: Case, step: str, result: dict[str, object]) -> None:
        done[case.name, step] = {"case": case.name, "step": step, **result}
        with path.open("a") as file:
            print(json.dumps(done[case.name, step]), file=file)

    for case in cases(glob):
        for step in ("unchanged", *TOLERANCES):
            if (case.name, step) in done:
                continue
            if step == "int8+fp16" and done[case.name, "int8"].get("reached") != "INT8":
                continue
            note(case, step, {"outcome": "crashed"})  # stands if this process dies
            faulthandler.dump_traceback_later(SECONDS_PER_STEP, exit=True)
            with tempfile.TemporaryDirectory() as folder:
                result = build_unchanged(case) if step == "unchanged" else build_reduced(case, step, Path(folder))
            note(case, step, result)
            faulthandler.cancel_dump_traceback_later()


def report(path: Path) -> int:
    rows = read(path)
    counts: Counter[tuple[str, str, str]] = Counter()
    faults = 0
    for (case, step), row in rows.items():
        alone, outcome = rows[case, "unchanged"]["outcome"], row["outcome"]
        counts[alone, step, outcome] += 1
        if outcome in FAULTS and not alone == outcome == "crashed":
            faults += 1
            print(case, step, outcome, row.get("detail") or row.get("error") or "")
    print(f"\n{'builder alone':15}{'step':11}{'outcome':19}cases")
    for (alone, step, outcome), count in sorted(counts.items()):
        print(f"{alone:15}{step:11}{outcome:19}{count:5}")
    return int(faults > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="*", metavar="GLOB", help="the names of the cases to run")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments.results, arguments.only)
        return 0
    while True:
        before = len(read(arguments.results))
        if subprocess.run([sys.executable, __file__, *sys.argv[1:], "--worker"]).returncode == 0:
            return report(arguments.results)
        if len(read(arguments.results)) == before:
            raise SystemExit("The worker fails outside any case.")


if __name__ == "__main__":
    sys.exit(main())
