"""Detectors with keypoints, masks or angles."""

import contextlib
import io
import json

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import trtkit
from tests.evaluation import lookup, prepared
from tests.evaluation.lookup import SIDE, evaluate
from tests.evaluation.test_detection import CELLS, COUNT, IN_INPUT, PICTURE, TRUTH, corners
from trtkit.evaluation.boxes.geometry import Boxes, hull
from trtkit.evaluation.tasks.pose import Pose
from trtkit.evaluation.tasks.rotated import rotated_overlap

MAIN = {"pose": "keypoint_map", "instances": "mask_map", "rotated": "map"}
FORMS = ("raw", "channels last", "normalized", "yolov5", "final", "padded", "separate")
ANGLES = np.linspace(-0.6, 2.2, 2 * COUNT).reshape(COUNT, 2)
TO_PICTURE = np.array(PICTURE) / (64, 32)


def classes_of(count):
    return np.arange(2 * COUNT).reshape(COUNT, 2) % count


def keypoints(boxes, count, step=3):
    """Points in each box, with a visibility."""
    places = np.random.default_rng(count).uniform(-0.4, 0.4, (count, 2))
    points = boxes[..., None, :2] + places * boxes[..., None, 2:]
    return np.concatenate([points, np.full((*points.shape[:-1], step - 2), 0.9)], -1)


def prototypes(count=4):
    """The first is positive in the upper half of the input, and the second in the lower."""
    maps = np.random.default_rng(0).normal(0, 0.01, (COUNT, count, 16, 16))
    maps[:, 0] = np.where(np.arange(16) < 8, 1, -1)[:, None]
    maps[:, 1] = -maps[:, 0]
    return maps


def quads(boxes, angles):
    cos, sin = np.cos(angles)[..., None], np.sin(angles)[..., None]
    x, y = boxes[..., 2:3] / 2 * [-1, 1, 1, -1], boxes[..., 3:] / 2 * [-1, -1, 1, 1]
    return np.stack([x * cos - y * sin, x * sin + y * cos], -1) + boxes[..., None, :2]


def head(kind, form="raw", classes=3, points=17, step=3, angles=ANGLES):
    """The outputs of a model that is exactly right, in one of the forms that are exported."""
    random, rows = np.random.default_rng(0), {"yolov5": 3 * len(CELLS), "final": 30, "padded": 30}.get(form, len(CELLS))
    boxes = random.uniform([2, 2, 3, 3], [62, 62, 9, 9], (COUNT, rows, 4))
    scores = random.uniform(1e-5, 5e-4, (COUNT, rows, classes))
    boxes[:, :2], scores[:, :2] = IN_INPUT, np.eye(classes)[classes_of(classes)] * [[0.9], [0.7]]
    if kind == "pose":
        extras = keypoints(boxes / (SIDE if form == "normalized" else 1), points, step).reshape(COUNT, rows, -1)
    elif kind == "instances":
        extras = random.normal(size=(COUNT, rows, 4))
        extras[:, :2] = 5 * np.eye(4)[:2]
    else:
        extras = random.uniform(angles.min(), angles.max(), (COUNT, rows, 1))
        extras[:, :2, 0] = angles
    more = {"output1": prototypes()} if kind == "instances" else {}
    best = scores.max(2, keepdims=True)
    if form in ("final", "padded", "separate"):
        boxes, best = boxes if kind == "rotated" else corners(boxes), -np.sort(-best, axis=1)
        if form == "separate":
            name = {"pose": "keypoints", "instances": "weights", "rotated": "angles"}[kind]
            return {"boxes": boxes, "scores": best[..., 0], "classes": scores.argmax(2), name: extras} | more
        table = np.concatenate([boxes, best, scores.argmax(2)[..., None], extras], 2)
        table[:, 2:] *= form != "padded"
        return {"output0": table} | more
    scores = np.concatenate([best, scores / best], 2) if form == "yolov5" else scores
    table = np.concatenate([boxes / (SIDE if form == "normalized" else 1), scores, extras], 2)
    if form == "channels last":
        return {"output0": table} | {name: each.transpose(0, 2, 3, 1) for name, each in more.items()}
    return {"output0": table if form == "yolov5" else table.transpose(0, 2, 1)} | more


