"""A build with no data is right on data that it never saw."""

import json
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import encoders, models, pictures, quantizing
from tests.support.quantizing import error_on
from trtkit.core.reasons import Reason

quantize = partial(quantizing.quantize, check={})  # under the default gate
UNIT = pictures.tensor(4)
IMAGENET = ((UNIT - 0.45) / 0.225).astype(np.float32)


def convolutions(
    name="x", channels=3, front="Identity ({})", shape="{}, 16, 16", kind="float", top=255.0, gain=1, bias=0.1
):
    """Two convolutions behind the node `front`, whose result is NCHW."""
    return models.model(
        f"""({kind}[N, {shape.format(channels)}] {name}) => (float[N, 16, H, W] y) {{
            front = {front.format(name)}  first = Conv (front, w0, b0)  bent = Relu (first)  y = Conv (bent, w1)
        }}""",
        w0=gain * models.weight(16, channels, 3, 3),
        b0=bias * models.weight(16),
        w1=models.weight(16, 16, 3, 3),
        **({"top": top} if "top" in front else {}),
    )


def test_pictures_calibrate_under_each_convention_that_is_left(tmp_path):
    got = quantize(tmp_path, models.cnn(), None)
    result = got.result
    assert (result.int8.source, result.timing_only, result.accuracy.synthetic) == ("synthetic data", False, True)
    assert result.int8.share > 0.99 and result.accuracy.held_out and len(result.accuracy.others) == 2
    assert all(error_on(got, {"input": values}) < 0.05 for values in (UNIT, 2 * UNIT - 1, IMAGENET))
    assert quantize(tmp_path, models.cnn(), None).ranges == got.ranges
    assert quantize(tmp_path, models.cnn(), trtkit.SyntheticData(seed=1)).ranges != got.ranges


@pytest.mark.parametrize(
    ("proto", "data", "values"),
    [
        (convolutions(front="Div ({}, top)"), None, 255 * UNIT),
        (convolutions(front="Div ({}, top)", channels=1), None, 255 * UNIT[:, :1]),
        (convolutions("image", channels=1), None, IMAGENET[:, :1]),
        (convolutions(front="Transpose <perm = [0, 3, 1, 2]> ({})", shape="16, 16, {}"), None, UNIT.swapaxes(1, 3)),
        (convolutions(front="Cast <to = 1> ({})", kind="uint8"), None, (255 * UNIT).astype(np.uint8)),
        (convolutions(), trtkit.SyntheticData(preprocess=trtkit.Preprocess("yolox")), 255 * UNIT),
        (convolutions(channels=1), trtkit.RandomData(ranges={"x": (-80, 0)}), -80 * UNIT[:, :1]),
        (convolutions(channels=8), trtkit.RandomData(ranges={"x": (-200, 200)}), 50 * models.normal(4, 8, 16, 16)),
    ],
    ids=["own scale", "grey", "named grey", "channels last", "bytes", "options", "spectrogram", "latent"],
)
def test_what_the_model_or_the_user_says_of_the_values_is_followed(tmp_path, proto, data, values):
    got = quantize(tmp_path, proto, data)
    assert got.result.int8.share == 1 and not got.result.timing_only
    assert error_on(got, {proto.graph.input[0].name: values}) < 0.08


def test_ranges_leave_room_beyond_the_synthetic_samples(tmp_path):
    proto = models.model(
        "(float[N, 4, 64] x) => (float[N, 4, 64] y) { first = MatMul (x, w0)  y = MatMul (first, w1) }",
        w0=np.eye(64),
        w1=models.weight(64, 64),
    )
    ranges = quantize(tmp_path, proto, trtkit.RandomData(ranges={"x": (-1, 1)})).ranges
    assert ranges == pytest.approx({"x": 1, "first": 1.5}, rel=0.05)


