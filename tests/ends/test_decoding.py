"""`--decode`."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtkit.pipeline.compile
from tests.evaluation import lookup, test_detection, test_heads
from tests.evaluation.test_detection import photos  # noqa: F401
from tests.support import detectors, models, pictures
from trtkit import BuilderOptions, TaskOptions
from trtkit.core.ends import ends_in
from trtkit.core.model_info import ModelInfo
from trtkit.core.record import read_record
from trtkit.pipeline.ends import outer
from trtkit.pipeline.prepare import prepare
from trtkit.spec.build import BuildSpec

FRAMES = "40x40..100x150..200x200"
YOLO = ("--images", "frames", "--preprocess", "yolo")


def decoded(path, data, info=None, shapes=(), **options):
    spec = BuildSpec(
        path,
        data=data,
        task=TaskOptions(_info=info or ModelInfo()),
        shapes=shapes,
        options=BuilderOptions(**{"decode": True} | options),
    )
    onnx.checker.check_model(proto := ir.serde.serialize_model(outer(prepare(spec)).model), full_check=True)
    return models.save(proto, path.with_name("decoded.onnx"))


@pytest.mark.parametrize(
    ("form", "options"),
    [
        *((form, {"frame": FRAMES}) for form in test_detection.FORMS),
        ("yolov8 from 0 to 1", {}),
        ("yolox", {"frame": FRAMES, "decode": False}),
        ("yolov5", {"frame": "90x100", "confidence": 0.01}),
    ],
    ids=str,
)
def test_each_form_of_detector_gives_its_boxes_on_the_picture(tmp_path, photos, form, options):  # noqa: F811
    model = decoded(lookup.model(tmp_path / "m.onnx", **test_detection.FORMS[form]()), photos, **options)
    result = lookup.evaluate(model, trtkit.ImageFolder(photos.path) if options else photos, labels=tmp_path / "labels")
    assert lookup.values(result) == pytest.approx({"map": 1, "map50": 1})
    if options == {"frame": FRAMES}:
        got = models.run(model, {"images": np.full((1, 64, 128, 3), 3, np.uint8)})
        assert [*got][:4] == ["num_dets", "boxes", "scores", "classes"] and got["num_dets"].tolist() == [[2]]
        want = test_detection.corners(test_detection.TRUTH[3]) * np.tile(test_detection.PICTURE, 2)
        np.testing.assert_allclose(got["boxes"][0], np.pad(want, ((0, 298), (0, 0))), atol=1e-3)


@pytest.mark.parametrize("form", ["channels last", "normalized", "separate"])
@pytest.mark.parametrize("kind", test_heads.MAIN)
def test_keypoints_masks_and_angles_follow_their_boxes(tmp_path, photos, kind, form):  # noqa: F811
    raw, labels = lookup.model(tmp_path / "m.onnx", **test_heads.head(kind, form)), tmp_path / "shapes"
    test_heads.yolo_labels(labels, kind)
    got, want = (lookup.evaluate(each, photos, labels=labels) for each in (decoded(raw, photos, frame=FRAMES), raw))
    assert got.tasks[0].kind == kind and lookup.values(got) == pytest.approx(lookup.values(want))


def test_a_models_own_nms_is_replaced_and_gives_the_same_boxes(workdir, cli):
    models.save(detectors.detector(own_nms=True), "own.onnx")
    pictures = np.stack([np.resize(each, (3, 64, 64)) for each in detectors.frames(Path("frames"), 2)]) / np.float32(
        255
    )
    assert "--decode replaces" in cli("build", "own.onnx").err
    cli.ok("build", "own.onnx", "--decode", *YOLO, "--shape", "2x3x64x64", "--save-onnx", "new.onnx")
    feed = {"images": pictures}
    got, table = models.run("new.onnx", feed), models.run("own.onnx", feed)["output"]
    assert got["num_dets"][0] >= 9
    for row, count in enumerate(got["num_dets"][:, 0]):
        want = table[table[:, 0] == row]
        ours = np.column_stack([got[name][row, :count] for name in ("boxes", "classes", "scores")])
        np.testing.assert_allclose(ours, want[np.argsort(-want[:, 6]), 1:], atol=1e-4)


def test_a_quantized_engine_has_float_ends_that_its_record_and_evaluate_know(machine, workdir, cli):
    models.save(detectors.detector(), "d.onnx"), detectors.frames(Path("frames"))
    line = f"build d.onnx --frame {FRAMES} --decode --max-detections 20 --int8 --method max --io-type fp16 --no-gate"
    built, again = (cli(*line.split(), *YOLO, "--save-onnx", "q.onnx") for _ in range(2))
    assert "at most 20 boxes" in built.out and "as by --preprocess yolo\n" in built.out and "Up to date" in again.out
    graph = onnx.shape_inference.infer_shapes(onnx.load("q.onnx")).graph
    types = {each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)}
    halves = [node.op_type for node in graph.node if node.name.startswith("trtkit/") and types[node.output[0]] == 10]
    assert {node.op_type for node in graph.node if "images" in node.input} == {"Cast"}  # as TensorRT 8.6 needs
    assert halves == ["Cast"] and [types[each.name] for each in graph.output] == [6, 1, 1, 1]
    result = trtkit.evaluate("d.trt", data=trtkit.ImageFolder("frames"))
    assert result.tasks[0].kind == "detect" and 0.8 < result.metrics["map50"].value <= 1
    again, record = prepare(BuildSpec(Path("q.onnx"))), read_record("d.trt")
    assert ends_in(again.model.metadata_props) == record.ends
    assert str(again.profiles[0]["images"]) == record.profiles[0]["images"]
    assert "has its ends already" in cli("build", "q.onnx", "--decode").err


def test_builder_flags_leave_the_decoding_in_fp32(machine, workdir, monkeypatch):
    machine.install("8.6")
    jobs, compile_engine = [], trtkit.pipeline.compile.compile_engine
    monkeypatch.setattr(
        trtkit.pipeline.compile, "compile_engine", lambda b, job: jobs.append(job) or compile_engine(b, job)
    )
    data, options = (
        trtkit.ImageFolder("images", trtkit.Preprocess("yolo")),
        BuilderOptions(decode=True, backend="tensorrt"),
    )
    trtkit.build(
        models.save(detectors.detector(), "d.onnx"), precision=trtkit.Precision(fp16=True), data=data, options=options
    )
    typing = jobs[0].weak_typing
    assert set(typing.fp32_nodes) >= {name for name in typing.nodes if name.startswith("trtkit/")} != set()


def test_a_classifier_gives_its_best_classes(tmp_path):
    raw, data = (
        models.save(models.cnn(), tmp_path / "m.onnx"),
        trtkit.ImageFolder(pictures.folder(tmp_path / "images"), trtkit.Preprocess("yolo")),
    )
    feed, model = {"input": pictures.tensor()}, decoded(raw, data)
    got, want = models.run(model, feed), models.softmax(models.run(raw, feed)["logits"])
    assert got["classes"].tolist() == np.argsort(-want)[:, :5].tolist()
    np.testing.assert_allclose(got["scores"], -np.sort(-want)[:, :5], rtol=1e-5)
    np.save(tmp_path / "labels.npy", np.argsort(-want)[:, 1])
    assert lookup.values(lookup.evaluate(model, data, labels=tmp_path / "labels.npy")) == {"top1": 0, "top5": 1}


@pytest.mark.parametrize(
    ("pooling", "weights"),
    [
        (None, [1, 1, 1]),
        ("cls token", [1, 0, 0]),
        ("lasttoken", [0, 0, 1]),
        ("weightedmean tokens", [1, 2, 3]),
        ("max tokens", None),
    ],
)
def test_an_embedder_is_pooled_as_its_files_say(tmp_path, pooling, weights):
    text = """(int64[N, L] input_ids, int64[N, L] attention_mask) => (float[N, L, 64] last_hidden_state) {
        last_hidden_state = Gather (table, input_ids) }"""
    raw = models.save(models.model(text, table=(table := 300 * models.normal(9, 64))), tmp_path / "m.onnx")
    feed = {"input_ids": np.array([[1, 2, 3, 8]]), "attention_mask": np.array([[1, 1, 1, 0]])}
    model = decoded(raw, [feed], ModelInfo(pooling=pooling), ["input_ids:1x4"])
    want = weights @ table[1:4] if weights else table[1:4].max(0)
    np.testing.assert_allclose(models.run(model, feed)["embedding"][0], want / np.linalg.norm(want), atol=1e-6)


def test_what_cannot_be_decoded_is_refused(workdir, cli):
    models.save(models.branches(), "maps.onnx")
    assert "is for detectors, classifiers and embedders" in cli("build", "maps.onnx", "--decode").err
    assert "only applies to --decode" in cli("build", "model.onnx", "--confidence", 0.5).err
    assert "from 1 to 3840" in cli("build", "model.onnx", "--decode", "--max-detections", 5000).err


def test_an_nms_behind_a_filter_on_the_score_is_replaced_too(tmp_path):
    """As Ultralytics exports it. The filter's threshold is the default confidence."""
    text = """(float[1, 3, 8, 8] x) => (float[M, 6] found) {
        level = ReduceMean <keepdims = 0> (x)
        score = Mul (best, level)
        sure = Greater (score, least)
        where = NonZero (sure)
        rows = Transpose (where)
        box = GatherND (corners, rows)
        left = GatherND (score, rows)
        boxes = Unsqueeze (box, first)
        scores = Unsqueeze (left, both)
        picked = NonMaxSuppression (boxes, scores, most, overlap)
        keep = Gather <axis = 1> (picked, last)
        column = Unsqueeze (left, second)
        class = Floor (column)
        table = Concat <axis = 1> (box, column, class)
        found = Gather (table, keep) }"""
    corners, best = np.arange(20.0)[:, None] * [2, 0, 2, 0] + [0, 0, 9, 9], np.linspace(0.1, 0.9, 20)
    numbers = {"least": 0.4, "first": [0], "second": [1], "both": [0, 1], "most": [99], "overlap": [0.5], "last": 2}
    raw = models.save(models.model(text, corners=corners, best=best, **numbers), tmp_path / "m.onnx")
    model = decoded(raw, [{"x": np.full((1, 3, 8, 8), 0.1)}])
    assert not {"NonZero", "NonMaxSuppression"} & {node.op_type for node in onnx.load(model).graph.node}
    for level, count in ((1, 6), (0.1, 0)):
        got, want = (models.run(each, {"x": np.full((1, 3, 8, 8), level, np.float32)}) for each in (model, raw))
        assert got["num_dets"] == count and got["boxes"][0, :count].tolist() == want["found"][:, :4].tolist()
