from pathlib import Path

import onnx
import pytest

from trtkit.core.record import read_record


@pytest.fixture
def build(cli):
    """A build that must succeed. It gives the record, and the model that TensorRT was given."""

    def run(*arguments, model="model.onnx"):
        done = cli.ok("build", model, "--save-onnx", "saved.onnx", *arguments)
        done.record, done.saved = read_record(Path(model).with_suffix(".trt")), onnx.load("saved.onnx")
        return done

    return run


@pytest.fixture
def given(machine):
    """What TensorRT-RTX's builder was last given, as a `BuiltEngine`, on a machine with no GPU."""
    machine.install("rtx", gpu=None)
    return lambda: machine.engines[-1]
