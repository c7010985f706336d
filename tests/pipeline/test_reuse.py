"""When an engine is reused, and what is left on disk when a build goes wrong."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import forked_builds, models, pictures
from tests.support.machine import RTX_4090
from tests.support.progress import watching
from trtkit.calibrators import cache as caches
from trtkit.core.record import read_record
from trtkit.spec.build import BuildSpec

pytestmark = pytest.mark.usefixtures("workdir")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

ROOT = Path(__file__).parents[2]
BUILD = ("build", "model.onnx", "--int8", "--method", "max", "--images", "images", "--preprocess", "yolo")
WRITE_ALL = (*BUILD, "--calib-cache", "model.cache", "--save-onnx", "saved.onnx")


def snapshot(folder=Path()):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def again(cli):
    """Builds, and gives the reason for rebuilding: "" for a first build, and None if the engine was reused."""

    def run(*arguments):
        done = cli.ok(*arguments, "--json")
        result = done.json["result"]
        assert (result["rebuilt_because"] or "") in done.err
        return None if result["reused"] else result["rebuilt_because"] or ""

    return run


def test_an_unchanged_build_touches_nothing(again):
    assert again(*WRITE_ALL) == ""
    times = {path: path.stat().st_mtime_ns for path in Path().iterdir()}
    assert again(*WRITE_ALL) is None
    assert times == {path: path.stat().st_mtime_ns for path in Path().iterdir()}
    assert again(*WRITE_ALL, "--force") == "--force"


def test_reuse_imports_nothing_slow(again):
    again(*BUILD)
    script = f"import sys; from trtkit.cli import run; run({list(BUILD)}); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("Up to date")
    assert not {"onnx", "onnx_ir", "onnxruntime", "PIL"} & set(printed.split())


def test_a_fresh_copy_of_the_project_builds_nothing(again, tmp_path_factory, monkeypatch):
    again(*WRITE_ALL)
    copy = shutil.copytree(Path.cwd(), tmp_path_factory.mktemp("checkout") / "copy", copy_function=shutil.copyfile)
    monkeypatch.chdir(copy)
    assert again(*WRITE_ALL) is None


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        (["--no-fp16"], "the precision options changed"),
        (["--no-gate"], "the check or its gates changed"),
        (["--keep-float", "stem_node"], "the precision options changed"),
        (["--shape", "2x3x16x16"], "the shapes changed"),
        (["--max-error", 0.5], "the check or its gates changed"),
        (["--no-tf32"], "the builder options changed"),
        (["--bgr"], "the data or its preprocessing changed"),
        (["--samples", 5], "the data or its preprocessing changed"),
        (["--calib-cache", "new.cache"], "the calibration cache changed"),
        (["--save-onnx", "new.onnx"], "the file for --save-onnx is missing or changed"),
        (["--target-gpu", "8.9"], "the builder options changed, and the GPU changed"),
    ],
)
def test_a_changed_option(again, more, reason):
    again(*BUILD)
    assert again(*BUILD, *more) == reason
    assert again(*BUILD, *more) is None


def keeping_times(path, content):
    before = Path(path).stat()
    Path(path).write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda: keeping_times("model.onnx", models.cnn(gain=2).SerializeToString()), "the model"),
        (lambda: keeping_times("images/03.png", Path("images/04.png").read_bytes()), "the data"),
        (lambda: Path("images/03.png").unlink(), "the data"),
        (lambda: Path("model.cache").unlink(), "the calibration cache"),
        (lambda: Path("model.cache.trtkit").unlink(), "the calibration cache"),
        (lambda: Path("saved.onnx").unlink(), "the file for --save-onnx"),
    ],
)
def test_a_changed_file(again, change, reason):
    again(*WRITE_ALL)
    change()
    assert again(*WRITE_ALL).startswith(reason)
    assert again(*WRITE_ALL) is None


def test_changed_external_weights(again, cli):
    Path("far").mkdir()
    onnx.save(models.cnn(), "far/model.onnx", save_as_external_data=True, location="weights.bin")
    command = ("build", "far/model.onnx", "--save-onnx", "saved.onnx")
    assert (again(*command), again(*command)) == ("", None)
    weights = Path("far/weights.bin")
    keeping_times(weights, (np.fromfile(weights, np.float32) * 2).tobytes())
    assert again(*command) == "the model or its weights changed"
    Path("saved.onnx.data").unlink()
    assert "--save-onnx" in again(*command)
    weights.unlink()
    assert "weights.bin, which is missing" in cli(*command).err


def test_caffe_weights_that_appear_beside_the_network(again):
    Path("net.prototxt").write_text(
        'input: "x" input_shape { dim: 1 dim: 4 } layer { name: "y" type: "ReLU" bottom: "x" top: "y" }'
    )
    assert (again("build", "net.prototxt"), again("build", "net.prototxt")) == ("", None)
    Path("net.caffemodel").write_bytes(b"\xa2\x06\x03\x0a\x01y")  # a layer called y
    assert again("build", "net.prototxt") == "the model or its weights changed"


def test_a_changed_plugin(again, machine):
    machine.install("10.16")  # RTX takes no Python plugin, and a library would need a compiler
    command = ("build", "model.onnx", "--plugin", "plugin.py")
    Path("plugin.py").write_bytes(b"# first")
    assert (again(*command), again(*command)) == ("", None)
    keeping_times("plugin.py", b"# other")
    assert again(*command) == "a plugin changed"


@pytest.mark.parametrize(
    ("tensorrt", "gpu", "reason"),
    [
        ("10.3", RTX_4090, None),
        ("10.16", RTX_4090, "the TensorRT changed"),
        ("10.3", replace(RTX_4090, name="NVIDIA L4"), "the GPU changed"),
        ("10.3", replace(RTX_4090, compute_capability="9.0"), "the GPU changed"),
    ],
)
def test_another_machine(again, machine, tensorrt, gpu, reason):
    machine.install("10.3")
    again("build", "model.onnx")
    machine.install(tensorrt, gpu=gpu)
    assert again("build", "model.onnx") == reason


def test_the_recorded_settings_hold_in_any_folder():
    options = trtkit.BuilderOptions(timing_cache="timings", plugins="mine.so")
    stored = BuildSpec(Path("model.onnx"), options=options).settings()["options"]
    assert [stored["timing_cache"], *stored["plugins"]] == [
        str(Path(name).resolve()) for name in ("timings", "mine.so")
    ]


def test_a_user_with_no_home(again, monkeypatch):
    """As in a container that runs under an arbitrary user id."""
    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", {}.__getitem__)
    monkeypatch.delenv("HOME", raising=False)
    assert again("build", "model.onnx") == ""


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [(f'"{trtkit.__version__}"', '"0.0.9"', "trtkit changed"), ('"rtx"', '"tensorrt"', "the TensorRT changed")],
)
def test_a_record_from_another_trtkit_or_backend(again, old, new, reason):
    again("build", "model.onnx")
    record = Path("model.trt.json")
    record.write_text(record.read_text().replace(old, new))
    assert again("build", "model.onnx") == reason


def test_an_iterable_is_never_taken_to_be_the_same():
    arguments = {"precision": trtkit.Precision(fp16=True), "data": [pictures.tensor()]}
    trtkit.build("model.onnx", **arguments)
    assert "an iterable" in trtkit.build("model.onnx", **arguments).rebuilt_because


def test_an_existing_engine_still_has_to_meet_a_new_gate(again, cli):
    again(*BUILD)
    assert cli(*BUILD, "--max-error", 1e-9).code == 3
    assert again(*BUILD) is None


def test_a_cache_that_is_replaced_during_the_build_is_noticed_next_time(again, machine):
    again(*WRITE_ALL)
    command = ("build", "model.onnx", "--int8", "--calib-cache", "model.cache")

    @machine.on_build
    def meanwhile(engine):
        cache = caches.read("model.cache")
        Path("model.cache").write_text(caches.render(replace(cache, ranges=dict.fromkeys(cache.ranges, 9.0))))

    again(*command)
    assert again(*command) == "the calibration cache changed"


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[]",
        edited(format="other"),
        edited(version=2),
        edited(target=None),
        edited(model_files=[3]),
        edited(precision=8),
        edited(key=[]),
    ],
)
def test_a_damaged_record_is_ignored(again, damage):
    again("build", "model.onnx")
    record = Path("model.trt.json")
    record.write_text(damage(record.read_text()))
    assert read_record("model.trt") is None
    assert again("build", "model.onnx") == "it has no record of its build"


def test_a_record_is_not_believed_of_another_engine(again, cli):
    again(*BUILD)
    again("build", "model.onnx", "--int8", "-o", "noise.trt")
    for plan in (Path("model.trt").read_bytes()[:-1], Path("noise.trt").read_bytes()):
        Path("model.trt").write_bytes(plan)
        assert cli("inspect", "model.trt", "--json").json["result"]["record"] is None
        assert again(*BUILD) == "it has no record of its build"


@pytest.fixture
def before(again):
    """The files of a finished build, which is now out of date."""
    again(*WRITE_ALL)
    pictures.folder(Path("images"), seed=1)
    return snapshot()


def test_a_source_that_raises_on_its_third_batch(cli, before):
    Path("source").mkdir()
    Path("source/data.py").write_text(
        "import numpy\ndef load_data():\n"
        "    yield from [{'input': numpy.ones((2, 3, 16, 16), 'float32')}] * 2\n"
        "    raise OSError('the camera is gone')\n"
    )
    done = cli("build", "model.onnx", "--int8", "--data", "source/data.py", "--calib-cache", "model.cache")
    assert done.code == 1 and "the camera is gone" in done.err
    assert snapshot() == before


@pytest.mark.parametrize("during", ["Calibrating", "Building the engine"])
def test_ctrl_c(cli, before, during):
    """The signal comes from a progress report, which in the second case runs inside TensorRT's builder."""
    sent = []

    def report(activity):
        if activity.title == during and activity.done and not sent:
            sent.append(activity.title)
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with watching(report):
            done = cli(*WRITE_ALL, "--json")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (done.code, done.json["error"], sent) == (130, "Interrupted.", [during])
    assert snapshot() == before


