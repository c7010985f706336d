"""The printed command and the trtkit.toml entry make the winner again."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.support import models, pictures
from tests.support.builds import IMAGES, int8_layers
from tests.support.machine import RTX_2080
from trtkit.core.record import read_record


@pytest.fixture
def tuned(tune, gpu):
    gpu.latency = lambda engine: {0: 50, 3: 40, 2: 30}[len(int8_layers(engine.model))]
    return tune("--json", "-o", "my 'best' é.trt", "--no-tf32", "--workspace", "1G").json["result"]


def test_the_command_and_the_entry_find_the_engine_up_to_date_and_make_it_again(tuned, gpu, cli):
    winner, record, command = gpu.engine(tuned["engine"]), read_record(tuned["engine"]), shlex.split(tuned["command"])
    Path("trtkit.toml").write_text(tuned["config"], "utf-8")
    for arguments in (command[1:], ["build", "--config"]):
        assert "Up to date" in cli(*arguments).out
        count = len(gpu.engines)
        assert cli(*arguments, "--force").code == 0 and len(gpu.engines) == count + 1
        again = gpu.engine(tuned["engine"])
        assert again is not winner and (again.model, again.flags, again.pinned) == (
            winner.model,
            winner.flags,
            winner.pinned,
        )
        assert replace(read_record(tuned["engine"]), plan_sha256=record.plan_sha256, latency=record.latency) == record


@pytest.mark.parametrize(
    "arguments",
    [
        "--input-type uint8 --io-type fp16 --sparsity",
        "--bf16 --keep-fp32 conv2* --tensor-range pooled:3 --calib-cache model.cache",
        "--val-images other --labels classes.npy --extra-output relu1 --no-optimize",
    ],
)
def test_other_options_hold_in_the_search_and_in_the_command(tune, gpu, cli, arguments):
    gpu.install("10.3", gpu=replace(RTX_2080, compute_capability="8.6") if "--bf16" in arguments else RTX_2080)
    pictures.folder(Path("other"), seed=1)
    np.save("classes.npy", models.run(models.cnn(), {"input": pictures.tensor(seed=1)})["logits"].argmax(1))
    done = tune(*arguments.split(), "--json")
    assert done.code == 0, done.err
    winner, command = gpu.engine("model.trt"), shlex.split(done.json["result"]["command"])[1:]
    assert int8_layers(winner.model) and "Up to date" in cli(*command).out
    again = cli(*command, "--force", "--json").json["result"]["record"]
    assert (gpu.engines[-1].model, gpu.engines[-1].flags) == (winner.model, winner.flags)
    assert again["accuracy"] == done.json["result"]["record"]["accuracy"]


def test_another_plan_or_none_makes_the_engine_stale(tuned, tune, cli):
    command = shlex.split(tuned["command"])[1:]
    tune("--budget", "0")
    Path("model.trt.tuned").replace(tuned["plan"])
    assert "the tuned plan changed" in cli(*command).err and read_record(tuned["engine"]).precision == "FP16"
    del command[command.index("--plan") : command.index("--plan") + 2]
    assert "the tuned plan changed" in cli(*command, "--fp16").err


def test_a_plan_is_held_to_a_gate_and_never_altered_for_it(tuned, gpu, cli):
    gpu.install("rtx", gpu=None)
    done = cli("build", "model.onnx", "--plan", tuned["plan"], *IMAGES, "--max-error", "0.001", "--min-int8-share", "0")
    assert done.code == 3
    done = cli("build", "model.onnx", "--plan", tuned["plan"], *IMAGES, "--int8", "--method", "max")
    assert "was tuned for TensorRT 8.6" in done.err and "is not used: --method" in " ".join(done.err.split())
    assert int8_layers(gpu.engine("model.trt").model) == {"conv1_node", "conv2_node"}


def test_a_tuned_engine_can_be_dumped_as_it_was_built(tuned, cli):
    arguments = "--like", tuned["engine"], "--runtime", "onnxruntime", "-o", "dump", "--json"
    cli.ok("dump-tensors", "model.onnx", *arguments)
    assert "INT8" in Path("dump/tensor_summary.json").read_text("utf-8")


def test_a_plan_that_does_not_fit_is_refused(tuned, cli):
    def refusal(plan):
        done = cli("build", "model.onnx", "--plan", plan)
        assert done.code == 2
        return " ".join(done.err.split())

    Path("short.tuned").write_bytes(Path(tuned["plan"]).read_bytes()[:200])
    np.savez("later.npz", about=np.frombuffer(b'{"format": "trtkit.plan", "version": 99}', np.uint8))
    np.save("array.npy", np.zeros(3))
    for plan in ("short.tuned", "array.npy", tuned["engine"]):
        assert "is not a plan" in refusal(plan)
    assert "later trtkit" in refusal("later.npz") and "absent" in refusal("absent")
    models.save(models.cnn(gain=2), "model.onnx")
    assert "another model" in refusal(tuned["plan"])


def test_a_plan_for_other_inputs_is_refused_though_the_default_is_asked_for(tune, cli):
    assert tune("--budget", "0", "--io-type", "fp16").code == 0
    done = cli("build", "model.onnx", "--plan", "model.trt.tuned", "--io-type", "model")
    assert done.code == 2 and "tuned without --io-type model" in " ".join(done.err.split())
