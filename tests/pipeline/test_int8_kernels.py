"""The share of the work that an engine really runs in INT8."""

import json
from pathlib import Path

import pytest

from tests.support.builds import IMAGES, INT8, edit_record
from tests.support.stored import unpacked
from trtkit.core.record import read_record
from trtkit.runtime.inference.inspector import products_in_int8

RECORDED = unpacked("profiles")
I8, HALF, UNTOLD = "Row major Int8 format", "Channel major FP16 format", "N/A due to dynamic shapes"
OPAQUE = {"Name": "{ForeignNode[w + conv1_node + x...conv2_node]}", "LayerType": "Myelin"}
OPAQUE["Inputs"] = [{"Format/Datatype": I8}]


def kernel(node, format, **more):
    described = {"Name": "fused", "LayerType": "CaskConvolution", "Metadata": f"[ONNX Layer: {node}_node]"}
    return described | {"Inputs": [{"Format/Datatype": format}]} | more


@pytest.fixture
def build(workdir, machine, cli):
    """Builds an engine that the inspector describes by these layers, and gives its summary and the report."""
    machine.install("8.6")

    def run(layers, *arguments):
        machine.on_build(lambda engine: engine.information.update(Layers=layers))
        done = cli("build", "model.onnx", *IMAGES, "--force", "--no-gate", *(arguments or INT8))
        assert done.code == 0
        return read_record("model.trt").int8, " ".join(done.out.split())

    return run


def test_recorded_descriptions():
    explicit, implicit, minilm = (
        products_in_int8(json.loads((RECORDED / f"{name}.json").read_text(), strict=False)["inspector"])
        for name in ("resnet50.explicit", "resnet50.implicit", "minilm")
    )
    assert explicit["/conv1/Conv"] == explicit["/layer4/layer4.2/conv3/Conv"] == {True}
    assert (explicit["/fc/Gemm"], implicit["/fc/Gemm"], minilm) == ({False}, {True}, {})


def test_a_quantized_layer_in_a_float_kernel_does_not_count(build):
    others = [kernel("stem", I8), kernel("conv1", UNTOLD, Weights={"Type": "Int8", "Count": 9})]
    whole, _ = build([*others, kernel("conv2", I8)])
    assert (whole.engine_share, whole.unknown_share) == (pytest.approx(whole.share), 0)
    planned, _ = build([], *INT8, "--keep-float", "conv2_node")
    less, report = build([*others, kernel("conv2", HALF)])
    assert (less.share, less.engine_share, less.unknown_share) == (whole.share, pytest.approx(planned.share), 0)
    assert f"TensorRT runs {planned.share:.1%} of the multiply-adds in INT8" in report and "unknown" not in report


@pytest.mark.parametrize(
    "rest", [[OPAQUE], [kernel("conv1", UNTOLD), kernel("conv2", I8), kernel("conv2", HALF)]], ids=["opaque", "unclear"]
)
def test_what_the_inspector_does_not_show_is_unknown(build, rest):
    summary, report = build([kernel("stem", I8), *rest])
    assert 0 < summary.engine_share < summary.unknown_share == pytest.approx(summary.share - summary.engine_share)
    assert f"unknown for another {summary.unknown_share:.1%}" in report


def test_an_engine_that_is_one_subgraph_claims_no_share(build):
    summary, report = build([OPAQUE])
    assert summary.unknown_share == pytest.approx(summary.share) and "TensorRT runs" not in report


def test_tensorrts_own_calibrator_gets_a_share_too(build):
    summary, report = build([kernel("stem", I8), kernel("conv1", HALF)], "--int8", "--calibrator", "native")
    assert summary.share is None and 0 < summary.engine_share < 1 and "TensorRT runs" in report


def test_an_engine_without_detail_and_an_old_record_have_none(build, cli):
    summary, report = build([kernel("stem", I8)], *INT8, "--no-layer-detail")
    assert summary.engine_share is None and "Kernels" not in report
    stored = json.loads(Path("model.trt.json").read_text())["int8"]
    edit_record(int8={name: value for name, value in stored.items() if not name.endswith("_share")})
    assert read_record("model.trt").int8 == summary