def truth(kind, points=17, angles=ANGLES):
    """Each object's keypoints or outline, in the picture's pixels."""
    if kind == "pose":
        found = keypoints(IN_INPUT, points, 2)
    elif kind == "rotated":
        found = quads(IN_INPUT, angles)
    else:
        halves = corners(IN_INPUT)
        halves[:, 0, 3], halves[:, 1, 1] = 32, 32
        found = halves[..., [0, 1, 2, 1, 2, 3, 0, 3]].reshape(COUNT, 2, 4, 2)
    return (found - (0, 16)) * TO_PICTURE


def yolo_labels(folder, kind, classes=3, points=17, step=3, angles=ANGLES):
    numbers = truth(kind, points, angles) / PICTURE
    if kind == "pose":
        numbers = np.concatenate([numbers, np.full((COUNT, 2, points, step - 2), 2)], 3)
    rows = np.dstack([classes_of(classes), *[TRUTH] * (kind == "pose"), numbers.reshape(COUNT, 2, -1)])
    folder.mkdir()
    for index, table in enumerate(rows):
        np.savetxt(folder / f"{index:03}.txt", table, "%g")
    return folder


def coco_document(kind):
    annotations = []
    for (n, place), index in np.ndenumerate(classes_of(3)):
        box, points = corners(TRUTH[n, place]) * np.tile(PICTURE, 2), truth(kind)[n, place]
        shape = {"segmentation": [points.ravel().tolist()]}
        if kind == "pose":
            shape = {"keypoints": np.column_stack([points, np.full(17, 2)]).ravel().tolist(), "num_keypoints": 17}
        annotations.append(
            {"id": len(annotations) + 1, "image_id": n, "category_id": int(index) + 1, "iscrowd": 0, "area": 300 + n}
            | {"bbox": [*box[:2], *(box[2:] - box[:2])], **shape}
        )
    return {
        "info": {},
        "images": [{"id": n, "file_name": f"{n:03}.png", "width": 128, "height": 64} for n in range(COUNT)],
        "categories": [{"id": n + 1, "name": f"kind {n}"} for n in range(3)],
        "annotations": annotations,
    }


def saved(path, document):
    path.write_text(json.dumps(document))
    return path


@pytest.fixture
def photos(tmp_path):
    return lookup.pictures(tmp_path / "images", COUNT, PICTURE)


def assert_right(result, kind):
    """The edges of a mask and of an outline are rounded differently, which small objects feel."""
    found = lookup.values(result)
    assert [task.kind for task in result.tasks] == [kind]
    assert found.pop("mask_map", 1) > 0.8 and found == pytest.approx(dict.fromkeys(found, 1))
    assert result.tasks[0].metric == MAIN[kind] and result.tasks[0].judged == 2 * COUNT


@pytest.mark.parametrize(
    ("form", "classes"), [*((form, 3) for form in FORMS), ("raw", 1), ("channels last", 1), ("final", 1)]
)
@pytest.mark.parametrize("kind", MAIN)
def test_each_form_is_found_unasked_and_read_onto_the_picture(tmp_path, photos, kind, form, classes):
    model = lookup.model(tmp_path / "m.onnx", **head(kind, form, classes))
    result = evaluate(model, photos, labels=yolo_labels(tmp_path / "labels", kind, classes))
    if kind == "instances":  # an outline's box is its hull, which is here a part of the model's box
        del result.metrics["map"]
    assert_right(result, kind)
    assert form in ("final", "padded", "separate") or f"of {classes} class" in result.tasks[0].description


@pytest.mark.parametrize("form", ["raw", "normalized", "final"])
@pytest.mark.parametrize(("points", "step"), [(1, 3), (3, 2), (4, 3), (6, 2), (21, 3)])
def test_any_number_of_keypoints_with_a_visibility_or_none(tmp_path, photos, form, points, step):
    model = lookup.model(tmp_path / "m.onnx", **head("pose", form, 2, points, step))
    result = evaluate(model, photos, labels=yolo_labels(tmp_path / "labels", "pose", 2, points, step))
    assert_right(result, "pose")
    assert f" {points} keypoint" in result.tasks[0].description


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("form", ["raw", "final"])
def test_angles_from_0_to_1_are_no_class(tmp_path, photos, form, classes):
    angles = np.linspace(0.2, 0.9, 2 * COUNT).reshape(COUNT, 2)
    model = lookup.model(tmp_path / "m.onnx", **head("rotated", form, classes, angles=angles))
    labels = yolo_labels(tmp_path / "labels", "rotated", classes, angles=angles)
    assert_right(evaluate(model, photos, labels=labels), "rotated")


