import shutil
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from tests.support import models
from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.record import read_record
from trtkit.execution.runnable import recorded_model
from trtkit.sources.resolve import resolve
from trtkit.spec.models import default_engine

client = pytest.importorskip("huggingface_hub")
errors = pytest.importorskip("huggingface_hub.errors")


class Hub:
    """Serves one folder as every repository, into a cache with the hub's layout of links."""

    def __init__(self, root):
        self.files, self.cache = root / "repository", root / "hub-cache"
        self.commit, self.failure, self.fetched = "a" * 40, None, []
        (self.files / "onnx").mkdir(parents=True)
        models.save(models.cnn(), self.files / "onnx/model.onnx")
        for name in ("config.json", "onnx/model_quantized.onnx", "pytorch_model.bin", "modeling.py"):
            (self.files / name).write_text("{}")

    def model_info(self, repository, revision, timeout):
        if self.failure:
            raise self.failure
        names = [file.relative_to(self.files).as_posix() for file in self.files.rglob("*") if file.is_file()]
        return SimpleNamespace(sha=revision or self.commit, siblings=[SimpleNamespace(rfilename=n) for n in names])

    def hf_hub_download(self, repository, file, revision):
        link, blob = self.cache / "snapshots" / revision / file, self.cache / "blobs" / str(len(self.fetched))
        self.fetched.append(file)
        for path in (link, blob):
            path.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(shutil.copy(self.files / file, blob))
        return str(link)

    def try_to_load_from_cache(self, repository, file, revision):
        path = self.cache / "snapshots" / self.commit / file
        return str(path) if path.exists() else None


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTKIT_CACHE_DIR", str(tmp_path / "cache"))
    served = Hub(tmp_path)
    for name in ("model_info", "hf_hub_download", "try_to_load_from_cache"):
        monkeypatch.setattr(client, name, getattr(served, name))
    return served


def test_only_the_float_graph_and_the_configuration_are_fetched_and_only_once(hub):
    assert resolve("hf://owner/net") == resolve(Path("hf://owner/net/"))
    assert hub.fetched == ["config.json", "onnx/model.onnx"]


def test_a_revision_and_a_file_can_be_named(hub):
    assert resolve("hf://owner/net@v2/onnx/model.onnx") == hub.cache / "snapshots/v2/onnx/model.onnx"
    with pytest.raises(InputError, match=r"has no file model.onnx. Did you mean onnx/model.onnx"):
        resolve("hf://owner/net/model.onnx")


def test_reuse_follows_the_revision_and_works_offline(workdir, hub, cli):
    def reused():
        result = cli("build", "hf://owner/net.v1", "--json").json["result"]
        assert result["engine"] == "net.v1.trt"
        return result["reused"]

    assert [reused(), reused()] == [False, True]
    models.save(models.cnn(gain=2.0), hub.files / "onnx/model.onnx")
    hub.commit = "b" * 40
    assert not reused()
    hub.failure = ConnectionError("no route")
    assert reused()


def test_what_another_program_downloaded_serves_offline(hub):
    paths = [hub.hf_hub_download("owner/net", file, hub.commit) for file in ("config.json", "onnx/model.onnx")]
    hub.failure = ConnectionError("no route")
    assert resolve("hf://owner/net") == Path(paths[1])


def test_external_data_is_fetched_and_the_record_finds_it(workdir, hub, cli):
    graph = hub.files / "onnx/model.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, location="weights.pb", size_threshold=0)
    cli.ok("build", "hf://owner/net")
    assert recorded_model(read_record("net.trt"), ()) is not None


def test_a_configuration_file_takes_a_hub_name(workdir, hub, cli):
    Path("project").mkdir()
    Path("project/trtkit.toml").write_text('[builds.net]\nmodel = "hf://owner/net"\n')
    cli.ok("build", "--config", "project/trtkit.toml")
    assert Path("project/net.trt").is_file()


def answer(kind, status):
    error = kind.__new__(kind)  # its arguments differ between releases
    error.response = SimpleNamespace(status_code=status)
    return error


@pytest.mark.parametrize(
    ("failure", "code", "message"),
    [
        (ConnectionError("no route"), 1, "Cannot download hf://owner/net, and it is not in the cache: no route"),
        (answer(errors.GatedRepoError, 403), 2, "is gated. Ask for access"),
        (answer(errors.RepositoryNotFoundError, 401), 2, "Check the name"),
        (answer(errors.RevisionNotFoundError, 404), 2, "has no revision"),
    ],
    ids=["unreachable", "gated", "absent", "revision"],
)
def test_a_model_that_cannot_be_had_is_a_clear_error(hub, failure, code, message):
    hub.failure = failure
    with pytest.raises(TrtkitError, match=message) as raised:
        resolve("hf://owner/net")
    assert raised.value.exit_code == code


@pytest.mark.parametrize("name", ["hf://net", "hf://owner/net/tree/main", "hf://../net"])
def test_a_malformed_name_is_refused(hub, name):
    with pytest.raises(InputError, match="should look like hf://OWNER/NAME"):
        resolve(name)


def test_each_graph_of_a_repository_has_its_own_engine():
    assert default_engine(Path("hf://owner/clip/onnx/text_model.onnx")) == Path("clip-text_model.trt")
