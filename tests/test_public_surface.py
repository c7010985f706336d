import inspect
import pkgutil
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest

import trtkit
from tests.support import stored, surface
from trtkit.cli import COMMANDS, run
from trtkit.core.serialization import plain

HEAVY = {"numpy", "onnx", "onnx_ir", "onnxruntime", "PIL", "rich", "tensorrt", "tensorrt_rtx", "cuda", "pycuda"}


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()}


def released(part):
    return set((stored.unpacked("version-1") / "surface" / f"{part}.txt").read_text().splitlines())


def test_every_released_name_parameter_and_attribute_remains():
    names = set(surface.python_names())
    unset = {"Check(check_samples=32)", "Preprocess(bgr=False) at 5", "Preprocess(scale=True) at 9"}
    unset |= {"Check(min_int8_share=0.5)", "Precision(fp16=False)"}
    assert released("python") - names == unset  # defaults that could not be told from given values
    assert {re.sub(r"=[\w.]+", "=None", each) for each in unset} <= names


def test_every_released_flag_remains():
    assert released("flags") - set(surface.flags()) == set()


def test_every_released_json_key_remains(workdir, cli):
    assert released("json") - set(surface.json_keys(cli)) == set()


def test_help_imports_nothing_heavy():
    lines = [["--help"], ["--version"], *([command, "--help"] for command in COMMANDS)]
    modules = imported_by(f"from trtkit.cli import run\nassert not any(run(line) for line in {lines})")
    assert "click" in modules
    assert not modules & HEAVY


def test_the_public_names_import_no_tensorrt_or_cuda():
    modules = imported_by("from trtkit import *")
    assert "onnx" in modules
    assert not modules & {"tensorrt", "tensorrt_rtx", "cuda", "pycuda"}


@pytest.mark.parametrize("name", trtkit.__all__)
def test_a_public_name_is_a_documented_function_or_class(name):
    item = getattr(trtkit, name)
    assert inspect.isfunction(item) or inspect.isclass(item)
    assert item.__doc__
    assert name in dir(trtkit)


def test_no_module_shadows_a_public_name():
    assert not {module.name for module in pkgutil.iter_modules(trtkit.__path__)} & set(trtkit.__all__)


def test_any_other_name_is_an_attribute_error():
    assert not hasattr(trtkit, "biuld")


def test_the_manual_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    assert set(trtkit.__all__) <= set(re.findall(r"`(\w+)[(`]", page))


def returned_types(hint):
    if typing.get_args(hint):
        return [kind for inner in typing.get_args(hint) for kind in returned_types(inner)]
    return [hint] if hint.__module__.startswith("trtkit") else []


@pytest.mark.parametrize("name", [name for name in trtkit.__all__ if inspect.isfunction(getattr(trtkit, name))])
def test_what_a_function_returns_is_public(name):
    for kind in returned_types(surface.hints(getattr(trtkit, name))["return"]):
        assert getattr(trtkit, kind.__name__, None) is kind


class Reached(BaseException):
    """Stops a command or a function where the work would start."""


# The least that each command takes, the same for its function, and the function that both reach if that is another.
LEAST = {
    "build": ("a", ["a"], {}, "run_build"),
    "tune": ("a", ["a"], {"data": None}, "run_tune"),
    "quantize": ("a -o b", ["a", "b"], {}, "run_quantize"),
    "run": ("a b", ["a", "b"], {}, None),
    "evaluate": ("a", ["a"], {"data": None}, None),
    "profile": ("a", ["a"], {}, None),
    "export": ("a", ["a"], {}, None),
    "dump-tensors": ("a -o b", ["a", "b"], {}, None),
    "compare": ("a b", ["a", "b"], {}, None),
    "inspect": ("a", ["a"], {}, None),
    "doctor": ("", [], {}, None),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_function_has_the_defaults_of_its_command(workdir, monkeypatch, command):
    line, paths, required, inner = LEAST[command]
    function = getattr(trtkit, command.replace("-", "_"))
    module, name, calls = sys.modules[function.__module__], inner or function.__name__, []
    signature = inspect.signature(getattr(module, name))

    def reached(*arguments, **named):
        bound = signature.bind(*arguments, **named)
        bound.apply_defaults()
        empty = ({}, trtkit.BuilderOptions())  # for which a function may take None
        calls.append(plain({name: None if value in empty else value for name, value in bound.arguments.items()}))
        raise Reached

    monkeypatch.setattr(module, name, reached)
    with pytest.raises(Reached):
        run([command, *line.split()])
    with pytest.raises(Reached):
        (function if inner else reached)(*paths, **required)
    assert calls[0] == calls[1]
