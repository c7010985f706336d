import contextlib
import io
import json
import shutil

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import trtkit
from tests.evaluation import lookup, prepared
from tests.evaluation.lookup import SIDE, evaluate
from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.boxes.precision import AveragePrecision
from trtkit.evaluation.gates import missed

COUNT, CLASSES = 10, 3
CELLS = np.array([(x, y, step) for step in (8, 16, 32) for y in range(SIDE // step) for x in range(SIDE // step)])
# A wide picture, which the letterbox puts between rows 16 and 48. Each has two objects, as centres and sizes.
PICTURE = (128, 64)
TRUTH = np.array([[[0.2 + n / 100, 0.4, 0.2, 0.5], [0.7, 0.6, 0.3 - n / 100, 0.4]] for n in range(COUNT)])
TRUE_CLASSES = np.array([[n % CLASSES, (n + 1) % CLASSES] for n in range(COUNT)])
IN_INPUT = TRUTH * [64, 32, 64, 32] + [0, 16, 0, 0]


def corners(centres):
    return np.concatenate([centres[..., :2] - centres[..., 2:] / 2, centres[..., :2] + centres[..., 2:] / 2], -1)


def candidates(count, duplicates=True):
    """Boxes and scores: the objects, weaker copies that only NMS removes, and background all over the input."""
    random = np.random.default_rng(0)
    boxes = random.uniform([2, 2, 3, 3], [62, 62, 9, 9], (COUNT, count, 4))
    scores = random.uniform(0, 5e-4, (COUNT, count, CLASSES))
    boxes[:, :2], scores[:, :2] = IN_INPUT, np.eye(CLASSES)[TRUE_CLASSES] * np.linspace(0.5, 0.9, COUNT)[:, None, None]
    if duplicates:
        boxes[:, 2:4], scores[:, 2:4] = IN_INPUT + 0.1, scores[:, :2] * 0.95
    return boxes, scores


def with_objectness(boxes, scores):
    best = scores.max(2, keepdims=True)
    return np.concatenate([boxes, best, scores / best], 2)


def yolox():
    boxes, scores = candidates(len(CELLS))
    raw = np.concatenate([boxes[..., :2] / CELLS[:, 2:] - CELLS[:, :2], np.log(boxes[..., 2:] / CELLS[:, 2:])], 2)
    raw[:, 4:, :2] = np.random.default_rng(0).normal(0.5, 0.6, raw[:, 4:, :2].shape)
    return {"output": with_objectness(raw, scores)}


def final(rows=20):
    """Corners, score and class, and then rows of zeros."""
    table = np.zeros((COUNT, rows, 6))
    table[:, :2] = np.dstack([corners(IN_INPUT), np.full((COUNT, 2), 0.8), TRUE_CLASSES])
    return table


def detr(softmax):
    boxes, scores = candidates(100, duplicates=False)
    logits = np.log(np.maximum(scores, 1e-6))
    nothing = np.log(1 - scores.sum(2, keepdims=True))
    logits = np.concatenate([logits, nothing], 2) + 3 if softmax else logits - np.log(1 - scores)
    return {"logits": logits, "pred_boxes": boxes / SIDE}


def yolov8(extra=0):
    masks = np.random.default_rng(0).normal(size=(COUNT, len(CELLS), extra))
    return np.concatenate([*candidates(len(CELLS)), masks], 2).transpose(0, 2, 1)


FORMS = {
    "yolov5": lambda: {"output0": with_objectness(*candidates(3 * len(CELLS)))},
    "yolov8": lambda: {"output0": yolov8()},
    "yolov8 channels last": lambda: {"output0": yolov8().transpose(0, 2, 1)},
    "yolov8 with masks": lambda: {"output0": yolov8(32), "output1": np.ones((COUNT, 32, 16, 16))},
    "yolov8 from 0 to 1": lambda: {"output0": yolov8() / np.array([SIDE] * 4 + [1] * CLASSES)[:, None]},
    "yolox": yolox,
    "yolov10": lambda: {"output0": final()},
    "boxes and scores": lambda: {"boxes": corners(candidates(84)[0]), "scores": candidates(84)[1]},
    "efficient nms": lambda: {
        "num": np.full((COUNT, 1), 2),
        "boxes": final()[..., :4],
        "scores": final()[..., 4],
        "classes": final()[..., 5].astype(int),
    },
    "mmdeploy": lambda: {"dets": final()[..., :5], "labels": final()[..., 5].astype(int)},
    "detr": lambda: detr(softmax=True),
    "rt-detr": lambda: detr(softmax=False),
}


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "labels").mkdir()
    for index in range(COUNT):
        np.savetxt(tmp_path / f"labels/{index:03}.txt", np.column_stack([TRUE_CLASSES[index], TRUTH[index]]), "%g")
    return lookup.pictures(tmp_path / "images", COUNT, PICTURE)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_detector_is_found_unasked_and_read_onto_the_picture(tmp_path, photos, form):
    model = lookup.model(tmp_path / "m.onnx", **FORMS[form]())
    unlabelled = evaluate(model, photos, model)
    assert [(task.chosen, task.judged) for task in unlabelled.tasks] == [("detected", 20)]
    labelled = evaluate(model, photos, labels=tmp_path / "labels")
    assert lookup.values(labelled) == pytest.approx({"map": 1, "map50": 1})


@pytest.mark.parametrize("form", FORMS)
def test_agreement_holds_the_boxes_of_each_form_of_detector(form):
    """Three of the ten pictures get the boxes of the next, whose classes differ."""
    want = FORMS[form]()
    got = {name: array[[1, 2, 3, *range(3, COUNT)]] for name, array in want.items()}
    evaluator = prepared.evaluator({"images": np.zeros((COUNT, 3, SIDE, SIDE))}, [want], with_tasks=True)
    same, wrong = (prepared.outcome(evaluator, each).accuracy for each in (want, got))
    assert (same.agreement_kind, same.agreement, wrong.agreement) == ("boxes", 1, 0.7)
    assert max(output.decisions for output in wrong.outputs) == 2 * 2 * COUNT
    assert missed(same, trtkit.Check(min_agreement=0.9)) is None
    assert "0.7, under --min-agreement 0.9" in missed(wrong, trtkit.Check(min_agreement=0.9))


@pytest.mark.parametrize(
    "columns",
    [[6, 0, 1, 2, 3, 5, 4], [6, 0, 1, 2, 3, 4, 5], [6, 5, 4, 0, 1, 2, 3], [0, 1, 2, 3, 5, 4], [5, 4, 0, 1, 2, 3]],
    ids=["yolov7", "yolo-nas", "ssd", "class before score", "paddle"],
)
def test_agreement_holds_final_boxes_whose_number_varies(columns):
    """Three of the ten pictures lose one of their two boxes."""
    tables = np.dstack([final(2), np.zeros((COUNT, 2))])[..., columns]
    feed, want = {"images": np.zeros((1, 3, SIDE, SIDE))}, [{"out": table} for table in tables]
    evaluator = prepared.evaluator(feed, want, {"out": (-1, len(columns))}, with_tasks=True)
    accuracy = prepared.outcome(evaluator, *({"out": table[:1]} for table in tables[:3]), *want[3:]).accuracy
    assert (accuracy.agreement_kind, accuracy.agreement) == ("boxes", 34 / 37)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_detector_can_be_built_under_min_agreement(tmp_path, photos, form):
    model, check = lookup.model(tmp_path / "m.onnx", **FORMS[form]()), trtkit.Check(min_agreement=0.99)
    precision = trtkit.Precision(fp16=True)
    accuracy = trtkit.quantize(model, tmp_path / "q.onnx", precision=precision, data=photos, check=check).accuracy
    assert (accuracy.agreement_kind, accuracy.agreement) == ("boxes", 1)


def test_a_lost_class_costs_its_share_and_is_named_with_its_pictures(tmp_path, photos):
    broken = yolov8()
    broken[:, 4 + 2] = 0
    model, reference = (lookup.model(tmp_path / f"{n}.onnx", out=each) for n, each in enumerate((broken, yolov8())))
    result = evaluate(model, photos, reference, labels=tmp_path / "labels")
    figure = result.metrics["map"]
    assert (figure.value, figure.reference) == pytest.approx((2 / 3, 1))
    assert result.metrics["map_vs_reference"].value == pytest.approx(2 / 3)
    assert [(each.index, each.value, each.count) for each in result.worst_classes] == [(2, 0, 6)]
    assert {each.name for each in result.worst_samples} == {f"{n:03}.png" for n in range(COUNT) if n % 3}
    assert trtkit.evaluation_page(result).count("<rect") == 6 * (2 + 2 + 1)


def coco_json(path, ids, **changes):
    sized = np.concatenate([corners(TRUTH)[..., :2], TRUTH[..., 2:]], 2) * np.tile(PICTURE, 2)
    document = {
        "images": [{"id": 7 + n, "file_name": f"val/{n:03}.png", "width": 128, "height": 64} for n in range(COUNT)],
        "categories": [{"id": each, "name": f"kind {each}"} for each in reversed(ids)],
        "annotations": [
            {"image_id": 7 + n, "category_id": ids[kind], "bbox": box.tolist(), **changes}
            for n in range(COUNT)
            for kind, box in zip(TRUE_CLASSES[n], sized[n], strict=True)
        ],
    }
    path.write_text(json.dumps(document), "utf-8-sig")
    return path


@pytest.mark.parametrize("form", ["yolov8", "yolov10"])
@pytest.mark.parametrize("ids", [(0, 1, 2), (1, 2, 3), (104, 117, 900)])
def test_category_ids_become_the_models_classes(tmp_path, photos, form, ids):
    model = lookup.model(tmp_path / "m.onnx", **FORMS[form]())
    assert evaluate(model, photos, labels=coco_json(tmp_path / "a.json", ids)).metrics["map"].value == pytest.approx(1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"category_id": 9}, r"annotations\[0\].*category 9"),
        ({"image_id": 1}, "the image 1"),
        ({"bbox": [1, 1, -2, 2]}, "negative size"),
        ({"bbox": [1, 1]}, r"annotations\[0\].bbox"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, photos, changes, cause):
    model = lookup.model(tmp_path / "m.onnx", out=yolov8())
    with pytest.raises(trtkit.InputError, match=cause):
        evaluate(model, photos, labels=coco_json(tmp_path / "a.json", (1, 2, 3), **changes))


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: text.replace(" ", "\t"),
        lambda text: text.replace(" ", ", "),
        lambda text: text.replace(" ", ";").replace(".", ","),
        lambda text: "Boxes of one picture\nCLASS X_CENTER Y_CENTER WIDTH HEIGHT\n" + text,
        lambda text: text.replace("\n", " 0.9\n"),
    ],
)
def test_yolo_files_as_people_save_them(tmp_path, photos, rewrite):
    for path in list((tmp_path / "labels").iterdir()):
        text = rewrite(path.read_text())
        path.unlink()
        path.with_suffix(".TXT").write_bytes(text.encode())
    result = evaluate(lookup.model(tmp_path / "m.onnx", out=yolov8()), photos, labels=tmp_path / "labels")
    assert result.metrics["map"].value == pytest.approx(1) and result.tasks[0].judged == 20