@pytest.mark.parametrize("extras", [(1, 5, 80), (6, -1, 1), (2, 5, 80)], ids=["distance", "embedding", "two numbers"])
def test_other_columns_leave_a_plain_detector(tmp_path, photos, extras):
    count, low, high = extras
    more = np.random.default_rng(0).uniform(low, high, (COUNT, count, len(CELLS)))
    model = lookup.model(tmp_path / "m.onnx", out=np.hstack([head("rotated")["output0"][:, :7], more]))
    assert [task.kind for task in evaluate(model, photos, model).tasks] == ["detect"]


def ruined(kind, form="raw"):
    outputs = head(kind, form)
    extras = outputs["output0"][:, 7:] if form == "raw" else outputs["output0"][..., 6:]
    extras[...] = {"pose": 0, "instances": -extras, "rotated": extras + np.pi / 2}[kind]
    return outputs


@pytest.mark.parametrize("form", ["raw", "final"])
@pytest.mark.parametrize("kind", MAIN)
def test_ruined_extras_miss_the_gates_though_the_boxes_are_kept(tmp_path, photos, kind, form):
    want, got = head(kind, form), ruined(kind, form)
    good, bad = (lookup.model(tmp_path / f"{n}.onnx", **each) for n, each in enumerate((want, got)))
    assert_right(evaluate(good, photos, good, max_drop=0), kind)
    with pytest.raises(trtkit.GateError, match=f"{MAIN[kind]} is 0"):
        evaluate(bad, photos, good, max_drop=0.1)
    evaluator = prepared.evaluator({"images": np.zeros((COUNT, 3, SIDE, SIDE))}, [want], with_tasks=True)
    same, wrong = (prepared.outcome(evaluator, each) for each in (want, got))
    assert same.accuracy.agreement == 1 and wrong.accuracy.agreement < 1 and wrong.accuracy.collapsed
    assert form == "final" or (same.loss == pytest.approx(0) and wrong.loss > 0.3)


@pytest.mark.parametrize("kind", MAIN)
def test_a_model_of_nan_scores_nothing(tmp_path, photos, kind):
    outputs = head(kind)
    good = lookup.model(tmp_path / "good.onnx", **outputs)
    outputs["output0"][:, 7:] = np.nan
    result = evaluate(lookup.model(tmp_path / "bad.onnx", **outputs), photos, good)
    assert result.metrics[MAIN[kind]].value == 0 and '="nan' not in trtkit.evaluation_page(result)


@pytest.mark.parametrize(("kind", "drawn"), [("pose", "<circle"), ("instances", "image/png"), ("rotated", "<polygon")])
def test_cocos_json_has_each_kind_and_the_report_draws_it(tmp_path, photos, kind, drawn):
    good, bad = (lookup.model(tmp_path / f"{n}.onnx", **each) for n, each in enumerate((head(kind), ruined(kind))))
    labels = saved(tmp_path / "a.json", coco_document(kind))
    assert_right(evaluate(good, photos, labels=labels), kind)
    assert drawn in trtkit.evaluation_page(evaluate(bad, photos, good, labels=labels))


@pytest.mark.parametrize("kind", ["pose", "rotated"])
def test_a_score_may_end_each_line(tmp_path, photos, kind):
    model, labels = lookup.model(tmp_path / "m.onnx", **head(kind)), yolo_labels(tmp_path / "labels", kind)
    plain = lookup.values(evaluate(model, photos, labels=labels))
    for path in labels.iterdir():
        path.write_text(path.read_text().replace("\n", " 0.87\n"))
    assert lookup.values(evaluate(model, photos, labels=labels)) == plain


