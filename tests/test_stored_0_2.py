"""What trtkit 0.2 wrote must keep opening, with all that it holds."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support.machine import H100
from tests.support.stored import unpacked
from trtkit.core.reasons import InFloat, Reason
from trtkit.graph.passes import PASSES
from trtkit.pipeline.storage.tuned_plan import read_plan
from trtkit.tuning.journal import Journal

GATE = "returned to float to meet the gate"
RETRY = "returned to float to meet the gate, which fewer layers had missed"
# For each cache: the model and the precision, then the data and the gate.
CACHES = {
    "gated": ("uneven.onnx --int8 --method max", "--images images --max-error 0.05"),
    "retried": ("chain.onnx --int8 --fp16 --method max --shape x:4x16x8x8", "--data chain.npy --max-error 0.0295"),
    "corrected": ("model.onnx --int8", "--data pictures.npy"),
    "bert": ("bert.onnx --int8 --fp16 --layer-precision up0*:fp8 --layer-precision down0*:int4", "--data tokens.npz"),
}
FP16_BUILD = "gelu.onnx -o fp16.plan --fp16 --keep-fp32 y_node --save-onnx gelu.fp16.onnx"
INT8_BUILD = f"{' '.join(CACHES['gated'])} -o int8.plan --calib-cache gated.cache"
TUNE = "model.onnx --data pictures.npy --shape input:4x3x16x16 --max-error 0.2 --optimization-level 0"
TUNE_BERT = "bert.onnx --data tokens.npz --shape input_ids:4x16 --shape attention_mask:4x16 --max-error 0.5"


@pytest.fixture(autouse=True)
def stored(no_gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(unpacked("version-2"), ".", dirs_exist_ok=True)
    shutil.copytree(unpacked("version-1") / "gated/images", "images")
    for name, source in {"model": "model", "uneven": "gated/model", "bert": "unoptimized/bert"}.items():
        shutil.copy(unpacked("version-1") / f"{source}.onnx", f"{name}.onnx")
    write_data()


def write_data():
    """RandomState's numbers never change between releases of NumPy, so the files' hashes do not either."""
    random = np.random.RandomState(0)
    np.save("pictures.npy", random.rand(24, 3, 16, 16).astype(np.float32))
    np.save("chain.npy", random.randn(48, 16, 8, 8).astype(np.float32))
    mask = np.int64(np.arange(16) < random.randint(8, 17, (24, 1), np.int64))
    np.savez("tokens.npz", input_ids=random.randint(1, 50, (24, 16), np.int64) * mask, attention_mask=mask)


@pytest.fixture
def gpu(machine):
    """The machine that wrote the files. Each quantized tensor makes an engine a little faster."""

    @machine.on_build
    def behave(engine):
        engine.latency_ms = 50 - sum(node.op_type == "DequantizeLinear" for node in engine.model.graph.node) / 2

    return machine.install("10.3", gpu=H100)


@pytest.fixture
def run(cli):
    """Runs a command line that must succeed."""

    def invoke(line):
        done = cli.ok(*line.split(), "--json")
        done.result = done.json["result"]
        return done

    return invoke


def quantized_layers(path):
    """For each node that reads quantized operands, a hash of each operand's scales and weights, and of its bias."""
    graph = onnx.load(path).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    makers = {name: node for node in graph.node for name in node.output}

    def constants(name):
        if name in makers and makers[name].op_type in ("QuantizeLinear", "DequantizeLinear"):
            return b"".join(map(constants, makers[name].input))
        return weights[name].tobytes() if name in weights else b""

    return {
        node.name: [hashlib.sha256(constants(name)).hexdigest()[:12] for name in node.input]
        for node in graph.node
        if any(name in makers and makers[name].op_type == "DequantizeLinear" for name in node.input)
    }


def released_layers(name):
    return json.loads(Path("layers.json").read_text())[name]


