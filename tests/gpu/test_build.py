import logging
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import trtkit
from tests.support import models, pictures
from trtkit.calibrators import cache as caches
from trtkit.core.shapes import ShapeRange
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, compile_engine
from trtkit.runtime.cuda.driver import gpus

pytestmark = pytest.mark.gpu

QUICK = trtkit.BuilderOptions(optimization_level=0)
RANGE = ["input:1x3x16x16..4x3x16x16..8x3x16x16"]
CORNERS = {f"input:{batch}x3x16x16" for batch in (1, 4, 8)}
NO_GATE = trtkit.Check(gate=False)
FIXED = ["input:4x3x16x16"]
FEED = {"input": pictures.tensor()[:4]}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    images = trtkit.ImageFolder(pictures.folder(folder / "images"), trtkit.Preprocess("yolo"))
    return SimpleNamespace(folder=folder, model=models.save(models.cnn(), folder / "model.onnx"), images=images)


def infer(path):
    with trtkit.Engine(path) as engine:
        return engine.infer(FEED)


def error_of(path):
    return models.error(infer(path)["logits"], models.run(models.cnn(), FEED)["logits"])


@pytest.fixture(scope="module")
def half(project):
    """The arguments of an FP16 build, and its result. Optimization level 0 would time no kernels."""
    cache = project.folder / "timing.cache" if load_backend().can.timing_cache else None
    arguments = {
        "model": project.model,
        "output": project.folder / "half.trt",
        "precision": trtkit.Precision(fp16=True, keep_fp32=["stem_node"]),
        "data": project.images,
        "shapes": RANGE,
        "check": trtkit.Check(max_error=0.02, check_on="engine"),
        "options": trtkit.BuilderOptions(optimization_level=1, tf32=False, timing_cache=cache, extra_outputs=["stem"]),
    }
    return arguments, trtkit.build(**arguments)


def test_fp16_is_checked_on_the_engine_at_each_end_of_the_profile(half):
    record = half[1].record
    assert (record.precision, record.accuracy.ran_on, record.accuracy.samples) == ("FP16", "engine", 12)
    assert set(record.accuracy.shapes) == CORNERS
    assert 0 < record.accuracy.error < 0.02
    assert gpus()[0].compute_capability in record.target.compute_capabilities


def test_a_node_kept_in_fp32_is_exact(half):
    got, proto = infer(half[1].engine), models.cnn()
    assert {name: array.dtype for name, array in got.items()} == dict.fromkeys(("logits", "stem"), np.float32)
    proto.graph.output.add().name = "stem"
    assert models.error(got["stem"], models.run(proto, FEED)["stem"]) < 2e-5  # rounding to FP16 alone gives 2e-4


def test_load_or_build_loads_what_is_up_to_date(half):
    arguments, result = half
    written = result.engine.stat().st_mtime_ns
    with trtkit.load_or_build(**arguments) as engine:
        assert models.error(engine.infer(FEED)["logits"], models.run(models.cnn(), FEED)["logits"]) < 0.02
    assert result.engine.stat().st_mtime_ns == written


def test_the_timing_cache_is_written_and_taken_back(half, tmp_path, caplog):
    arguments, _ = half
    if (cache := arguments["options"].timing_cache) is None:
        pytest.skip("this TensorRT keeps no timings")
    before = cache.stat()
    assert before.st_size > 0
    with trtkit.load_or_build(**arguments | {"output": tmp_path / "again.trt"}) as engine:
        assert engine.infer(FEED)["logits"].shape == (4, 10)
    assert "is no timing cache" not in caplog.text
    assert cache.stat().st_mtime_ns > before.st_mtime_ns
    assert cache.stat().st_size >= before.st_size


