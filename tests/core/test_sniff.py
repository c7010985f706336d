import io
import pickle
import zipfile

import pytest

from tests.support import models
from trtkit.core import sniff
from trtkit.core.errors import InputError
from trtkit.graph.load import load_model


def archive(member):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(member, "x")
    return buffer.getvalue()


def prefixed(length):
    return length.to_bytes(4, "little") + b"{" + b" " * (length - 2) + b"}ftrt\0\0"


NOT_MODELS = [
    (b"", "empty", "is empty"),
    (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "lfs", "git lfs pull"),
    (b"\n\n<!DOCTYPE html><html>", "html", "web page"),
    (archive("model/data.pkl"), "torch", "torch.onnx.export"),
    (pickle.dumps({"a": 1}), "torch", "torch.onnx.export"),
    (archive("model.onnx"), "zip", "Unpack"),
    (archive("x.npy"), "numpy", "--data"),
    (b'\x08\0\0\0\0\0\0\0{"a": 1}', "safetensors", "no graph"),
    (b"ptrt\0\0\0\0", "engine", "TensorRT engine"),
    (b"vtrt\0\0\0\0", "engine", "TensorRT engine"),
    (prefixed(8), "engine", "TensorRT engine"),
    (prefixed(70_000), "engine", "TensorRT engine"),
    (b"\xef\xbb\xbfTRT-8600-EntropyCalibration2\r\n", "cache", "--calib-cache"),
    (' [{"count": 1}]'.encode("utf-16"), "json", "JSON"),
    (b"some notes", "text", "text file"),
    (bytes(range(256)), "unknown", "not an ONNX model"),
]


@pytest.mark.parametrize(("content", "kind", "advice"), NOT_MODELS, ids=[row[1] for row in NOT_MODELS])
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, kind, advice):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    assert sniff.kind(path) == kind
    with pytest.raises(InputError, match=advice):
        load_model(path)


def test_models_are_known_under_any_name(tmp_path):
    assert sniff.kind(models.save(models.cnn(), tmp_path / "model.trt")) == "onnx"
    (tmp_path / "net").write_text('# A comment\nname: "net"\nlayer {\n  type: "Input"\n}')
    assert sniff.kind(tmp_path / "net") == "caffe"
    assert sniff.kind(tmp_path) == "folder"
    with pytest.raises(InputError, match="Cannot read"):
        sniff.kind(tmp_path / "missing")
