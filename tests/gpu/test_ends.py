import numpy as np
import pytest

import trtkit
from tests.support import detectors, models

pytestmark = pytest.mark.gpu

FRAMES, BATCHES = "40x40..100x150..200x200", ["1x3x64x64..2x3x64x64..2x3x64x64"]


def engine_and_model(folder, proto, preprocess, precision, shapes, **options):
    frames = detectors.frames(folder / "frames")
    built = trtkit.build(
        models.save(proto, folder / "model.onnx"),
        precision=precision,
        data=trtkit.ImageFolder(folder / "frames", preprocess),
        shapes=shapes,
        options=trtkit.BuilderOptions(**{"optimization_level": 0} | options),
        save_onnx=folder / "saved.onnx",
    )
    return trtkit.Engine(built.engine, cuda_graph=True), folder / "saved.onnx", frames


@pytest.mark.parametrize(
    ("own_nms", "fp16", "batch"), [(False, False, 2), (False, True, 2), (True, False, 2), (False, True, 1)]
)
def test_decoded_boxes_are_the_simulations_also_as_a_cuda_graph(tmp_path, own_nms, fp16, batch):
    """TensorRT 8.6 compiles a fixed batch of 1 otherwise. That one also keeps faint boxes of several classes."""
    proto, yolo, precision = detectors.detector(own_nms), trtkit.Preprocess("yolo"), trtkit.Precision(fp16=fp16)
    options = {"frame": FRAMES, "decode": True, "overlap": 0.3, "tf32": False}
    options, shapes = (options, BATCHES) if batch > 1 else (options | {"confidence": 0.001}, ())
    engine, saved, frames = engine_and_model(tmp_path, proto, yolo, precision, shapes, **options)
    found = wanted = 0
    with engine:
        for frame in frames:
            want = models.run(saved, feed := {"images": np.stack([frame, frame[::-1]][:batch])})
            for got in [engine.infer(feed) for _ in range(3)]:  # the last is a replay
                assert (np.abs(got["num_dets"] - want["num_dets"]) <= fp16 * (2 + want["num_dets"] / 10)).all()
                ours, theirs = (
                    np.dstack([each["boxes"], 50 * each["scores"], each["classes"]]) for each in (got, want)
                )
                near = np.abs(ours[:, None] - theirs[:, :, None]).max(3).min(2) < (0.5 if fp16 else 0.01)
                found, wanted = found + near[want["scores"] > 0].sum(), wanted + want["num_dets"].sum()
    assert found >= (0.95 if fp16 else 1) * wanted > 100


@pytest.mark.parametrize("options", [{"frame": FRAMES, "frame_order": "bgr", "decode": True}, {}])
def test_a_classifier_takes_frames_or_bytes(tmp_path, options):
    settings, precision = trtkit.Preprocess("imagenet", interpolation="bicubic"), trtkit.Precision(input_type="uint8")
    engine, saved, frames = engine_and_model(tmp_path, models.cnn(1), settings, precision, (), **options)
    with engine:
        for frame in frames:
            feed, name = {"input": frame[None] if options else frame[None, :16, :16]}, "scores" if options else "logits"
            assert models.error(engine.infer(feed)[name], models.run(saved, feed)[name]) < 0.01


@pytest.mark.parametrize("patches", [False, True])
def test_a_range_of_frames_builds_at_the_default_level(tmp_path, patches):
    """With patches and no convolution, TensorRT 8.6 compiles both ends and the model as one."""
    proto = models.model(
        f"""(float[1, 3, 16, 16] input) => (float[1, 32] logits) {{
            features = Conv <strides = [{"8, 8" if patches else "4, 4"}]> (input, w)
            active = Relu (features)
            logits = ReduceMean <axes = [2, 3], keepdims = 0> (active)
        }}""",
        w=models.weight(32, 3, 8, 8),
    )
    options = {"frame": FRAMES, "decode": True, "optimization_level": None}
    yolo, half = trtkit.Preprocess("yolo"), trtkit.Precision(fp16=True)
    engine, saved, frames = engine_and_model(tmp_path, proto, yolo, half, (), **options)
    with engine:
        for feed in ({"input": frame[None]} for frame in frames):
            assert models.error(engine.infer(feed)["scores"], models.run(saved, feed)["scores"]) < 0.01