def test_timings_are_kept_by_default_and_combined(tmp_path, monkeypatch, caplog):
    """It needs an otherwise idle GPU."""
    if not load_backend().can.timing_cache:
        pytest.skip("this TensorRT keeps no timings")
    monkeypatch.setenv("TRTKIT_CACHE_DIR", str(tmp_path))
    caplog.set_level(logging.INFO, "trtkit.runtime")
    proto = models.model("(float[N, 8, 8, 8] x) => (float[N, 8, 6, 6] y) { y = Conv (x, w) }", w=np.ones((8, 8, 3, 3)))

    def build(batch, meanwhile=lambda: None):
        profile = {"x": ShapeRange(*[(batch, 8, 8, 8)] * 3)}
        options = trtkit.BuilderOptions(optimization_level=1)
        job = Job(proto.SerializeToString(), [profile], options, prepare=lambda *_: nullcontext(meanwhile()))
        assert compile_engine(load_backend(), job).serialized
        assert "not kept" not in caplog.text
        (cache,) = tmp_path.glob("timing/*.cache")
        return cache.stat().st_size

    inner = []
    both = build(1, lambda: inner.append(build(2)))
    assert both > inner[0] > 0
    assert build(2) == pytest.approx(both, abs=(both - inner[0]) / 2)  # nothing was left to time
    assert not [each.message for each in caplog.records if each.levelno >= logging.ERROR]


def test_int8_with_fp16_from_the_command_line(project, cli):
    engine = project.folder / "int8.trt"
    result = cli(
        "build", project.model, "-o", engine, "--int8", "--images", project.images.path,
        "--preprocess", "yolo", "--shape", *RANGE, "--optimization-level", 0, "--max-error", 0.1, "--json",
    )  # fmt: skip
    assert result.code == 0, result.err
    record = result.json["result"]["record"]
    assert (record["precision"], record["timing_only"]) == ("INT8+FP16", False)
    assert (record["accuracy"]["ran_on"], record["accuracy"]["held_out"]) == ("engine", True)
    assert set(record["accuracy"]["shapes"]) == CORNERS
    assert 0 < error_of(engine) < 0.1


def test_precision_by_hand_reaches_the_engine(project, tmp_path):
    precision = trtkit.Precision(
        layer_precision={"conv1_node": "int8", "conv2_node": "fp16"}, tensor_ranges={"pooled": 0.2}
    )
    result = trtkit.build(
        project.model, tmp_path / "model.trt", precision=precision, data=project.images, shapes=FIXED,
        options=replace(QUICK, extra_outputs=["conv1"]), check=NO_GATE,
    )  # fmt: skip
    assert (result.record.int8.layers, result.record.int8.source) == (1, "given ranges")

    proto = models.cnn()
    for name in ("pooled", "conv1"):
        proto.graph.output.add().name = name
    floats = models.run(proto, FEED)
    layer = models.model(
        "(float[4, 32, 8, 8] x) => (float[4, 32, 8, 8] y) { y = Conv <pads = [1, 1, 1, 1]> (x, w, b) }",
        w=models.weight(32, 32, 3, 3),
        b=models.weight(32, seed=1) / 10,
    )
    clipped = models.run(layer, {"x": np.minimum(floats["pooled"], np.float32(0.2))})["y"]
    got = infer(result.engine)["conv1"]
    assert models.error(got, clipped) < 0.05
    assert models.error(got, floats["conv1"]) > 0.3


def test_what_this_tensorrt_lacks_fails_by_name(project, tmp_path, cli):
    can = load_backend().can
    lacking = [
        *([] if can.bf16 else [["--bf16"]]),
        *([] if can.unfused_debug_tensors else [["--debug-unfused"]]),
        *([] if can.target_gpus else [["--target-gpu", "8.9"]]),
        *([] if can.timing_cache else [["--timing-cache", tmp_path / "timing.cache"]]),
    ]
    assert lacking
    for option in lacking:
        result = cli("build", project.model, "-o", tmp_path / "model.trt", *option)
        assert result.code == 4
        assert option[0] in result.err
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def native(project):
    """Builds with TensorRT's own calibrator."""
    if not load_backend().can.native_calibrator:
        pytest.skip("this TensorRT has no calibrators")

    def build(folder, data, model=project.model, shapes=FIXED, options=QUICK, check=NO_GATE):
        precision = trtkit.Precision(int8=True, fp16=False, calibrator="native", calib_cache=folder / "model.cache")
        engine = folder / "model.trt"
        return trtkit.build(model, engine, precision=precision, data=data, shapes=shapes, options=options, check=check)

    return build