def assert_holds(got, stored, place="file"):
    """All that was stored is there. A later trtkit may add fields."""
    if isinstance(stored, dict):
        for name, value in stored.items():
            assert name in got, f"{place}.{name}"
            assert_holds(got[name], value, f"{place}.{name}")
    elif isinstance(stored, list):
        for index, pair in enumerate(zip(got, stored, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert got == stored, place


def content_of(path):
    return {
        name: each for name, each in json.loads(Path(path).read_text()).items() if name not in ("format", "version")
    }


@pytest.mark.parametrize("engine", ["fp32.plan", "fp16.plan", "int8.plan", "tuned.plan"])
def test_a_record_is_read_whole(run, engine):
    assert_holds(run(f"inspect {engine}").result["record"], content_of(f"{engine}.json"))


@pytest.mark.parametrize(
    ("engine", "lines"),
    [
        ("fp32.plan", ["input:1x3x16x16..2x3x16x16..4x3x16x16", "50 ms on NVIDIA H100"]),
        ("fp16.plan", ["GELU: 1", "y_node: kept on request"]),
        ("int8.plan", [f"depthwise_node: {GATE}", "none used in calibration", "y: error 0.0187"]),
    ],
)
def test_a_record_is_shown(cli, engine, lines):
    shown = cli("inspect", engine).out
    assert [line for line in lines if line not in shown] == []


@pytest.mark.parametrize(
    "line",
    [
        "model.onnx -o fp32.plan --shape input:1x3x16x16..2x3x16x16..4x3x16x16",
        f"{FP16_BUILD} --no-gate",
        f"{INT8_BUILD} --no-fp16",
    ],
)
def test_only_the_new_release_makes_the_engine_of_a_record_stale(run, gpu, line, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("trtkit.pipeline.reuse.__version__", "0.2.0")
        assert run(f"build {line}").result["reused"]
    assert run(f"build {line}").result["rebuilt_because"] == "trtkit changed"


@pytest.mark.parametrize(("line", "reason"), [(FP16_BUILD, "gates changed"), (INT8_BUILD, "precision options changed")])
def test_a_changed_default_makes_the_engine_of_a_record_stale(run, gpu, line, reason):
    assert reason in run(f"build {line}").result["rebuilt_because"]


@pytest.mark.parametrize("with_data", [True, False])
@pytest.mark.parametrize(
    ("name", "samples", "float_nodes", "corrected"),
    [
        ("gated", 3, {"depthwise_node": GATE}, False),
        ("retried", 16, dict.fromkeys(["d_node", "a_node", "c_node"], RETRY), False),
        ("corrected", 18, {}, True),
        ("bert", 18, {}, True),
    ],
)
def test_a_cache_gives_the_same_model_without_calibrating(run, name, samples, float_nodes, corrected, with_data):
    model, data = CACHES[name]
    done = run(f"quantize {model} {data * with_data} --calib-cache {name}.cache -o out.onnx")
    summary = done.result["int8"]
    assert "Calibrating" not in done.err and (summary["source"], summary["samples"]) == ("cache", samples)
    assert summary["float_nodes"] == float_nodes and len(summary["repairs"]) == 3 * corrected
    assert quantized_layers("out.onnx") == released_layers(name)
    for file in (f"{name}.cache", f"{name}.cache.trtkit"):
        assert Path(file).read_bytes() == (unpacked("version-2") / file).read_bytes()


@pytest.mark.parametrize(
    ("name", "samples", "helped_choose", "error"),
    [
        ("gated", 3, False, 0.0187),
        ("retried", 16, True, 0.0185),
        ("corrected", 6, False, 0.00959),
        ("bert", 6, False, 0.0236),
    ],
)
def test_a_cache_is_checked_on_the_samples_that_it_set_aside(run, name, samples, helped_choose, error):
    accuracy = run(f"quantize {' '.join(CACHES[name])} --calib-cache {name}.cache -o out.onnx").result["accuracy"]
    assert (accuracy["samples"], accuracy["held_out"], accuracy["helped_choose"]) == (samples, True, helped_choose)
    assert accuracy["error"] == pytest.approx(error, rel=0.03)


def test_a_cache_still_knows_its_options(run):
    done = run(f"quantize {' '.join(CACHES['gated'])} --max-error 0.06 --calib-cache gated.cache -o out.onnx")
    assert "options have changed (the gates)" in done.err and done.result["int8"]["source"] == "data"


@pytest.mark.parametrize(
    ("name", "line", "attention", "error"), [("tuned", TUNE, 0, 0.00954), ("bert", TUNE_BERT, 1, 0.0131)]
)
def test_a_tuned_plan_gives_the_same_model_without_calibrating(run, gpu, name, line, attention, error):
    done = run(f"build {line} --plan {name}.plan.tuned --save-onnx out.onnx")
    record = done.result["record"]
    assert "Calibrating" not in done.err and quantized_layers("out.onnx") == released_layers(f"{name}.plan")
    assert (record["precision"], record["int8"]["attention"], record["int8"]["samples"]) == ("INT8+FP16", attention, 8)
    assert record["settings"]["options"]["optimization_level"] == 0
    assert record["accuracy"]["held_out"] and record["accuracy"]["error"] == pytest.approx(error, rel=0.03)


def test_a_tuning_folder_is_resumed_with_no_trial_repeated(run, gpu):
    # The stand-in runs only engines that it has built, so these are built again and given the stored bytes.
    run(f"tune {TUNE} -o again.plan")
    plans = sorted(
        (path.read_bytes() for path in Path("tuned.plan.tuning").glob("*.engine")), key=lambda each: each[32:]
    )
    for engine, plan in zip(gpu.engines, plans, strict=False):
        engine.plan = plan
    built = len(gpu.engines)
    Path("tuned.plan").unlink()
    Path("tuned.plan.tuned").unlink()

    done = run(f"tune {TUNE} -o tuned.plan")
    assert "Going on from the 5 candidates" in done.err and "Calibrating" not in done.err and len(gpu.engines) == built
    assert {row["name"]: row["latency_ms"] and round(row["latency_ms"]) for row in done.result["candidates"]} == {
        "FP16": 50,
        "INT8": 47,
        "FP8": None,
        "INT8, the stem in float": 48,
        "INT8, the head in float": 48,
    }
    assert Path("tuned.plan").read_bytes() == (unpacked("version-2") / "tuned.plan").read_bytes()
    assert_holds(done.result["record"]["accuracy"], content_of(unpacked("version-2") / "tuned.plan.json")["accuracy"])
    run(f"build {TUNE} --plan tuned.plan.tuned --save-onnx out.onnx")
    assert quantized_layers("out.onnx") == released_layers("tuned.plan")


def test_a_tuning_folder_that_no_longer_applies_is_started_afresh(run, gpu):
    done = run(f"tune {TUNE} -o tuned.plan --max-error 0.1 --budget 0")
    assert "Starting afresh" in done.err and Path("tuned.plan").read_bytes() == gpu.engines[0].plan


def test_a_profile_is_read_whole_and_serves_as_a_baseline(run):
    trtkit.export_profile(trtkit.profile("int8.profile.json"), "again.json", "json")
    assert_holds(content_of("again.json"), content_of("int8.profile.json") | {"name": "int8.profile.json"})
    [profile] = run("profile again.json --baseline int8.profile.json --max-slowdown 1").result["profiles"]
    assert profile["latency"]["median_ms"] == 47 and profile["regression"]


def test_a_dump_is_compared_on_its_own_inputs():
    result = trtkit.compare("gelu.onnx", "dump")
    assert result.data == "the inputs recorded in dump"
    assert [row.name for row in result.tensors] == ["up", "gelu", "y"] and 1e-5 < result.error < 2e-3


def test_a_written_model_keeps_the_users_nodes_behind_its_own():
    [row] = [row for row in trtkit.compare("gelu.fp16.onnx", "dump").tensors if row.name == "gelu"]
    assert row.op_type == "Gelu" and row.node in ("argument_node", "erf_node", "gate_node", "twice_node", "gelu_node")


@pytest.mark.parametrize(
    ("sentence", "reason"),
    [
        (GATE, Reason.GATE),
        (RETRY, Reason.GATE_RETRY),
        ("returned to float, since INT8+FP8 lost too much accuracy", Reason.ACCURACY),
        ("`trtkit tune` chose float", Reason.TUNED),
        ("the gate compares nothing that depends on it", Reason.UNCOMPARED),
        ("the cache has no range for it", Reason.UNCACHED),
        ("no range is given for it", Reason.UNRANGED),
        ("--layer-precision fp32", Reason.OPTION),
        ("no --layer-precision asks for INT8", Reason.PLACEMENT),
    ],
)
def test_a_stored_sentence_becomes_a_reason_that_reads_the_same(sentence, reason):
    migrated = InFloat.migrated(sentence)
    assert (migrated.reason, str(migrated)) == (reason, sentence)


def test_a_record_gains_its_reasons(run):
    assert run("inspect int8.plan").result["record"]["int8"]["reasons"] == {"depthwise_node": "gate"}


def test_a_tuned_plans_passes_are_known_by_id():
    assert {"layernorm", "gelu", "attention-masks"} <= set(read_plan("bert.plan.tuned").passes)
    assert {"layernorm", "gelu", "attention-masks"} <= {each.id for each in PASSES}


def test_a_trial_without_a_pass_keeps_its_engine():
    folder = Path("tuned.plan.tuning")
    stored = json.loads((folder / "trials.json").read_text())
    # As 0.2 would have stored its last trial, had that left out a pass.
    [change], names = stored["trials"][-1]["choice"]["changes"], []
    for edit in ({}, {"kind": "skip", "names": ["Focus layers"]}):
        change |= edit
        identity = json.dumps(["int8", [[change["kind"], change["names"]]]], indent=2) + "\n"
        names.append(hashlib.sha256(identity.encode()).hexdigest()[:16] + ".engine")
    engine = (folder / names[0]).rename(folder / names[1]).read_bytes()
    (folder / "trials.json").write_text(json.dumps(stored).replace(*names))

    for _ in range(2):  # the first run stops before it writes anything
        journal = Journal(folder, stored["key"])
        choice = journal.trials[-1].choice
        assert choice.names("skip") == ["focus-layers"] and journal.engine(choice) == engine
    savings = [each.saving for trial in journal.trials for each in trial.proposals]
    assert savings and savings == [each["hope"] for trial in stored["trials"] for each in trial["proposals"]]
