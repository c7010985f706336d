import shlex
from pathlib import Path

import numpy as np
import pytest

import trtkit
from tests.support import models
from trtkit.commands.build import command, requested_builds

TWO = """
[defaults]
model = "m.onnx"
fp16 = true
images = "pictures"
preprocess = "imagenet"
shape = ["a:1x3", "b:1x8"]

[builds.half]

[builds.small]
int8 = true
shape = "a:2x3"
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def config(text, name="trtkit.toml"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(text.encode() if isinstance(text, str) else text)

    return config


def asked(line):
    """The specs that a command line asks for."""
    specs = requested_builds(command.make_context("build", shlex.split(line)))
    return list(specs.values()) if isinstance(specs, dict) else [specs]


def test_builds_share_the_defaults(write):
    write(TWO)
    common = "m.onnx --fp16 --images pictures --preprocess imagenet"
    assert asked("--config") == [
        *asked(f"{common} -o half.trt --shape a:1x3 --shape b:1x8"),
        *asked(f"{common} -o small.trt --shape a:2x3 --int8"),
    ]


@pytest.mark.parametrize(
    ("keys", "flags"),
    [
        ('workspace = "2G"\ntf32 = false\nforce = true', "--workspace 2G --no-tf32 --force"),
        ("workspace = 512\noptimization_level = 0", "--workspace 512M --optimization-level 0"),
        ("target-gpu = [8.9, 12.0]", "--target-gpu 8.9 --target-gpu 12.0"),
        ("shape = {a = [1, 3], 'b:0' = '1..2..4'}", "--shape a:1,3 --shape b:0:1..2..4"),
        ("int8 = true\ntensor-range = {x = 6.5}", "--int8 --tensor-range x:6.5"),
        ("layer-precision = {'/head/*' = 'fp16'}", "--layer-precision /head/*:fp16"),
        ("range = {x = [0, 9]}\nseed = 0", "--range x:0,9"),
        ("images = 'p'\nmean = [0.5, 0.4, 0.3]\nstd = 0.25\nbgr = true", "--images p --mean .5,.4,.3 --std .25 --bgr"),
        ("backend = ' rtx '\nfp16 = false\ngate = false\nplugin = []", "--backend rtx --no-fp16 --no-gate"),
    ],
)
def test_a_key_means_what_its_flag_does(write, keys, flags):
    write(f"[builds.a]\nmodel = 'm.onnx'\n{keys}")
    assert asked("--config") == asked(f"m.onnx -o a.trt {flags}")


def test_flags_override_the_file(write):
    write(TWO)
    assert asked("--config --only sm* --bf16 --data x.npy --shapes=a:9x3 --saveEngine=e.trt") == asked(
        "m.onnx --int8 --bf16 --data x.npy --shape a:9x3 -o e.trt"
    )


def test_paths_in_the_file_are_relative_to_it_and_flags_are_not(write, tmp_path):
    write(f"[builds.a]\nmodel = 'm.onnx'\nimages = '../p'\nplugin = ['a.so', '{tmp_path}/b.so']", "dé r/c.toml")
    (call,) = asked("--config 'dé r/c.toml' --save-onnx s.onnx")
    assert (call.model, call.output, call.save_onnx) == (
        Path("dé r/m.onnx"),
        Path("dé r/a.trt"),
        Path("s.onnx"),
    )
    assert call.data.path == Path("dé r/../p")
    assert call.options.plugins == (Path("dé r/a.so"), tmp_path / "b.so")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_reads_the_same(write, encoding):
    write(TWO)
    write(TWO.replace("\n", " \r\n ").encode(encoding), "windows.toml")
    assert asked("--config windows.toml") == asked("--config")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no builds"),
        ("[builds.a", "not valid TOML"),
        ('[builds.a]\nmodel = "C:\\Users\\m.onnx"', "single quotes"),
        ("a = " + "[" * 5000, "nests too deeply"),
        ("version = 2\nnew = 1", "Upgrade trtkit"),
        ("version = '1'", "version = 1"),
        ("[build.a]", "Did you mean builds?"),
        ("fp16 = true", "under [defaults]"),
        ("[builds]\nmodel = 'm.onnx'", "[builds.NAME]"),
        ("[builds.'../up']", "file name"),
        ("[builds.a]", "[builds.a]: There is no model"),
        ("[defaults]\nmax-eror = 1\n[builds.a]", "[defaults]: Unknown key 'max-eror'. Did you mean max-error"),
        ("[builds.a]\nfp16 = 'false'", "true or false"),
        ("[builds.a]\nsamples = 1.5", "'samples' has a bad value"),
        ("[builds.a]\nmodel = true", "text or a number"),
        ("[builds.a]\nmodel = ''", "leave it out"),
        ("[builds.a]\nmethod = 'kl'", "entropy"),
        ("[builds.a]\nmax-error = 1\nmax_error = 2", "given twice"),
        ("[builds.a]\nmodel = 'm'\nmin-agreement = 95", "[builds.a]: --min-agreement must be from 0 to 1"),
        ("[defaults]\nmodel = 'm'\noutput = 'e'\n[builds.a]\n[builds.b]", "'a' and 'b' would both write e"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_explained(write, cli, text, message):
    write(text)
    shown = cli("build", "--config")
    assert shown.code == 2
    assert message in shown.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Give a MODEL"),
        ("m.onnx --only a", "Add --config"),
        ("--config missing.toml", "Cannot read missing.toml"),
        ("--config --only smal", "Did you mean small"),
        ("--config -o one.trt", "pick one with --only"),
    ],
)
def test_bad_usage_is_explained(write, cli, line, message):
    write(TWO)
    shown = cli("build", *line.split())
    assert shown.code == 2
    assert message in shown.err


@pytest.fixture
def project(write):
    models.save(models.cnn(1), "m.onnx")
    np.save("x.npy", models.normal(4, 3, 16, 16))
    write(
        "[defaults]\nmodel = 'm.onnx'\ndata = 'x.npy'\noptimization-level = 0\nbackend = 'rtx'\n"
        "[builds.strict]\nbf16 = true\nmax-error = 1e-12\n[builds.half]\nfp16 = true\nmax-error = 0.05"
    )


def test_a_missed_gate_does_not_stop_the_other_builds(project, cli):
    shown = cli("build", "--config")
    assert shown.code == 3
    assert "Error: Build 'strict': " in shown.err
    assert "[half]" in shown.out
    again = cli("build", "--config", "--json").json
    assert (again["exit_code"], list(again["result"]), again["result"]["half"]["reused"]) == (3, ["half"], True)


def test_the_public_function(project):
    results = trtkit.build_config(only=["half"], overrides={"output": Path("out/e.trt"), "workspace": "64M"})
    assert list(results) == ["half"]
    assert trtkit.inspect("out/e.trt").record.settings["options"]["workspace"] == 64 << 20
    with pytest.raises(trtkit.InputError, match="Build 'strict': Cannot read gone"):
        trtkit.build_config(overrides={"model": "gone"})