@pytest.mark.parametrize("kind", MAIN)
def test_a_line_that_has_lost_a_number_is_named(tmp_path, photos, kind):
    path = yolo_labels(tmp_path / "labels", kind) / "004.txt"
    np.savetxt(path, np.delete(np.loadtxt(path), 2, axis=1), "%g")
    with pytest.raises(trtkit.InputError, match=r"004.txt, line 1: cannot read"):
        evaluate(lookup.model(tmp_path / "m.onnx", **head(kind)), photos, labels=path.parent)


def test_labels_of_boxes_alone_score_the_boxes(tmp_path, photos):
    document = coco_document("pose")
    for each in document["annotations"]:
        del each["keypoints"]
    labels = saved(tmp_path / "a.json", document)
    for kind in ("pose", "instances"):
        result = evaluate(lookup.model(tmp_path / "m.onnx", **head(kind)), photos, labels=labels)
        assert lookup.values(result) == pytest.approx({"map": 1, "map50": 1}) and "20 boxes from" in result.labels
    with pytest.raises(trtkit.InputError, match="only upright"):
        evaluate(lookup.model(tmp_path / "m.onnx", **head("rotated")), photos, labels=labels)


def test_task_detect_scores_the_boxes_of_any_head(tmp_path, photos):
    model, labels = lookup.model(tmp_path / "m.onnx", **ruined("pose")), yolo_labels(tmp_path / "labels", "pose")
    assert lookup.values(evaluate(model, photos, labels=labels, tasks="detect")) == {"map": 1, "map50": 1}


