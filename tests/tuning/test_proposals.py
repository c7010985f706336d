"""Which changes are proposed, and that each gives an engine which is right and can be built again."""

import itertools
import shlex

import numpy as np
import onnx_ir as ir
import pytest

from tests.support import encoders, models
from tests.support.machine import RTX_2080
from trtkit.graph.layers import find_layers, side_share
from trtkit.profiling.results import Layer
from trtkit.tuning.cut_outs import longest_repeat
from trtkit.tuning.proposals import costly_regions


def step(nodes, ms, **described):
    return Layer("step", 1, ms, ms, ms, ms, 0, nodes=nodes, **described)


LAUNCH = step((), 9)


def kinds(engine):
    return {node.op_type for node in engine.model.graph.node}


def layer(name, ms, precision="INT8"):
    return step((name,), ms, precision=precision)


def test_a_region_whose_reformats_cost_more_than_int8_saves_is_proposed_with_its_repeats():
    reformat, between = step((), 2, type="Reformat"), layer("softmax", 1, "FP16")
    ours = [LAUNCH, layer("big", 10), between, reformat, layer("a1", 1), between, reformat, layer("a2", 1), between]
    half = [LAUNCH, layer("big", 20), layer("a1", 2), layer("a2", 2)]
    roles = {"big": "big", "a1": "a", "a2": "a"}
    (change,) = costly_regions(ours, half, roles, roles)
    assert change.names == ("a1", "a2") and change.saving == pytest.approx(2 / 19)
    assert not costly_regions([each for each in ours if each is not reformat], half, roles, roles)


def test_a_compiled_subgraph_says_nothing_of_its_layers():
    ours, half = ([LAUNCH, step(("a", "b"), ms, type="Myelin")] for ms in (9, 1))
    assert not costly_regions(ours, half, {"a": 1, "b": 2}, "ab")


@pytest.mark.parametrize(("roles", "starts"), [("s" + "abc" * 6 + "h", range(1, 19, 3)), ("abc" * 5, range(0))])
def test_the_repeats_of_a_block_are_found(roles, starts):
    assert longest_repeat(roles) == starts


@pytest.mark.parametrize(("tensorrt", "attention"), [("8.6", "attention in float"), ("10.3", "attention quantized")])
def test_an_encoder_with_every_change_is_right_and_is_built_again(encoder, gpu, cli, tensorrt, attention):
    gpu.install(tensorrt, gpu=RTX_2080, cuda="12.0")
    times = (200 * 0.8**count for count in itertools.count())
    gpu.latency = lambda _: next(times)
    result = cli("tune", *encoder(head=64), "--json").json["result"]
    (winner,) = (row for row in result["candidates"] if row["verdict"] == "winner")
    assert {row["verdict"] for row in result["candidates"]} == {"winner", "slower"}
    assert attention in winner["name"] and winner["accuracy"]["error"] < 0.1
    built = gpu.engine("bert.trt")
    assert len({engine.model.SerializeToString() for engine in gpu.engines}) == len(gpu.engines)
    cli.ok(*shlex.split(result["command"])[1:], "--force")
    assert gpu.engine("bert.trt") is not built and gpu.engine("bert.trt").model == built.model


def test_the_optimizer_is_left_out_where_the_file_is_faster_as_it_is(encoder, gpu, cli):
    gpu.latency = lambda engine: 200 if "QuantizeLinear" in kinds(engine) else 40 if "Pow" in kinds(engine) else 50
    result = cli("tune", *encoder(), "--json").json["result"]
    assert result["conclusion"].endswith("the engine is FP16, without the optimizer.")
    assert cli(*shlex.split(result["command"])[1:], "--force").code == 0 and "Pow" in kinds(gpu.engine("bert.trt"))


@pytest.mark.parametrize("pays", [False, True])
def test_where_builds_are_slow_a_change_is_first_tried_on_three_blocks(encoder, gpu, cli, pays):
    def count(engine, op):
        return sum(node.op_type == op for node in engine.model.graph.node)

    gpu.seconds = 40
    gpu.latency = lambda engine: 40 if pays and count(engine, "Sqrt") else 50
    result = cli("tune", *encoder(blocks=6), "--keep-float", "*", "--json").json["result"]
    assert [count(engine, "Softmax") for engine in gpu.engines] == [6, 3, 3, *[6] * pays]
    last = result["candidates"][-1]
    assert (last["verdict"], "three of the blocks" in last["reason"]) == (
        ("winner", False) if pays else ("slower", True)
    )