@pytest.mark.parametrize("files_that_fit", range(5))
def test_a_full_disk(cli, again, before, monkeypatch, files_that_fit):
    room = iter(range(files_that_fit))

    def fsync(descriptor):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        done = cli(*WRITE_ALL)
    assert done.code == 1 and "Cannot write" in done.err and "No space left" in done.err
    after = snapshot()
    assert after.keys() == before.keys()
    assert all(after[name] == before[name] for name in ("model.trt", "model.trt.json"))
    assert (after["model.cache"] == before["model.cache"]) == (
        after["model.cache.trtkit"] == before["model.cache.trtkit"]
    )
    assert again(*WRITE_ALL)


def forked(mode, folder):
    subprocess.run(
        [sys.executable, "-m", "tests.support.forked_builds", mode, str(folder)], cwd=ROOT, check=True, timeout=600
    )


@pytest.fixture
def small(tmp_path):
    folder = pictures.folder(tmp_path / "small" / "images", 4).parent
    proto = models.model(
        """(float[1, 3, 16, 16] x) => (float[1, 8, 12, 12] y) { inner = Conv (x, w0)  y = Conv (inner, w1) }""",
        w0=models.weight(8, 3, 3, 3),
        w1=models.weight(8, 8, 3, 3),
    )
    models.save(proto, folder / "model.onnx")
    return folder


