import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import trtkit
from tests.support import surface
from trtkit.cli import COMMANDS

HEAVY = {"numpy", "onnx", "onnx_ir", "onnxruntime", "PIL", "rich", "tensorrt", "tensorrt_rtx", "cuda", "pycuda"}


def imported_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in done.stderr.split()}


def released(part):
    return set((Path(__file__).parent / "fixtures/version-1/surface" / f"{part}.txt").read_text().splitlines())


def test_every_released_name_parameter_and_attribute_remains():
    assert released("python") - set(surface.python_names()) == set()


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
    assert set(trtkit.__all__) <= set(re.findall(r"^(?:\| )?`(\w+)", page, re.MULTILINE))