@pytest.mark.parametrize(("format", "flags"), [("FP8", ()), ("INT4", ("--int4",))])
def test_fp8_and_int4_can_win_and_are_built_again(encoder, gpu, cli, format, flags):
    gpu.install("rtx")
    gpu.latency = lambda engine: 30 if format in engine.name else 60
    result = cli("tune", *encoder(), *flags, "--json").json["result"]
    bases = [row["name"] for row in result["candidates"] if "," not in row["name"]]
    assert bases == ["FP16", *["INT4"] * bool(flags), "INT8", "FP8"]
    assert not [row for row in result["candidates"] if row["verdict"] == "failed"]
    assert result["record"]["precision"] == f"{format}+FP16" and result["record"][format.lower()]["share"] > 0.5
    built, command = gpu.engine("bert.trt"), shlex.split(result["command"])[1:]
    assert "Up to date" in cli(*command).out
    assert cli(*command, "--force", "--json").json["result"]["record"]["target"] == result["record"]["target"]
    assert gpu.engine("bert.trt") is not built and gpu.engine("bert.trt").model == built.model


def test_an_int8_engine_is_also_tried_with_its_focus_layer_as_it_was(gpu, cli):
    cuts = {f"from{row}{column}": np.int64([row, column]) for column in range(2) for row in range(2)}
    slices = " ".join(f"{name}_part = Slice (x, {name}, ends, axes, steps)" for name in cuts)
    text = f"{slices} all = Concat <axis = 1> ({', '.join(f'{name}_part' for name in cuts)}) y = Conv (all, weight)"
    limits = {"ends": np.int64([8, 8]), "axes": np.int64([2, 3]), "steps": np.int64([2, 2])}
    graph = f"(float[1, 4, 8, 8] x) => (float[1, 16, 2, 2] y) {{ {text} }}"
    models.save(models.model(graph, **cuts, **limits, weight=models.normal(16, 16, 3, 3)), "focus.onnx")
    np.save("x.npy", models.normal(24, 4, 8, 8))

    gpu.latency = lambda engine: 60 - 10 * len(kinds(engine) & {"Slice"}) - 20 * len(kinds(engine) & {"QuantizeLinear"})
    options = "--data", "x.npy", "--max-error", "0.1", "--optimization-level", "0", "--json"
    result = cli("tune", "focus.onnx", *options).json["result"]
    assert result["conclusion"].endswith("the engine is INT8+FP16, without Focus layers.")
    cli.ok(*shlex.split(result["command"])[1:], "--force")
    assert {"Slice", "QuantizeLinear"} <= kinds(gpu.engine("focus.trt"))


@pytest.mark.parametrize(("make", "share"), [(models.branches, 2 / 5), (models.cnn, 0), (encoders.bert, 0)])
def test_only_layers_that_tensorrt_does_not_merge_can_run_side_by_side(make, share):
    model = ir.from_proto(make())
    assert side_share(model, find_layers(model)[0]) == pytest.approx(share)


@pytest.fixture
def branches(gpu):
    """The arguments that tune a model with two branches."""
    models.save(models.branches(), "branches.onnx")
    np.save("x.npy", models.normal(24, 16, 8, 8))
    return "branches.onnx", "--data", "x.npy", "--max-error", "0.1", "--optimization-level", "0", "--json"


@pytest.mark.parametrize(("with_streams", "kept"), [(40, 3), (50.2, 3), (60, 0)])
@pytest.mark.parametrize("by_default", [True, False])
def test_the_plan_builds_with_the_quicker_number_of_streams(branches, gpu, cli, with_streams, kept, by_default):
    if not by_default:
        branches, kept = (*branches, "--no-optimize"), 3 if with_streams < 50 else -1
    gpu.latency = lambda engine: (
        200 if "QuantizeLinear" in kinds(engine) else with_streams if engine.config.max_aux_streams > 0 else 50
    )
    result = cli("tune", *branches).json["result"]
    assert f"FP16, {'no' if by_default else 3} auxiliary streams" in [row["name"] for row in result["candidates"]]
    command = shlex.split(result["command"])[1:]
    assert "Up to date" in cli(*command).out
    assert cli(*command, "--force").code == 0 and gpu.engine("branches.trt").config.max_aux_streams == kept
    assert cli(*command, "--max-aux-streams", 0).code == 0 and gpu.engine("branches.trt").config.max_aux_streams == 0


def test_the_users_number_of_streams_holds_for_every_candidate(branches, gpu, cli):
    cli.ok("tune", *branches, "--max-aux-streams", 0)
    assert {engine.config.max_aux_streams for engine in gpu.engines} == {0}
