"""An engine that misses a gate which its simulation met."""

import shlex
from itertools import pairwise

import numpy as np
import pytest

from tests.support import models
from tests.support.builds import IMAGES, int8_layers
from tests.support.machine import H100
from trtkit.core.reasons import Reason
from trtkit.core.record import read_record

DATA = "--data", "data.npy", "--shape", "x:4x16x8x8"
INT8 = "chain.onnx", "--int8", "--fp16", "--method", "max", *DATA, "--optimization-level", "0"


@pytest.fixture
def chain(workdir, machine, cli):
    """Six convolutions. `chain(excess)` adds that many of the simulation's errors to engines, and gives a gate."""
    machine.install("8.6", gpu=H100, cuda="12.0")
    nodes = " ".join(f"{out} = Conv <pads = [1, 1, 1, 1]> ({source}, w{out})" for source, out in pairwise("xabcdey"))
    weights = {f"w{out}": models.weight(16, 16, 3, 3, seed=index) for index, out in enumerate("abcdey")}
    graph = f"(float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {{ {nodes} }}"
    models.save(models.model(graph, **weights), "chain.onnx")
    np.save("data.npy", models.normal(48, 16, 8, 8))
    cli.ok("build", *INT8, "--max-error", 1, "-o", "plain.trt")
    error = read_record("plain.trt").accuracy.error
    machine.engines.clear()

    def prepare(excess):
        @machine.on_build
        def behave(engine):
            layers = len(int8_layers(engine.model))
            engine.latency_ms = 60 - 5 * layers
            engine.spoil = lambda _, array: array * (1 + excess * error * bool(layers))

        return "--max-error", 1.08 * error

    return prepare


def test_a_narrow_miss_is_built_once_more_and_the_cache_keeps_the_new_layers(chain, cli, machine):
    arguments = "build", *INT8, *chain(0.6), "--calib-cache", "chain.cache"
    done = cli.ok(*arguments)
    assert "Building again" in done.err and "may flatter" in done.err
    first, second = (int8_layers(engine.model) for engine in machine.engines)
    record = read_record("chain.trt")
    assert second < first and machine.engine("chain.trt") is machine.engines[1]
    assert record.int8.reasons == dict.fromkeys(first - second, Reason.GATE_RETRY)
    assert record.accuracy.ran_on == "engine" and record.accuracy.error <= record.settings["check"]["max_error"]
    assert cli(*arguments, "--force").code == 0 and read_record("chain.trt").accuracy == record.accuracy
    assert [int8_layers(engine.model) for engine in machine.engines[2:]] == [second]


def test_the_second_build_takes_what_margin_the_least_share_allows(chain, cli):
    cli.ok("build", *INT8, *chain(0.5), "--min-int8-share", 0.8)
    assert read_record("chain.trt").int8.layers == 5 and read_record("chain.trt").accuracy.helped_choose


@pytest.mark.parametrize("excess", [1.2, 5])
def test_a_miss_that_the_least_share_cannot_mend_writes_nothing(chain, cli, excess):
    done = cli("build", *INT8, *chain(excess))
    assert done.code == 3 and "missed on the engine" in done.err and "--min-int8-share 0.5" in done.err
    assert read_record("chain.trt") is None


@pytest.mark.parametrize("calibrator", ["explicit", "native"])
def test_an_engine_whose_int8_is_wrong_is_built_in_fp16(workdir, machine, cli, calibrator):
    machine.install("8.6", gpu=H100, cuda="12.0")

    @machine.on_build
    def behave(engine):
        engine.spoil = lambda _, array, first=not machine.engines[1:]: -array if first else array

    arguments = "build", "model.onnx", "--int8", "--method", "max", "--calibrator", calibrator, *IMAGES
    for done in (cli(*arguments), cli(*arguments)):
        assert done.code == 0 and "The result is FP16, as the gate leaves no layer in INT8" in done.err
    record = read_record("model.trt")
    assert (record.precision, record.int8, len(machine.engines)) == ("FP16", None, 2) and record.accuracy.error < 0.01


@pytest.mark.parametrize(("faulty", "label", "pinned"), [(1, "FP16", 1), (2, "FP32", 4), (3, None, None)])
def test_an_engine_whose_fp16_is_wrong_gets_its_sums_and_then_all_in_fp32(workdir, machine, cli, faulty, label, pinned):
    machine.install("8.6", gpu=H100, cuda="12.0")
    nodes = "a = Conv (x, w)  b = Relu (a)  c = ReduceMean <axes = [2]> (b)  y = Tanh (c)"
    graph = f"(float[N, 16, 8, 8] x) => (float[N, 16, 1, 8] y) {{ {nodes} }}"
    models.save(models.model(graph, w=models.weight(16, 16, 1, 1)), "m.onnx")
    np.save("data.npy", models.normal(16, 16, 8, 8))

    @machine.on_build
    def behave(engine):
        engine.spoil = lambda _, array, wrong=not machine.engines[faulty:]: -array if wrong else array

    done, record = cli("build", "m.onnx", "--fp16", *DATA), read_record("m.trt")
    assert (record.precision, len(record.fp32_nodes)) == (label, pinned) if label else record is None
    assert done.code == (0 if label else 3) and ("FP32 misses it too" in done.err) == (not label)


def test_tune_tries_the_engine_that_build_ends_with(chain, cli, machine):
    gate = chain(0.6)
    cli.ok("build", *INT8, *gate, "-o", "built.trt")
    result = cli("tune", *INT8, *gate, "--json").json["result"]
    assert result["conclusion"].endswith("in float for the gate.") and result["record"]["accuracy"]["helped_choose"]
    cli.ok(*shlex.split(result["command"])[1:], "--force")
    assert int8_layers(machine.engine("chain.trt").model) == int8_layers(machine.engine("built.trt").model)
