import json
import unicodedata

import numpy as np
import pytest
from PIL import Image

import trtkit
from tests.evaluation import lookup
from tests.evaluation.lookup import evaluate
from trtkit.evaluation.labels.matching import SampleFiles

NAMES = [f"photo {letter}.png" for letter in "abcdefghij"]
TRUE = [0, 1, 2, 0, 1, 2, 0, 1, 2, 0]
GUESSED = [*TRUE[:8], 1, 1]  # 8 are right


@pytest.fixture
def top1(tmp_path):
    """Scores the guesses against the labels that a text or a path holds."""
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores(GUESSED, 3))
    photos = lookup.pictures(tmp_path / "images", NAMES)

    def score(labels, encoding="utf-8"):
        if isinstance(labels, str):
            (tmp_path / "labels.csv").write_bytes(labels.encode(encoding))
            labels = tmp_path / "labels.csv"
        return evaluate(model, photos, labels=labels).metrics["top1"].value

    return score


def table(row="{name},{number}", head="", end="\n"):
    rows = (
        row.format(name=name, upper=name.upper(), stem=name[:-4], number=n, word=("Ant", "bee", "Élan")[n], place=place)
        for place, (name, n) in enumerate(zip(NAMES, TRUE, strict=True))
    )
    return head + end.join(rows) + end


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table("{name};{number}", "File;Class\r\n", "\r\n"),
        table("{name}\t{number}.0", "\ufeff"),
        table("{name} {number}"),
        table("{name},{number}.00E+00"),
        table('"{upper}", {number}', "Labels of March\n\nFILE,LABEL\n", "\n,\n\n"),
        table("{number}|{stem}"),
        table("{place},{name},{number}", ",path,label\n"),
        table("C:\\data\\images\\{name},{word}"),
        table("{name},{word},{number}", "file,class name,class id\n"),
    ],
)
def test_a_table_as_people_save_it(top1, text):
    assert top1(text) == 0.8


def test_a_table_in_utf_16(top1):
    assert top1(table("{name}\t{word}"), "utf-16") == 0.8


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (table().replace("c.png,2", "c.png,3"), "line 3 has the class 3. The model's are 0 to 2"),
        (table().replace("c.png,2", "c.png,two"), "line 3: the class 'two'"),
        (table().replace("c.png,2", "c.png"), "line 3: 'photo c.png' needs"),
        (table() + "photo a.png,1\n", "lines 1 and 11"),
        (table("{name},{number},{place}"), "unclear which column"),
        (table("other {name},{number}"), "No line"),
        ("", "No line"),
    ],
)
def test_a_bad_table_is_explained(top1, text, cause):
    with pytest.raises(trtkit.InputError, match=cause):
        top1(text)


def test_labels_and_pictures_with_no_partner_are_named(top1, caplog):
    assert top1(table().replace("photo j", "photo z")) == pytest.approx(8 / 9)
    assert "no picture, which are left out: photo z.png" in caplog.text and "no label for photo j.png" in caplog.text


@pytest.mark.parametrize("array", [TRUE, np.float32(TRUE)[:, None], np.eye(3)[TRUE]])
def test_an_array_of_classes(top1, tmp_path, array):
    np.save(tmp_path / "y.npy", array)
    assert top1(tmp_path / "y.npy") == 0.8


def test_an_array_of_another_length_is_refused(top1, tmp_path):
    np.save(tmp_path / "y.npy", TRUE[:-1])
    with pytest.raises(trtkit.InputError, match="is 9, and there are 10 samples"):
        top1(tmp_path / "y.npy")


def test_labels_follow_their_samples_through_a_draw_and_a_padded_batch(tmp_path):
    np.save(tmp_path / "y.npy", np.arange(10))
    np.save(tmp_path / "x.npy", np.arange(10, dtype=np.float32)[:, None, None, None] * np.ones((3, 64, 64), np.float32))
    model = lookup.model(tmp_path / "m.onnx", batch=4, logits=lookup.scores(np.arange(10)))
    photos = lookup.pictures(tmp_path / "images", 10)
    drawn = trtkit.ImageFolder(photos.path, photos.preprocess, samples=5, seed=3)
    for data, count in ((trtkit.DataFiles(tmp_path / "x.npy"), 10), (drawn, 5)):
        result = evaluate(model, data, labels=tmp_path / "y.npy")
        assert (result.metrics["top1"].value, result.tasks[0].judged) == (1, count)


