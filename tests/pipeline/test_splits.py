"""Which samples calibrate, choose and judge, and data that is fit for none of it."""

from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models, pictures
from tests.support.models import normal, weight
from tests.support.quantizing import error_on, quantize, uneven_depthwise
from trtkit.pipeline.prepare import prepare
from trtkit.pipeline.splits import split_data
from trtkit.spec.build import BuildSpec

DATA = normal(48, 16, 8, 8)
MAX = trtkit.Precision(int8=True, method="max")


def one_layer(shape="N, 16, 8, 8"):
    return models.model(f"(float[{shape}] x) => (float[{shape}] y) {{ y = Conv (x, w) }}", w=weight(16, 16, 1, 1))


def members(data):
    return {row.tobytes() for batch in data.batches(1) for row in batch.feed["x"]}


@pytest.mark.parametrize("batch", ["N", 4])
@pytest.mark.parametrize("validation", [None, normal(24, 16, 8, 8, seed=1)], ids=["set aside", "given"])
@pytest.mark.parametrize("check", [{"max_error": 1}, {"max_drop": 1}, {"min_agreement": 0, "check_samples": 4}])
def test_under_a_gate_no_two_sets_share_a_sample(tmp_path, batch, validation, check):
    path = models.save(one_layer(f"{batch}, 16, 8, 8"), tmp_path / "m.onnx")
    spec = BuildSpec(path, None, MAX, DATA, check=trtkit.Check(**check), validation=validation)
    sets = split_data(spec, prepare(spec), True, None)
    three = [members(each) for each in (sets.calibration, sets.selection, sets.test)]
    assert all(three) and len(set.union(*three)) == sum(map(len, three))
    assert members(sets.check).isdisjoint(three[0]) and (validation is None or len(three[0]) == len(DATA))


@pytest.mark.parametrize(
    ("count", "sizes"), [(8, [4, 2, 2]), (32, [16, 8, 8]), (200, [136, 32, 32]), (2000, [1811, 64, 125])]
)
def test_the_default_gate_leaves_most_samples_to_calibrate_and_shares_none(tmp_path, count, sizes):
    spec = BuildSpec(models.save(one_layer(), tmp_path / "m.onnx"), None, MAX, normal(count, 16, 8, 8))
    sets = split_data(spec, prepare(spec), True, None)
    three = [members(each) for each in (sets.calibration, sets.selection, sets.test)]
    assert list(map(len, three)) == sizes and len(set.union(*three)) == count
    assert members(sets.check) == three[1] | three[2]


def test_with_no_gate_the_error_is_that_of_new_samples(tmp_path):
    """On so few samples with such long tails, those that calibrate show a far smaller error."""
    draw = np.random.default_rng(0).standard_t
    ratios = []
    for _ in range(6):
        got = quantize(tmp_path, one_layer(), draw(6, (12, 16, 8, 8)).astype(np.float32), method="max")
        assert (got.result.accuracy.held_out, got.result.accuracy.samples, got.result.int8.samples) == (True, 3, 9)
        ratios.append(got.result.accuracy.error / error_on(got, {"x": draw(6, (99, 16, 8, 8)).astype(np.float32)}))
    assert 0.6 < np.mean(ratios) < 1.6


def test_too_few_samples_to_set_any_aside_is_said(cli, workdir):
    done = cli("quantize", "model.onnx", "-o", "q.onnx", "--images", "images", "--samples", 3, "--method", "max")
    assert "3 samples, which may have calibrated it" in done.out


def test_validation_pictures_share_the_preprocessing_and_can_judge_a_cache_alone(cli, workdir):
    pictures.folder(Path("val"), 40, seed=1)
    common = ("model.onnx", "-o", "q.onnx", "--val-images", "val", "--preprocess", "imagenet", "--calib-cache", "c")
    first = cli("quantize", *common, "--images", "images", "--json").json["result"]
    assert (first["int8"]["samples"], first["accuracy"]["samples"], first["accuracy"]["held_out"]) == (12, 40, True)
    alone = cli("quantize", *common, "--max-drop", 0.5, "--json").json["result"]
    assert alone["int8"]["source"] == "cache" and alone["accuracy"]["error"] == first["accuracy"]["error"] < 0.1


