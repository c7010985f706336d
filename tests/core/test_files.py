import os
import stat
from pathlib import Path

import onnx
import pytest

from tests.support import models
from trtkit import InputError, TrtkitError
from trtkit.core import files
from trtkit.core.names import split_name
from trtkit.graph.load import load_model
from trtkit.graph.save import save_model


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("store").mkdir()


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444, None])
def test_a_link_is_written_through_and_the_mode_is_kept(mode):
    target = Path("store/v1")
    if mode:
        target.write_text("old")
        target.chmod(mode)
    Path("middle").symlink_to(target)
    Path("current").symlink_to("middle")
    files.write("current", "new")
    assert (Path("current").is_symlink(), target.read_text(), list(Path("store").iterdir())) == (True, "new", [target])
    assert mode in (None, stat.S_IMODE(target.stat().st_mode))


def test_a_link_to_a_pipe_or_to_itself_is_refused():
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    Path("loop").symlink_to("loop")
    for path in ("link", "loop"):
        with pytest.raises(InputError, match=f"Cannot write {path}"):
            files.require_outputs([path], [])
        with pytest.raises(TrtkitError, match=f"Cannot write {path}"):
            files.write(path, "new")
    assert Path("pipe").is_fifo()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_another_name_of_an_input_is_refused(link):
    Path("input").write_text("mine")
    link("input", "output")
    with pytest.raises(InputError, match="already an input"):
        files.require_outputs(["output"], ["input"])


def test_a_model_saved_through_a_link_opens_by_both_names():
    onnx.save(models.cnn(), "net.onnx", save_as_external_data=True, location="net.onnx.data")
    before = Path("net.onnx.data").read_bytes()
    Path("current.onnx").symlink_to("store/net.onnx")
    for _ in range(2):
        save_model(load_model("net.onnx"), "current.onnx")
    assert sorted(path.name for path in Path("store").iterdir()) == ["net.onnx", "net.onnx.2.data"]
    assert Path("net.onnx.data").read_bytes() == before
    for path in ("current.onnx", "store/net.onnx"):
        weight = load_model(path).graph.initializers["w1"].const_value.numpy()
        assert weight == pytest.approx(models.weight(32, 32, 3, 3))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("y", r"C:\out\y.npy"),
        ("input:0", "d:/out/y.npy"),
        ("y", r"\\?\C:\y.npy"),
        ("y", r"\\server\share\y.npy"),
        ("y", "/out/y.npy"),
        ("input:0", "/out/y.npy"),
        ("a:b", "y.npy"),
    ],
)
def test_a_name_is_split_from_its_path(name, value):
    assert split_name(f"{name}:{value}") == (name, value)