@pytest.mark.parametrize(
    ("line", "cause"),
    [("3 .5 .5 .1 .1", "has the class 3"), ("0 .5 .5 .1", "cannot read"), ("0 40 30 20 20", "from 0 to 1")],
)
def test_a_bad_line_is_named(tmp_path, photos, line, cause):
    (tmp_path / "labels/004.txt").write_text(f"0 .5 .5 .1 .1\n{line}\n")
    with pytest.raises(trtkit.InputError, match=f"004.txt, line 2.*{cause}"):
        evaluate(lookup.model(tmp_path / "m.onnx", out=yolov8()), photos, labels=tmp_path / "labels")


def test_the_yaml_leads_to_the_labels_and_names_the_classes(tmp_path, photos, caplog):
    (tmp_path / "data.yaml").write_text("val: images\nnames: [cat, <dog>, '[red]']\n")
    (tmp_path / "labels/stray.txt").write_text("0 .5 .5 .1 .1\n")
    swapped = lookup.model(tmp_path / "m.onnx", out=yolov8()[:, [0, 1, 2, 3, 5, 6, 4]])
    result = evaluate(swapped, photos, labels=tmp_path / "data.yaml")
    assert {each.name for each in result.worst_classes} == {"cat", "<dog>", "[red]"}
    assert "no picture, which are left out: stray.txt" in caplog.text and "class order" in caplog.text
    assert "<dog>" not in trtkit.evaluation_page(result)