def test_validation_data_that_calibrated_judges_no_gate(tmp_path):
    path = models.save(one_layer(), tmp_path / "m.onnx")

    def run(validation, **check):
        options = {"precision": MAX, "data": DATA, "validation": validation, "check": trtkit.Check(**check)}
        return trtkit.quantize(path, tmp_path / "q.onnx", **options).accuracy

    assert not run(DATA[:9]).held_out
    assert run(np.concatenate([DATA[:9], normal(5, 16, 8, 8)]), max_error=1).samples == 5
    with pytest.raises(trtkit.InputError, match="are those that calibrate"):
        run(DATA[:9], max_error=1)


@pytest.mark.parametrize(
    "data",
    [np.zeros_like(DATA), DATA[[0] * 48], DATA[0] + DATA / 1000, DATA[[0, 1, 2] * 16]],
    ids=["zeros", "one sample", "a still camera", "three samples"],
)
def test_uniform_data_passes_no_gate(tmp_path, data):
    with pytest.raises(trtkit.InputError, match="too uniform"):
        quantize(tmp_path, one_layer(), data, {"max_error": 1})


@pytest.mark.parametrize("data", [DATA[[0] * 48], np.ones_like(DATA) * DATA[:, :1, :1, :1]], ids=["copies", "flat"])
def test_uniform_data_is_a_warning_with_no_gate(tmp_path, caplog, data):
    quantize(tmp_path, one_layer(), DATA, method="max")
    assert "too uniform" not in caplog.text
    quantize(tmp_path, one_layer(), data, method="max")
    assert "too uniform" in caplog.text


def test_arrays_of_a_size_that_the_engine_does_not_take(tmp_path, caplog):
    path = models.save(one_layer("N, 16, H, W"), tmp_path / "m.onnx")

    def run(shape, data=DATA, **check):
        caplog.clear()
        trtkit.quantize(path, tmp_path / "q.onnx", precision=MAX, data=data, shapes=shape, check=trtkit.Check(**check))
        return caplog.text

    assert "does not take" not in run("x:2x16x4x4..2x16x6x6..4x16x8x8", max_error=0.1)
    assert "48 of the 48 samples have sizes that the engine does not take, such as x:1x16x8x8" in run("x:1x16x9x9")
    assert "2 of the 50 samples" in run("x:1x16x8x8", [DATA, normal(2, 16, 4, 8)], max_error=0.1)
    with pytest.raises(trtkit.InputError, match="cannot judge a gate"):
        run("x:1x16x9x9", max_error=0.1)


def test_samples_beyond_the_memory_for_them_are_judged_all_the_same(tmp_path, monkeypatch):
    data = normal(150, 16, 8, 8)
    held = quantize(tmp_path, uneven_depthwise(), data, {"max_drop": 0.05}, method="max").result.accuracy
    monkeypatch.setattr("trtkit.evaluation.check.HELD_BYTES", 1)
    assert quantize(tmp_path, uneven_depthwise(), data, {"max_drop": 0.05}, method="max").result.accuracy == held
    assert held.samples == 50


@pytest.mark.parametrize(
    ("count", "check", "doubt"),
    [
        (30, {"min_agreement": 0.9}, "10 samples are too few to decide the gate: the disagreement"),
        (30, {"max_drop": 0.05}, "10 samples are too few to decide the gate: the drop of agreement"),
        (3, {"max_error": 0.5}, "1 sample is too few"),
        (30, {"max_error": 0.5}, None),
        (300, {"max_drop": 0.05}, None),
        (300, {"min_agreement": 0.9, "check_samples": 100}, None),
    ],
)
def test_samples_that_are_too_few_to_decide(tmp_path, caplog, count, check, doubt):
    proto = models.model("(float[N, 16] x) => (float[N, 10] logits) { logits = MatMul (x, w) }", w=np.eye(16, 10))
    data = normal(count, 16) + 9 * np.eye(16, dtype=np.float32)[np.arange(count) % 10]
    quantize(tmp_path, proto, data, check, method="max")
    assert doubt in caplog.text if doubt else "too few" not in caplog.text


@pytest.mark.parametrize(("given", "samples"), [(None, 50), (32, 32), (33, 33)])
def test_a_given_number_of_samples_holds_under_max_drop(tmp_path, given, samples):
    check = trtkit.Check(max_drop=1, check_samples=given)
    spec = BuildSpec(models.save(one_layer(), tmp_path / "m.onnx"), None, MAX, normal(150, 16, 8, 8), check=check)
    assert len(split_data(spec, prepare(spec), True, None).check) == samples