def test_the_models_files_give_the_convention(tmp_path):
    files = {"do_resize": True, "size": {"height": 16, "width": 16}, "do_rescale": False, "do_normalize": False}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(files))
    got = quantize(tmp_path, convolutions(), None)
    assert "from 0 to 255 (preprocessor_config.json)" in got.result.data and error_on(got, {"x": 255 * UNIT}) < 0.05


@pytest.mark.parametrize(("name", "channels"), [("x", 1), ("x", 4), ("mel", 3)])
def test_a_guess_quantizes_no_layer_of_what_may_not_be_a_picture(tmp_path, caplog, name, channels):
    got = quantize(tmp_path, convolutions(name, channels), None)
    assert got.result.int8 is None and "INT8" not in got.result.precision and not got.ranges
    assert f"--range {name}:LO,HI" in caplog.text and "--range" in got.result.data


def test_the_layers_after_a_normalization_are_quantized_for_any_scale(tmp_path):
    proto = models.model(
        """(float[N, 8, 64] x) => (float[N, 8, 64] y) {
            first = MatMul (x, w0)  normal = LayerNormalization (first, gain)
            second = MatMul (normal, w1)  bent = Relu (second)  y = MatMul (bent, w2)
        }""",
        gain=np.ones(64),
        **{f"w{index}": models.weight(64, 64, seed=index) for index in range(3)},
    )
    got = quantize(tmp_path, proto, None)
    summary = got.result.int8
    assert summary.reasons == {"first_node": Reason.UNSCALED} and "--range x:LO,HI" in summary.float_nodes["first_node"]
    assert all(error_on(got, {"x": scale * models.normal(4, 8, 64)}) < 0.05 for scale in (0.01, 1, 50, 1e4))


def test_a_picture_model_that_normalizes_early_is_right_on_bytes_too(tmp_path):
    proto = models.model(
        """(float[N, 3, 16, 16] x) => (float[N, 64, 14, 14] y) {
            stem = Conv (x, w0)  normal = InstanceNormalization (stem, gain, shift)  y = Conv (normal, w1)
        }""",
        w0=models.weight(64, 3, 1, 1),
        w1=models.weight(64, 64, 3, 3),
        gain=np.ones(64),
        shift=np.zeros(64),
    )
    got = quantize(tmp_path, proto, None)
    assert list(got.ranges) == ["normal"] and all(error_on(got, {"x": top * UNIT}) < 0.05 for top in (1, 255))


def test_an_unbounded_input_beside_a_picture_costs_only_its_own_layers(tmp_path):
    proto = models.model(
        """(float[N, 3, 16, 16] image, float[N, 4, 16] speeds, int64[N, 2] sizes)
            => (float[N, 16, 14, 14] y, float[N, 4, 16] z, int64[N, 2] same) {
            y = Conv (image, w0)  z = MatMul (speeds, w1)  same = Identity (sizes)
        }""",
        w0=models.weight(16, 3, 3, 3),
        w1=models.weight(16, 16),
    )
    got = quantize(tmp_path, proto, None)
    assert list(got.ranges) == ["image"] and got.result.data.endswith("--range replaces for speeds")


def test_a_text_model_calibrates_on_tokens(tmp_path):
    got = quantize(tmp_path, encoders.bert(), None)
    assert "tokens" in got.result.data and got.result.int8.share > 0.85 and not got.result.timing_only
    assert error_on(got, encoders.tokens(8)) < 0.1


@pytest.mark.parametrize("channels", [3, 8])
def test_fp16_does_not_overflow_on_bytes(tmp_path, channels):
    proto = models.model(
        f"""(float[N, {channels}, 16, 16] x) => (float[N, 8, 14, 14] y) {{
            first = Conv (x, w0)  square = Mul (first, first)  small = Tanh (square)  y = Conv (small, w1)
        }}""",
        w0=3 * models.weight(8, channels, 3, 3),
        w1=models.weight(8, 8, 1, 1),
    )
    unbounded = quantize(tmp_path, proto, None, format="fp16").result.fp32_nodes
    assert "square_node" in unbounded and "y_node" not in unbounded
    assert not quantize(tmp_path, proto, trtkit.RandomData(ranges={"x": (0, 1)}), format="fp16").result.fp32_nodes