def test_native_from_images_and_then_from_its_cache(native, project, tmp_path):
    record = native(tmp_path, project.images).record
    assert (record.int8.method, record.int8.source, record.int8.samples) == ("native", "data", 9)
    assert record.accuracy.ran_on == "engine"
    assert record.accuracy.error < 0.3
    # Rounding to INT8 would show in the error, and TF32 hardly does.
    assert record.precision == "INT8" or record.accuracy.error < 0.005
    cache = (tmp_path / "model.cache").read_bytes()
    assert 0.3 < caches.read(tmp_path / "model.cache").ranges["input"] < 1.1

    again = native(tmp_path, None)
    assert (again.reused, again.record.int8.source, again.record.timing_only) == (False, "cache", False)
    assert error_of(again.engine) < 0.3
    assert (tmp_path / "model.cache").read_bytes() == cache


def test_native_from_random_data_is_for_timing_only(native, tmp_path):
    result = native(tmp_path, trtkit.RandomData(8))
    assert result.record.timing_only
    assert b"timing only" in result.engine.read_bytes()
    assert np.isfinite(infer(result.engine)["logits"]).all()
    assert not (tmp_path / "model.cache").exists()


def test_tensorrt_accepts_the_explicit_calibrators_cache(native, project, tmp_path):
    precision = trtkit.Precision(int8=True, method="max", calib_cache=tmp_path / "model.cache")
    trtkit.quantize(project.model, tmp_path / "int8.onnx", precision=precision, data=project.images, shapes=FIXED)
    result = native(tmp_path, None)  # had TensorRT refused the cache, it would have asked for data
    assert result.record.int8.source == "cache"
    assert error_of(result.engine) < 0.1


def test_native_with_a_source_that_fails_midway_leaves_nothing(native, tmp_path):
    broken = pictures.folder(tmp_path / "images") / "09.png"
    broken.write_bytes(broken.read_bytes()[:200])
    with pytest.raises(trtkit.InputError, match=r"09\.png"):
        native(tmp_path, trtkit.ImageFolder(broken.parent))
    assert [path.name for path in tmp_path.iterdir()] == ["images"]


def test_a_native_collapse_is_written_only_with_no_gate(native, tmp_path, caplog):
    # TensorRT takes INT8 only where it is faster, so the layers are large and it gets to time them.
    layers = " ".join(f"t{n + 1} = Conv <pads = [1, 1, 1, 1]> (t{n}, w{n})" for n in range(4))
    proto = models.model(
        f"(float[16, 128, 32, 32] t0) => (float[16, 128, 32, 32] t4) {{ {layers} }}",
        **{f"w{n}": models.weight(128, 128, 3, 3, seed=n) for n in range(4)},
    )
    too_narrow = caches.TextCache("TRT-8601-EntropyCalibration2", {f"t{n}": 0.01 for n in range(5)})
    (tmp_path / "model.cache").write_text(caches.render(too_narrow))
    model, data = models.save(proto, tmp_path / "wide.onnx"), [models.normal(16, 128, 32, 32)]
    record = native(tmp_path, data, model, shapes=(), options=trtkit.BuilderOptions()).record
    accuracy = record.accuracy
    assert record.precision == "INT8"
    assert (accuracy.ran_on, accuracy.collapsed) == ("engine", True)
    assert "ACCURACY COLLAPSED" in caplog.text
    record = native(tmp_path, data, model, (), trtkit.BuilderOptions(), trtkit.Check()).record
    assert record.precision == "FP32" and record.gate.first_miss and record.accuracy.error < 0.01


def test_int8_with_no_data_is_right_on_pictures(project, tmp_path):
    precision = trtkit.Precision(int8=True, fp16=True)
    result = trtkit.build(project.model, tmp_path / "model.trt", precision=precision, shapes=RANGE, options=QUICK)
    accuracy = result.record.accuracy
    assert (accuracy.ran_on, accuracy.synthetic, result.record.timing_only) == ("engine", True, False)
    assert result.record.int8.share > 0.85 and error_of(result.engine) < 0.05
