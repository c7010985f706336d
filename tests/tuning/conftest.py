import numpy as np
import pytest

from tests.support import encoders, models
from tests.support.builds import IMAGES, int8_layers
from tests.support.machine import H100


@pytest.fixture
def gpu(workdir, machine):
    """An H100 with TensorRT 8.6. `gpu.latency(engine)` gives each engine's time, and a build takes `gpu.seconds`."""
    machine.install("8.6", gpu=H100, cuda="12.0")
    machine.seconds, machine.latency = 1, lambda engine: 30 if int8_layers(engine.model) else 50

    @machine.on_build
    def behave(engine):
        engine.latency_ms = machine.latency(engine)
        machine.driver.now += 1000 * machine.seconds

    return machine


@pytest.fixture
def tune(gpu, cli):
    """Tunes the small classifier. With no level given, a higher one would be one more build in every test."""

    def run(*arguments, gate=("--max-error", "0.2"), level=("--optimization-level", "0")):
        return cli("tune", "model.onnx", *IMAGES, "--shape", "input:4x3x16x16", *gate, *level, *arguments)

    return run


@pytest.fixture
def encoder(gpu):
    """Writes a text encoder, and gives the arguments that tune it."""

    def write(blocks=1, **sizes):
        models.save(encoders.bert(blocks, batch=4, **sizes), "bert.onnx")
        np.savez("tokens.npz", **encoders.tokens(24))
        return "bert.onnx", "--data", "tokens.npz", "--max-error", "0.5", "--optimization-level", "0"

    return write