@pytest.mark.usefixtures("workdir")
def test_only_trtexecs_spellings_give_an_engine_for_timing(cli, build):
    models.save(convolutions(channels=8), "latent.onnx")
    cli.ok("build", "--onnx=latent.onnx", "--int8")
    record = trtkit.inspect("latent.trt").record
    assert record.timing_only and record.int8.share == 1
    right = build("--int8", model="latent.onnx")
    assert not right.record.timing_only and right.record.int8 is None and "synthetic samples" in right.out


@pytest.mark.usefixtures("workdir")
def test_picture_options_need_no_pictures_and_no_cache_is_written(build):
    options = ("--int8", "--preprocess", "imagenet", "--input-type", "uint8", "--calib-cache", "a.cache")
    done = build(*options)
    assert "is not written" in done.err and not Path("a.cache").exists()
    assert models.error(models.run(done.saved, {"input": pictures.pixels(1)})["logits"], want_of_imagenet()) < 0.05
    assert "Up to date" in build(*options).out and "Up to date" not in build(*options, "--std", "0.5").out


def want_of_imagenet():
    mean, std = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return models.run("model.onnx", {"input": (pictures.tensor(1) - mean) / std})["logits"]


def test_a_front_end_takes_the_one_convention_that_the_model_shows(tmp_path):
    options, path = trtkit.BuilderOptions(frame="24x32"), tmp_path / "float.onnx"
    models.save(convolutions(front="Sub ({}, top)", top=0.45), path)
    result = trtkit.quantize(path, tmp_path / "framed.onnx", options=options)
    assert result.int8.share == 1 and result.accuracy.error < 0.05
    with pytest.raises(trtkit.InputError, match=r"--preprocess imagenet.*; or --preprocess yolo"):
        trtkit.quantize(models.save(convolutions(), path), tmp_path / "framed.onnx", options=options)


def test_fp16_is_not_planned_for_bytes_that_the_biases_rule_out(tmp_path):
    assert not quantize(tmp_path, convolutions(gain=100, bias=100), None, format="fp16").result.fp32_nodes
    assert quantize(tmp_path, convolutions(gain=100, bias=0), None, format="fp16").result.fp32_nodes


def test_a_model_that_takes_a_logarithm_is_checked_on_positive_noise(tmp_path):
    result = quantize(tmp_path, convolutions("power", 1, "Log ({})"), None, format="fp16").result
    assert "power 0.01 to 1" in result.data and 0 < result.accuracy.error < 0.01


@pytest.mark.parametrize(("limit", "passes"), [(8, True), (0.1, False)])
def test_the_gate_holds_the_scores_of_a_detector_that_finds_nothing(tmp_path, limit, passes):
    """The boxes are in pixels, and so drown any error of the scores."""
    proto = models.model(
        """(float[1, 3, 64, 64] images) => (float[1, 12, 256] output0) {
            cells = Conv <strides = [4, 4]> (images, w0)  bent = Relu (cells)  logits = Conv (bent, w1, b1)
            scores = Sigmoid (logits)  rows = Reshape (scores, flat)  output0 = Concat <axis = 1> (boxes, rows)
        }""",
        w0=models.weight(32, 3, 4, 4),
        w1=6 * models.weight(8, 32, 1, 1),
        b1=np.full(8, -14.0),
        flat=[1, 8, 256],
        boxes=np.vstack([4.0 * np.indices((16, 16))[::-1].reshape(2, 256) + 2, np.full((2, 256), 8)])[None],
    )
    with nullcontext() if passes else pytest.raises(trtkit.GateError, match="logarithms"):
        result = quantize(tmp_path, proto, None, tensor_ranges={"bent": limit}).result
        assert result.int8.share == 1 and result.accuracy.tasks[0].kind == "detect"