def is_whole(plan):
    return int.from_bytes(plan[16:24], "little") == len(plan)  # an RTX plan states its size


def from_cache(folder):
    """The quantized model that the cache gives with no data."""
    precision = trtkit.Precision(int8=True, calib_cache=folder / "model.cache")
    return trtkit.quantize(folder / "model.onnx", folder / "cached.onnx", precision=precision).model.read_bytes()


@forks
def test_a_kill_at_any_moment(small, caplog):
    pictures.folder(small / "other", 4, seed=1)
    forked_builds.build(small, "images")
    old = snapshot(small)
    forked("kill", small)
    *killed, finished = sorted(small.parent.glob("small.*"), key=lambda path: int(path.suffix[1:]))
    assert len(killed) >= 20
    new, states = snapshot(finished), set()
    assert all(old[name] != new[name] for name in ("model.trt", "model.cache", "saved.onnx"))

    # Most kills come before anything is written, and leave the same files.
    for folder in {frozenset(snapshot(each).items()): each for each in killed}.values():
        left, record = snapshot(folder), read_record(folder / "model.trt")
        assert is_whole(left["model.trt"])
        assert all(left[name] in (old[name], new[name]) for name in ("model.cache", "saved.onnx"))
        json.loads(left["model.trt.json"])
        if left["model.trt"] == old["model.trt"]:
            assert left["model.trt.json"] == old["model.trt.json"]
        elif record is None:
            states.add("an engine without its record")
        else:
            assert str(folder / "other") in record.data
        try:
            assert from_cache(folder) == (old if left["model.cache"] == old["model.cache"] else new)["saved.onnx"]
        except trtkit.InputError as error:
            assert "writing it was interrupted" in str(error)
            states.add("half of a cache pair")

        result = forked_builds.build(folder, "other")
        assert result.reused == (record is not None and left["model.trt"] != old["model.trt"])
        assert (folder / "saved.onnx").read_bytes() == new["saved.onnx"] == from_cache(folder)
    assert len(states) == 2
    assert "ranges only" not in caplog.text


@forks
def test_four_builds_at_once(small, caplog):
    for index in range(4):
        pictures.folder(small / f"images{index}", 4, seed=index)
    forked("race", small)
    assert {*snapshot(small)} == {"model.onnx", "saved.onnx"} | {
        f"model.{suffix}" for suffix in ("trt", "trt.json", "cache", "cache.trtkit")
    }
    assert is_whole((small / "model.trt").read_bytes())
    assert read_record(small / "model.trt").int8.source == "data"
    onnx.checker.check_model(small / "saved.onnx")
    from_cache(small)
    assert "ranges only" not in caplog.text


@pytest.mark.parametrize(("gate", "reason"), [("--max-error", None), ("--max-drop", "the check or its gates changed")])
def test_asking_for_32_samples_rebuilds_only_where_that_is_not_the_default(again, gate, reason):
    command = "build", "model.onnx", "--fp16", "--images", "images", gate, 0.5
    again(*command)
    assert again(*command, "--check-samples", 32) == reason
    assert again(*command, "--check-samples", 32) is None