@pytest.mark.parametrize(
    ("kind", "change", "cause"),
    [
        ("pose", {"keypoints": [1, 1, 2]}, "3 numbers for its keypoints"),
        ("pose", {"keypoints": "nose"}, "cannot be read"),
        ("instances", {"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "odd count"),
        ("instances", {"segmentation": {"size": [64, 128], "counts": [5, 5]}}, "do not fill"),
        ("instances", {"segmentation": {"size": [9, 9], "counts": [80, 1]}}, "do not fill"),
    ],
)
def test_a_bad_shape_is_named(tmp_path, photos, kind, change, cause):
    document = coco_document(kind)
    document["annotations"][3] |= change
    with pytest.raises(trtkit.InputError, match=rf"annotations\[3\].*{cause}"):
        evaluate(lookup.model(tmp_path / "m.onnx", **head(kind)), photos, labels=saved(tmp_path / "a.json", document))


def test_lines_with_other_keypoints_are_refused_and_the_yaml_sets_their_tolerances(tmp_path, photos):
    labels, outputs = yolo_labels(tmp_path / "labels", "pose", points=4), head("pose", points=4)
    with pytest.raises(trtkit.InputError, match=r"000.txt, line 1.*model's 17 keypoints"):
        evaluate(lookup.model(tmp_path / "m.onnx", **head("pose")), photos, labels=labels)
    outputs["output0"][:, 7::3] += 1
    model, settings = lookup.model(tmp_path / "m.onnx", **outputs), {"val": "images", "kpt_shape": [4, 3]}
    for sigmas, score in ((None, 1), ([0.01] * 4, 0)):
        result = evaluate(model, photos, labels=saved(tmp_path / "a.yaml", settings | {"kpt_oks_sigmas": sigmas}))
        assert result.metrics["keypoint_map"].value == score


def by_pycocotools(document, found, kind):
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = document
        coco.createIndex()
        scoring = COCOeval(coco, coco.loadRes(found), kind)
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return pytest.approx(scoring.stats[:2].tolist(), abs=1e-6)


def detections(table):
    for n, rows in enumerate(table):
        for row in rows[rows[:, 4] >= 0.001]:
            yield n, row, {"image_id": n, "category_id": int(row[5]) + 1, "score": row[4]}


def noisy(kind):
    """Final boxes in which each object is found twice, with scores that all differ."""
    outputs, random = head(kind, "final"), np.random.default_rng(0)
    table = outputs["output0"]
    table[:, 2:4] = table[:, :2]
    table[:, :4, 4] = -np.sort(-random.uniform(0.1, 0.9, (COUNT, 4)))
    table[:, :4, 6:] += random.normal(size=table[:, :4, 6:].shape) * random.uniform(0, 1, (COUNT, 4, 1))
    return outputs


def test_keypoint_map_is_pycocotools_own(tmp_path, photos):
    outputs, document = noisy("pose"), coco_document("pose")
    outputs["output0"][..., 8::3] = 0.9
    document["annotations"][0] |= {"iscrowd": 1}
    document["annotations"][3] |= {"keypoints": [0] * 51, "num_keypoints": 0}
    document["annotations"][4]["keypoints"][:15] = [0] * 15
    found = [
        each | {"keypoints": ((row[6:].reshape(17, 3) - (0, 16, 0)) * (*TO_PICTURE, 1)).ravel().tolist()}
        for _, row, each in detections(outputs["output0"])
    ]
    result = evaluate(lookup.model(tmp_path / "m.onnx", **outputs), photos, labels=saved(tmp_path / "a.json", document))
    figures = [result.metrics[name].value for name in ("keypoint_map", "keypoint_map50")]
    assert 0.2 < figures[0] < 0.9 and figures == by_pycocotools(document, found, "keypoints")


def test_mask_map_is_pycocotools_own(tmp_path, photos):
    outputs, document, found = noisy("instances"), coco_document("instances"), []
    outputs["output1"][:, 2:] *= 700
    for place, crowd in ((0, 1), (3, 0)):
        (encoded,) = rle.frPyObjects(document["annotations"][place]["segmentation"], 64, 128)
        document["annotations"][place] |= {"segmentation": encoded | {"counts": encoded["counts"].decode()}}
        document["annotations"][place] |= {"iscrowd": crowd}
    document["annotations"][6]["segmentation"] = {"size": [64, 128], "counts": [1300, *[12, 52] * 25, 5292]}
    for n, row, each in detections(outputs["output0"]):
        logits = cv2.resize(np.tensordot(row[6:], outputs["output1"][n], 1), (128, 128))[32:96]
        left, top, right, bottom = (np.float32(row[:4]) - (0, 16, 0, 16)) * 2
        x, y = np.arange(128), np.arange(64)[:, None]
        pixels = (logits > 0) & (x >= left) & (x < right) & (y >= top) & (y < bottom)
        found.append(each | {"segmentation": rle.encode(np.asfortranarray(pixels, np.uint8))})
    result = evaluate(lookup.model(tmp_path / "m.onnx", **outputs), photos, labels=saved(tmp_path / "a.json", document))
    figures = [result.metrics[name].value for name in ("mask_map", "mask_map50")]
    assert 0.1 < figures[0] < 0.8 and figures == by_pycocotools(document, found, "segm")


def test_the_rotated_overlap_is_opencvs():
    random = np.random.default_rng(0)
    boxes, angles = random.uniform(2, 9, (2, 300, 4)), random.uniform(-3, 3, (2, 300))
    angles[:, :20] = 0
    points = quads(boxes, angles)
    shared = np.array([cv2.intersectConvexConvex(*np.float32(pair))[0] for pair in points.transpose(1, 0, 2, 3)])
    first, second = (Boxes(hull(each), np.zeros(300), np.ones(300), None, each) for each in points)
    with np.errstate(all="ignore"):
        assert rotated_overlap(first, first) == pytest.approx(1)
        overlaps = rotated_overlap(first, second)
    assert overlaps == pytest.approx(shared / (boxes[..., 2:].prod(2).sum(0) - shared), abs=1e-4)


def test_boxes_that_cross_are_both_kept(tmp_path, photos):
    outputs = head("rotated", classes=1)
    outputs["output0"][:, :4, :2], outputs["output0"][:, 5, :2] = [[32], [32], [24], [4]], (np.pi / 4, -np.pi / 4)
    model = lookup.model(tmp_path / "m.onnx", **outputs)
    assert_right(evaluate(model, photos, model), "rotated")


UNDO = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}  # for each EXIF tag, Pillow's way from the view to the stored pixels


def as_stored(points, tag):
    """Find where points of the picture are stored, by turning a picture of their own coordinates."""
    x, y = (
        np.asarray(Image.fromarray(np.float32(each) + 0.5).transpose(UNDO[tag])) for each in np.mgrid[:64, :128][::-1]
    )
    origin = np.array([x[0, 0], y[0, 0]])
    return (points - origin) @ np.array([[x[0, 1], y[0, 1]] - origin, [x[1, 0], y[1, 0]] - origin]).T + 0.5


def turn_pictures(folder, tags):
    for n, tag in tags.items():
        exif = Image.Exif()
        exif[274] = tag
        Image.open(folder / f"{n:03}.png").transpose(UNDO[tag]).save(folder / f"{n:03}.png", exif=exif)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("kind", MAIN)
def test_labels_are_turned_with_their_pictures_if_their_sizes_say_so(tmp_path, photos, kind, stored):
    tags, document = dict(enumerate(UNDO)), coco_document(kind)
    turn_pictures(tmp_path / "images", tags)
    for each in document["annotations"] if stored else ():
        if tag := tags.get(each["image_id"]):
            box = hull(as_stored(np.reshape(each["bbox"], (2, 2)).cumsum(0), tag))
            each["bbox"] = [*box[:2], *(box[2:] - box[:2])]
            points = as_stored(truth(kind)[each["image_id"], 1 - each["id"] % 2], tag)
            each["segmentation"] = [points.ravel().tolist()]
            each["keypoints"] = np.pad(points, ((0, 0), (0, 1)), constant_values=2).ravel().tolist()
            document["images"][each["image_id"]] |= {"width": 64, "height": 128} if tag > 4 else {}
    model = lookup.model(tmp_path / "m.onnx", **head(kind))
    assert_right(evaluate(model, photos, labels=saved(tmp_path / "a.json", document)), kind)
    document["images"][-1] |= {"width": 64, "height": 128}
    with pytest.raises(trtkit.InputError, match=r"009.png.*64x128.*128x64, with no EXIF rotation"):
        evaluate(model, photos, labels=saved(tmp_path / "a.json", document))


def class_maps(tmp_path, offset=0, tags=None):
    """A model that is right about four quarters, with its masks."""
    quarters = np.arange(4, dtype=np.uint8).reshape(2, 2).repeat(32, 0).repeat(64, 1)
    (tmp_path / "masks").mkdir()
    for n in range(COUNT):
        mask = Image.fromarray(quarters + offset)
        (mask.transpose(UNDO[tags[n]]) if n in (tags or ()) else mask).save(tmp_path / f"masks/{n:03}.png")
    guess = np.tile(np.arange(4).reshape(2, 2).repeat(32, 0).repeat(32, 1), (COUNT, 1, 1))
    return np.eye(4)[guess].transpose(0, 3, 1, 2)


@pytest.mark.parametrize("stored", [False, True])
def test_masks_are_turned_with_their_pictures_if_their_sizes_say_so(tmp_path, photos, stored):
    tags = dict(enumerate(UNDO))
    turn_pictures(tmp_path / "images", tags)
    model = lookup.model(tmp_path / "m.onnx", out=class_maps(tmp_path, tags=tags if stored else None))
    assert evaluate(model, photos, labels=tmp_path / "masks").metrics["miou"].value == 1


@pytest.mark.parametrize("offset", [-1, 1])
def test_masks_whose_classes_are_off_by_one(tmp_path, photos, offset):
    scores = class_maps(tmp_path, offset=int(offset < 0))
    model = lookup.model(tmp_path / "m.onnx", out=np.pad(scores, ((0, 0), (int(offset > 0), 0), (0, 0), (0, 0))))
    result = evaluate(model, photos, labels=tmp_path / "masks")
    assert result.metrics["miou"].value == 1 and f"shifted by {offset:+}" in result.labels


def test_logits_are_enlarged_before_the_best_class_is_taken(tmp_path, photos):
    logits = np.random.default_rng(0).normal(size=(COUNT, 5, 16, 16)).astype(np.float32)
    (tmp_path / "masks").mkdir()
    for n, each in enumerate(logits):
        pixels = cv2.resize(each.transpose(1, 2, 0).copy(), (128, 128))[32:96].argmax(2)
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"masks/{n:03}.png")
    result = evaluate(lookup.model(tmp_path / "m.onnx", logits=logits), photos, labels=tmp_path / "masks")
    assert result.metrics["miou"].value == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", MAIN)
