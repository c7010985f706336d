"""What the exports say of an engine's answers: parsers, labels and Ultralytics' header."""

import json
from pathlib import Path

import pytest

import trtkit
from tests.deployment.test_deepstream import keys_in
from tests.support.builds import IMAGES
from tests.support.squares import assert_found, detector, picture

pytestmark = pytest.mark.usefixtures("tensorrt")


def test_deepstream_parses_a_decoded_detector(cli):
    cli("build", detector(), "--decode", "--confidence", 0.4)
    trtkit.export("squares.trt", deepstream="ds/a.txt", triton="models", names=["a;b", "", "c\nd"])
    keys = keys_in("ds/a.txt")
    assert keys["output-blob-names"] == "num_dets;boxes;scores;classes" and "YoloV5" in keys["parse-bbox-func-name"]
    assert (keys["network-type"], keys["num-detected-classes"], keys["cluster-mode"]) == ("0", "3", "4")
    assert Path("ds", keys["labelfile-path"]).read_text() == "a,b\n?\nc d\n"
    assert Path("ds/a.txt").read_text().endswith("pre-cluster-threshold=0.4\n")
    assert "label_filename" not in Path("models/squares/config.pbtxt").read_text()
    assert "without --frame" in cli("export", "squares.trt", "--ultralytics", "a.engine").err


def test_a_classifier_gets_its_labels(cli):
    cli("build", "model.onnx", *IMAGES)
    trtkit.export("model.trt", deepstream="a.txt", triton="models", names=list("abcdefghij"))
    assert keys_in("a.txt")["network-type"] == "1" and Path("a.labels.txt").read_text() == "a;b;c;d;e;f;g;h;i;j\n"
    assert '[ 1, 10 ]\n  label_filename: "labels.txt"' in Path("models/model/config.pbtxt").read_text()
    assert Path("models/model/labels.txt").read_text().split() == list("abcdefghij")
    with pytest.raises(trtkit.InputError, match="has 10 classes"):
        trtkit.export("model.trt", triton="models", names=["a"])


@pytest.mark.parametrize(("named", "names"), [(True, ["[b]green", "blue"]), (False, "12")])
def test_ultralytics_header(named, names):
    trtkit.export(trtkit.build(detector(named=named)).engine, ultralytics="a.engine")
    content = Path("a.engine").read_bytes()
    end = 4 + int.from_bytes(content[:4], "little")
    assert {"task": "detect", "imgsz": [64, 64], "batch": 1, "stride": 32}.items() <= json.loads(content[4:end]).items()
    assert content[end:] == Path("squares.trt").read_bytes()
    picture()
    assert_found(trtkit.run("a.engine", "a.png").samples[0], names)