@pytest.mark.parametrize(("last", "rule"), [("toothbrush", "become COCO's category ids"), ("comb", "shifted by +1")])
def test_cocos_80_classes_suit_a_model_with_its_91_ids(tmp_path, photos, last, rule):
    outputs = detr(softmax=True)
    logits = np.full((COUNT, 100, 92), -12.0)
    logits[..., [1, 2, 3, 91]] = outputs["logits"]
    model = lookup.model(tmp_path / "m.onnx", **outputs | {"logits": logits})
    (tmp_path / "data.yaml").write_text(json.dumps({"val": "images", "names": ["person", *"x" * 78, last]}))
    result = evaluate(model, photos, labels=tmp_path / "data.yaml")
    assert result.metrics["map"].value == pytest.approx(1) and rule in result.labels


def random_pictures(count):
    random = np.random.default_rng(1)
    for _ in range(count):
        truth = random.uniform(0.1, 0.5, (random.integers(0, 6), 4))
        classes = random.integers(0, 4, len(truth))
        found = np.vstack([truth, truth, random.uniform(0.1, 0.5, (3, 4))])
        found += random.normal(0, 0.015, found.shape)
        guesses = np.concatenate([classes, classes, random.integers(0, 5, 3)])
        got = Boxes(corners(found), guesses, random.random(len(found)))
        yield got.best(0, 100), Boxes(corners(truth), classes, np.ones(len(truth)), random.random(len(truth)) < 0.15)