def test_each_kind_can_be_built_under_the_gates(tmp_path, photos, kind):
    model, check = lookup.model(tmp_path / "m.onnx", **head(kind)), trtkit.Check(max_drop=0.01, min_agreement=0.99)
    precision = trtkit.Precision(fp16=True)
    accuracy = trtkit.quantize(model, tmp_path / "q.onnx", precision=precision, data=photos, check=check).accuracy
    assert accuracy.metrics[MAIN[kind]].value == pytest.approx(1) and accuracy.agreement == 1


@pytest.mark.parametrize(
    ("name", "labels", "metric"), [("seg", "instances", "mask_map"), ("pose", "person_keypoints", "keypoint_map")]
)
def test_yolov8_on_cocos_own_json(shared, name, labels, metric):
    photos, labels = trtkit.ImageFolder(shared / "coco-json/val2017", samples=12), f"coco-json/{labels}_val2017.json"
    assert evaluate(shared / f"models/yolov8n-{name}.onnx", photos, labels=shared / labels).metrics[metric].value > 0.25


@pytest.mark.parametrize("form", ["raw", "final"])
@pytest.mark.parametrize(("points", "column"), [(17, 2), (68, 30)], ids=["a visibility", "one x among many"])
def test_keypoints_that_the_similarity_hardly_reads_are_held_too(tmp_path, photos, form, points, column):
    outputs = head("pose", form, points=points)
    good = lookup.model(tmp_path / "good.onnx", **outputs)
    (outputs["output0"][:, 7 + column] if form == "raw" else outputs["output0"][..., 6 + column])[...] = 0
    with pytest.raises(trtkit.GateError):
        evaluate(lookup.model(tmp_path / "bad.onnx", **outputs), photos, good, max_drop=0.01)