def test_subfolders_are_the_classes_in_sorted_order(tmp_path):
    photos = lookup.pictures(tmp_path / "images", ["cat/1.png", "ant/1.png", "cat/2.png", "cat/more/1.png"])
    (tmp_path / "images/bee").mkdir()
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores([2, 0, 2, 1], 3))
    result = evaluate(model, photos, labels=photos.path)
    assert result.metrics["top1"].value == 0.75
    assert [(each.name, each.answers) for each in result.worst_samples] == [
        ("cat/more/1.png", {"label": "cat", "model": "bee"})
    ]


def test_class_names_get_one_order_from_every_source(tmp_path):
    names = ["Normal", "covid", "fracture", "édème"]
    files = [f"{unicodedata.normalize('NFD', name)}/{index}.png" for name in names for index in range(3)]
    photos = lookup.pictures(tmp_path / "images", files)
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores(np.repeat(range(4), 3), 4))
    rows = [(f"{name}/{index}.png", name if index else name.swapcase()) for name in names for index in range(3)]
    (tmp_path / "y.csv").write_text("".join(f"{file},{name}\n" for file, name in rows), "utf-8")
    records = [{"file_name": file, "label": name} for file, name in rows]
    (tmp_path / "y.jsonl").write_text("\n".join(map(json.dumps, records)))
    (tmp_path / "y.json").write_text(json.dumps(records, indent=2))
    for labels in ("images", "y.csv", "y.jsonl", "y.json"):
        assert evaluate(model, photos, labels=tmp_path / labels).metrics["top1"].value == 1


@pytest.mark.parametrize(
    ("samples", "labels", "expected"),
    [
        (["images/val/1.png", "images/val/2.png"], ["labels/val/1.txt", "labels/train/2.txt"], {0: 0}),
        (["valid/images/1.png"], ["train/labels/1.txt", "valid/labels/1.txt"], {0: 1}),
        (["cat/1.png", "dog/1.png", "dog/2.png"], ["cat/1.png", "dog/1.png", "cat/2.png"], {0: 0, 1: 1}),
        (["day/1.png", "day/2.png"], ["day/1.png", "night/2.png", "dusk/2.png"], {0: 0}),
        (["new/1.png", "new/2.png"], ["C:\\old\\1.png", "C:\\older\\2.PNG"], {0: 0, 1: 1}),
        (["val/1.png", "val/2.png"], ["val2017/1.png", "2.png"], {0: 0, 1: 1}),
    ],
)
def test_a_label_belongs_only_to_its_own_picture(tmp_path, samples, labels, expected):
    assert SampleFiles(samples, tmp_path).match(labels, tmp_path) == expected


def test_the_labels_of_another_split_are_refused(tmp_path):
    with pytest.raises(trtkit.InputError, match=r"it has train/1\.png, and they are val/1\.png"):
        SampleFiles(["val/1.png"], tmp_path).match(["train/1.png"], tmp_path)


@pytest.mark.parametrize(
    ("labels", "answers", "classes", "expected", "rule"),
    [
        ([65] * 20, [66] * 19 + [3], 1001, 0.95, "each plus 1"),
        ([65] * 20, [65] * 19 + [66], 1001, 0.95, None),
        ([0, 1, 2, 5] * 5, [1, 2, 3, 6] * 5, 10, 1, "each plus 1"),
        ([1, 2, 3, 6] * 5, [0, 1, 2, 5] * 5, 10, 1, "count from 1"),
        ([1, 2, 3, 3], [0, 1, 2, 0], 3, 0.75, "count from 1"),
        ([0] * 20, [1] * 20, 2, 0, None),
        ([4] * 20, [5] * 20, 10, 0, None),
        ([0, 1, 2, 3] * 5, [1, 2, 3, 3] * 5, 4, 0.25, None),
    ],
)
def test_classes_that_are_all_off_by_one(tmp_path, labels, answers, classes, expected, rule):
    np.save(tmp_path / "y.npy", labels)
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores(answers, classes))
    result = evaluate(model, lookup.pictures(tmp_path / "images", len(labels)), labels=tmp_path / "y.npy")
    assert result.metrics["top1"].value == expected
    assert rule in result.labels if rule else result.labels.endswith("y.npy")