def by_pycocotools(pairs):
    def dataset(side):
        rows = [
            {"image_id": n, "category_id": int(kind), "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
            | {"area": 1, "iscrowd": int(side and pair[1].crowd[place])}
            for n, pair in enumerate(pairs)
            for place, (box, kind, score) in enumerate(
                zip(pair[side].corners, pair[side].classes, pair[side].scores, strict=True)
            )
        ]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": n} for n in range(len(pairs))],
            "categories": [{"id": n} for n in range(5)],
            "annotations": [row | {"id": n + 1} for n, row in enumerate(rows)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        scoring = COCOeval(dataset(1), dataset(0), "bbox")
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return {"map": scoring.stats[0], "map50": scoring.stats[1]}


def test_map_is_pycocotools_own_also_for_a_resample():
    pairs, metric = list(random_pictures(40)), AveragePrecision()
    total = metric.total([metric.measure(*pair) for pair in pairs])
    assert total(np.ones(40)) == pytest.approx(by_pycocotools(pairs), abs=1e-9)
    counts = np.random.default_rng(0).integers(0, 3, 40)
    repeated = [pair for pair, count in zip(pairs, counts, strict=True) for _ in range(count)]
    assert total(counts) == pytest.approx(by_pycocotools(repeated), abs=1e-9)


def test_yolox_nano_on_cocos_own_json(shared):
    photos = trtkit.ImageFolder(shared / "coco-json/val2017", trtkit.Preprocess("yolox"), samples=16)
    result = evaluate(shared / "models/yolox_nano.onnx", photos, labels=shared / "coco-json/instances_val2017.json")
    assert "raw YOLOX" in result.tasks[0].description and result.metrics["map"].value > 0.25


@pytest.mark.parametrize(("objects", "classes"), [(150, 3), (150, 1), (400, 1)])
def test_a_perfect_detector_of_a_crowded_picture_scores_1(tmp_path, objects, classes):
    boxes = np.array([(3 * (n % 20) + 2, 3 * (n // 20) + 2, 2, 2) for n in range(500)])
    kinds = np.arange(500) % classes
    scores = np.eye(classes)[kinds] * np.where(np.arange(500) < objects, 0.9, 1e-4)[:, None]
    model = lookup.model(tmp_path / "m.onnx", out=np.hstack([boxes, scores]).T[None])
    (tmp_path / "labels").mkdir()
    np.savetxt(tmp_path / "labels/000.txt", np.column_stack([kinds, boxes / SIDE])[:objects], "%g")
    result = evaluate(model, lookup.pictures(tmp_path / "images", 1), labels=tmp_path / "labels")
    assert result.metrics["map"].value == pytest.approx(1)


def test_a_candidates_second_class_counts_too(tmp_path, photos):
    outputs = yolov8()
    outputs[:, 4:, :4] += 0.05 * np.roll(outputs[:, 4:, :4], 1, axis=1)
    outputs[0, 4:, 0] = outputs[0, 4:, 2] = 0.4, 0.41, 0
    result = evaluate(lookup.model(tmp_path / "m.onnx", out=outputs), photos, labels=tmp_path / "labels")
    assert result.metrics["map"].value == pytest.approx(1)


@pytest.mark.parametrize(("factor", "kept", "collapsed"), [(1, 1, False), (0.4, 0.7, False), (0.2, 0, True)])
def test_scores_that_shrink_keep_the_map_and_lose_boxes(tmp_path, photos, factor, kept, collapsed):
    faint = yolov8() * np.array([1] * 4 + [factor] * CLASSES)[:, None]
    model, reference = (lookup.model(tmp_path / f"{n}.onnx", out=each) for n, each in enumerate((faint, yolov8())))
    result = evaluate(model, photos, reference)
    assert lookup.values(result) == pytest.approx({"map": 1, "map50": 1, "boxes_kept": kept})
    assert result.tasks[0].collapsed == collapsed


@pytest.mark.parametrize(("form", "offset"), [("yolov8", -1), ("yolov10", -1), ("yolov8", 1), ("yolov10", 1)])
def test_classes_that_are_all_off_by_one_are_shifted(tmp_path, photos, form, offset):
    table = FORMS[form]()["output0"]
    if offset < 0:
        for path in (tmp_path / "labels").iterdir():
            np.savetxt(path, np.loadtxt(path) + np.eye(5)[0], "%g")
    elif form == "yolov8":
        table = np.insert(table, 4, 0, axis=1)
    else:
        table[:, :2, 5] += 1
    result = evaluate(lookup.model(tmp_path / "m.onnx", out=table), photos, labels=tmp_path / "labels")
    assert result.metrics["map"].value == pytest.approx(1) and f"shifted by {offset:+}" in result.labels


def test_the_yaml_gives_no_picture_the_label_of_its_namesake_in_another_split(tmp_path, photos):
    (tmp_path / "labels").rename(tmp_path / "val")
    (tmp_path / "labels").mkdir()
    (tmp_path / "val").rename(tmp_path / "labels/val")
    (tmp_path / "data.yaml").write_text("val: images/val\n")
    lookup.pictures(tmp_path / "images/val", COUNT, PICTURE)
    model, labels = lookup.model(tmp_path / "m.onnx", out=yolov8()), tmp_path / "data.yaml"
    copied, others = lookup.pictures(tmp_path / "copy", COUNT, PICTURE), lookup.pictures(tmp_path / "images/new", COUNT)
    assert evaluate(model, copied, labels=labels).metrics["map"].value == pytest.approx(1)
    with pytest.raises(trtkit.InputError, match="leads to no labels"):
        evaluate(model, others, labels=labels)


def test_a_listed_picture_with_no_file_does_not_take_that_of_another_split(tmp_path, photos):
    shutil.move(tmp_path / "labels", tmp_path / "train")
    for split in ("train", "val"):
        shutil.copytree(tmp_path / "train", tmp_path / "set/labels" / split)
        lookup.pictures(tmp_path / "set/images" / split, COUNT, PICTURE)
    (tmp_path / "set/labels/val/003.txt").unlink()
    (tmp_path / "set/val.txt").write_text("".join(f"./images/val/{n:03}.png\n" for n in range(COUNT)))
    (tmp_path / "set/data.yaml").write_text("val: val.txt\n")
    model, listed = (
        lookup.model(tmp_path / "m.onnx", out=yolov8()),
        trtkit.ImageFolder(tmp_path / "set/val.txt", lookup.PLAIN),
    )
    assert evaluate(model, listed, labels=tmp_path / "set/data.yaml").tasks[0].judged == 2 * (COUNT - 1)