def test_an_error_in_the_prototypes_that_changes_no_mask_misses_no_gate(tmp_path, photos):
    labels, outputs = yolo_labels(tmp_path / "labels", "pose"), head("instances")
    good = lookup.model(tmp_path / "good.onnx", **outputs)
    outputs["output1"][:, 2:] *= -1
    other = lookup.model(tmp_path / "other.onnx", **outputs)
    assert evaluate(other, photos, good, max_drop=0.01, labels=labels).tasks[0].metric == "map"


@pytest.mark.parametrize("form", ["raw", "final"])
@pytest.mark.parametrize(("pixels", "passes"), [(0.02, True), (0.2, False)])
def test_the_default_gate_feels_keypoints_that_move_by_a_little(form, pixels, passes):
    outputs, feed = head("pose", form), {"images": np.zeros((COUNT, 3, SIDE, SIDE))}
    judge = prepared.evaluator(feed, [head("pose", form)], with_tasks=True)
    (outputs["output0"][:, 7::3] if form == "raw" else outputs["output0"][..., 6::3])[...] += pixels
    figures = prepared.outcome(judge, outputs).accuracy.tasks[0].stand_ins
    assert (figures["the change of the keypoints"] < Pose.default_drop) == passes
    assert figures["the change of the boxes"] == pytest.approx(0, abs=1e-9)


def test_the_gate_holds_the_boxes_beside_the_keypoints(tmp_path, photos):
    outputs = head("pose")
    good = lookup.model(tmp_path / "good.onnx", **outputs)
    outputs["output0"][:, 2] *= 1.08
    with pytest.raises(trtkit.GateError, match=r"\bmap") as caught:
        evaluate(lookup.model(tmp_path / "bad.onnx", **outputs), photos, good, max_drop=0.01)
    assert caught.value.result.metrics["keypoint_map"].value == pytest.approx(1)


@pytest.mark.parametrize("kind", ["pose", "instances"])
def test_labels_of_boxes_alone_excuse_no_ruined_extras(tmp_path, photos, kind):
    labels = yolo_labels(tmp_path / "labels", "pose")
    for path in labels.iterdir():
        np.savetxt(path, np.loadtxt(path)[:, :5], "%g")
    good, bad = (lookup.model(tmp_path / f"{n}.onnx", **each) for n, each in enumerate((head(kind), ruined(kind))))
    assert evaluate(good, photos, good, max_drop=0.01, labels=labels).missed is None
    with pytest.raises(trtkit.GateError):
        evaluate(bad, photos, good, max_drop=0.01, labels=labels)