def test_subfolders_follow_a_background_class(tmp_path, caplog):
    photos = lookup.pictures(tmp_path / "images", [f"{name}/{index:02}.png" for name in "abc" for index in range(16)])
    model = lookup.model(tmp_path / "m.onnx", logits=lookup.scores([*np.repeat([1, 2, 3], 16)[:-1], 2], 4))
    result = evaluate(model, photos, labels=photos.path)
    assert [each.answers for each in result.worst_samples] == [{"label": "c", "model": "b"}] and not caplog.text


FOUND = np.array([[1, 0, 1], [1, 0, 0], [0, 1, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("head", "cells", "tasks"),
    [
        ("", ["Edema|Mass", "edema", "Mass|Lung nodule", "No Finding"], ()),
        ("file,tags", ['"Edema, Mass"', "Edema", '"Lung nodule, Mass"', ""], "multilabel"),
        ("", ["edema mass", "edema", "lung mass", "none"], "multilabel"),
        ("", ["\"['Edema', 'Mass']\"", "['Edema']", "\"['Lung', 'Mass']\"", "[]"], ()),
        ("", ["0 2", "0", "1 2", ""], "multilabel"),
        ("", ['"2,0"', "0", '"1,2"', ""], "multilabel"),
        ("", ['"[1, 0, 1]"', '"[1, 0, 0]"', '"[0, 1, 1]"', '"[0, 0, 0]"'], ()),
        ("file,age,Mass,Edema,Lung", ["40,1,0,1", "51,1.0,,0", "62,0,1,1", "73,0,0,0"], ()),
        ("", ["Edema\n000.png,Mass", "Edema", "Lung\n002.png,Mass", ""], "multilabel"),
        (None, FOUND, ()),
    ],
)
def test_findings_as_people_list_them(tmp_path, head, cells, tasks):
    labels = tmp_path / ("y.npy" if head is None else "y.csv")
    if head is None:
        np.save(labels, cells)
    else:
        labels.write_text("\n".join([head, *(f"00{index}.png,{cell}" for index, cell in enumerate(cells))]))
    model = lookup.model(tmp_path / "m.onnx", findings=0.1 + 0.8 * FOUND)
    assert evaluate(model, lookup.pictures(tmp_path / "images", 4), labels=labels, tasks=tasks).metrics["f1"].value == 1


@pytest.fixture
def spearman(tmp_path):
    model = lookup.model(tmp_path / "m.onnx", age=np.arange(4.0)[:, None])
    photos = lookup.pictures(tmp_path / "images", 4)

    def score(cells):
        (tmp_path / "y.csv").write_text("".join(f"00{index}.png;{cell}\n" for index, cell in enumerate(cells.split())))
        return evaluate(model, photos, labels=tmp_path / "y.csv").metrics["spearman"].value

    return score


@pytest.mark.parametrize("cells", ["7 30 21 64", "-0,5 2,500 1 1E1", "9% 30% 21% 100%", "1.5 1,200.5 900 2,000.0"])
def test_scores_as_people_write_them(spearman, cells):
    assert spearman(cells) == pytest.approx(0.8)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [("1 2,500 3 900", "line 2: '2,500' can be read in two ways"), ("1.5 2 high 3", "line 3: 'high' is no number")],
)
def test_a_doubtful_score_is_explained(spearman, cells, cause):
    with pytest.raises(trtkit.InputError, match=cause):
        spearman(cells)


def test_masks_are_laid_over_the_picture_and_255_is_left_out(tmp_path):
    photos = lookup.pictures(tmp_path / "images", 2, (128, 64))
    truth = np.zeros((64, 128), np.uint8)
    truth[:, 64:], truth[:, :16] = 1, 255
    (tmp_path / "masks").mkdir()
    for name in ("000_mask.png", "001.PNG"):
        Image.fromarray(truth).save(tmp_path / "masks" / name)
    guess = np.full((2, 64, 64), 3)  # which is wrong, but only in the letterbox's padding
    guess[:, 16:48, :40], guess[:, 16:48, 40:] = 0, 1
    model = lookup.model(tmp_path / "m.onnx", out=np.eye(4)[guess].transpose(0, 3, 1, 2))
    result = evaluate(model, photos, labels=tmp_path / "masks")
    assert result.metrics["miou"].value == pytest.approx((24 / 32 + 24 / 32) / 2)
    assert "data:image/png" in trtkit.evaluation_page(result)
    Image.fromarray(truth // 60).save(tmp_path / "masks/001.PNG")
    with pytest.raises(trtkit.InputError, match=r"001\.PNG has the class 4"):
        evaluate(model, photos, labels=tmp_path / "masks")
