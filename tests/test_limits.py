"""The limits of docs/limits.md that no other test reaches, and that no file is unpickled."""

import base64
import io
import itertools
import json
import os

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.data.arrays import feeds
from trtkit.runtime.inference.header import MAX_PREFIX


@pytest.fixture
def model(tmp_path):
    return models.save(models.cnn(), tmp_path / "model.onnx")


def test_json_that_nests_too_deeply(cli, model, tmp_path):
    (tmp_path / "deep.json").write_text("[" * 1_000_000)
    for arguments in (["profile"], ["quantize", model, "-o", tmp_path / "out.onnx", "--data"]):
        assert "deep.json nests its JSON too deeply" in cli.refusal(*arguments, tmp_path / "deep.json")


@pytest.mark.parametrize(
    ("inside", "message"),
    [(b" " * MAX_PREFIX, "claims 16,777,218 bytes"), (b'"a":' + b"[" * 600 + b"]" * 600, "nests over 32 deep")],
    ids=["long", "deep"],
)
def test_metadata_before_an_engine(cli, tmp_path, inside, message):
    metadata = b"{" + inside + b"}"
    (tmp_path / "a.engine").write_bytes(len(metadata).to_bytes(4, "little") + metadata + b"ftrt")
    assert message in cli.refusal("inspect", tmp_path / "a.engine")


def test_a_model_file_past_what_protobuf_reads(cli, model):
    os.truncate(model, 1 << 31)
    result = cli("quantize", model, "-o", model.with_name("out.onnx"))
    model.unlink()
    assert result.code == 2 and "over 2 GB" in result.err


@pytest.mark.parametrize(
    ("rows", "message"), [(1, "over 2,000 items"), (1 << 35, "over the limit of 64 GiB. Give fewer samples")]
)
def test_data_that_never_ends(tmp_path, monkeypatch, rows, message):
    assert feeds.MAX_FEEDS == 200_000  # as the docs say. Reaching it takes too long
    monkeypatch.setattr(feeds, "MAX_FEEDS", 2_000)
    model = models.save(models.model("(float[N, 1] x) => (float[N, 1] y) { y = Relu (x) }"), tmp_path / "relu.onnx")
    batch = np.broadcast_to(np.float32(1), (rows, 1))  # takes no memory
    with pytest.raises(trtkit.InputError, match=message):
        trtkit.quantize(
            model, tmp_path / "out.onnx", precision=trtkit.Precision(fp16=True), data=itertools.repeat(batch)
        )


class MakesAFolder:
    """When it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".json"])
def test_nothing_is_unpickled(cli, model, tmp_path, suffix):
    array, content = np.array([MakesAFolder(tmp_path / "ran")]), io.BytesIO()
    (np.savez if suffix == ".npz" else np.save)(content, array)
    polygraphy = json.dumps([{"input": {"array": base64.b64encode(content.getvalue()).decode()}}])
    data = tmp_path / f"data{suffix}"
    data.write_bytes(polygraphy.encode() if suffix == ".json" else content.getvalue())
    assert cli("quantize", model, "-o", tmp_path / "out.onnx", "--data", data).code == 2
    assert not (tmp_path / "ran").exists()
