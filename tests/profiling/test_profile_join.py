import json

import pytest

from tests.support.recordings import recording
from trtkit import Profile, Profiler
from trtkit.core.record import Record
from trtkit.core.results import FormatSummary
from trtkit.profiler import LayerTime
from trtkit.profiling.findings import with_findings
from trtkit.profiling.join import brief_name, join
from trtkit.profiling.views import View, groups


def joined(recorded, record=None, detail=True):
    profiler = Profiler(warmup=0)
    for name, ms in recorded["times"]:
        profiler.report_layer_time(name, ms)
    layers = join(profiler.layers(), recorded["inspector"] if detail else None, record)
    return with_findings(Profile("test", layers=tuple(layers), total=profiler.total()))


def one(name, **entry):
    return join([LayerTime(name, 1, 1, 1, 1, 1, 1)], {"Layers": [{"Name": name, **entry} if entry else name]})[0]


def test_a_row_gets_what_the_inspector_knows():
    quantize, stem, first, *_ = joined(recording("resnet50.explicit")).layers
    assert (quantize.type, quantize.nodes, quantize.inputs) == ("Reformat", (), ("32x3x224x224 FP32",))
    assert stem.nodes == ("/conv1/Conv", "/act1/Relu", "/maxpool/MaxPool")
    assert (stem.type, stem.precision, stem.outputs) == ("CaskConvActPool", "INT8", ("32x64x56x56 INT8",))
    assert first.tactic.startswith("sm80_xmma_fprop")


@pytest.mark.parametrize("kind", ["explicit", "implicit"])
@pytest.mark.parametrize("detail", [True, False])
def test_every_convolution_of_resnet50_has_its_node(shared, kind, detail):
    recorded = json.loads((shared / "tensorrt-8.6" / f"resnet50.{kind}.layers.json").read_text(), strict=False)
    nodes = [node for layer in joined(recorded, detail=detail).layers for node in layer.nodes]
    convolutions = [node for node in nodes if "Conv" in node]
    assert len(convolutions) == len(set(convolutions)) == 53


def test_the_layout_with_separate_format_and_type():
    tensors = [
        {"Dimensions": [8, 128], "Datatype": "Int64", "Format": "(Linear) Row major linear format"},
        {"Dimensions": [8, -1], "Datatype": "BFloat16", "Format": "(Linear) Row major linear format"},
    ]
    metadata = "[ONNX Layer: x/quantize]\x1f[ONNX Layer: block[0]/MatMul][ONNX Layer: a] b]\x1e[ONNX Layer: a] b]"
    layer = one("__myl_Fc_myl0_3", LayerType="gemm", Inputs=tensors, Outputs=tensors[1:], Metadata=metadata)
    assert (layer.precision, layer.inputs) == ("BF16", ("8x128 INT64", "8x? BF16"))
    assert layer.nodes == ("block[0]/MatMul", "a] b")


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("w + w/quantize + /a/Conv + /a/Relu [profile 1]", ("/a/Conv", "/a/Relu")),
        ("/a/Conv + PWN(PWN(/a/Sigmoid), /a/Mul)", ("/a/Conv", "/a/Sigmoid", "/a/Mul")),
        ("/a/Add_output_0_fp32 + norm_fp32", ("norm_fp32",)),
        ("/a/Conv || /b/Conv", ("/a/Conv", "/b/Conv")),
        ("/fc/MatMul_myl2_11", ("/fc/MatMul",)),
        ("{ForeignNode[/emb/Gather...(Unnamed Layer* 9) [Shuffle] + /out/Add]}", ("/emb/Gather", "/out/Add")),
        ("{ForeignNode[cls_token + (Unnamed Layer* 3) [Shuffle]...node_add_9]}", ("node_add_9",)),
        ("{ForeignNode[onnx::MatMul_71...Add_40]}", ("Add_40",)),
        ("{ForeignNode[/fc/MatMul/weight.../fc/Add]}", ("/fc/Add",)),
        ("{ForeignNode[Gather_0...Add_40]}", ("Gather_0", "Add_40")),
        ("Reformatting CopyNode for Input Tensor 0 to /a/Conv", ()),
        ("__myl_AddMul_myl0_1", ()),
    ],
)
def test_without_detail_nodes_come_from_the_name(name, nodes):
    assert one(name).nodes == nodes


@pytest.mark.parametrize(
    ("side", "neighbour", "brief"),
    [("In", "w + w/quantize + /a/Conv + /a/Relu", "into /a/Conv"), ("Out", "reshape_after_b", "after reshape_after_b")],
)
def test_a_reformat_is_called_after_its_neighbours_first_node(side, neighbour, brief):
    assert brief_name(f"Reformatting CopyNode for {side}put Tensor 0 to {neighbour}") == f"Reformat {brief}"
    assert brief_name(neighbour) == neighbour


def test_a_foreign_node_lists_its_nodes_and_claims_no_precision():
    output = {"Dimensions": [1], "Format/Datatype": "Row major linear FP32"}
    metadata = "\x1e".join(f"[ONNX Layer: /{name}/Add]" for name in "abcd")
    layer = one("{ForeignNode[/a/Add.../d/Add]}", LayerType="Myelin", Outputs=[output], Metadata=metadata)
    assert (len(layer.nodes), layer.precision) == (4, None)
    assert "/a/Add, /b/Add, /c/Add and 1 more" in with_findings(Profile("test", layers=(layer,))).findings[0]
    assert groups([layer], "module") == [("(several)", [layer])]


def test_nodes_that_the_optimizer_made_go_by_the_users_names():
    origins = {"/a/Conv/channels_0": ("/a/Conv",), "/a/Conv/channels_32": ("/a/Conv",), "ln/norm": ("Div", "Sub")}
    int8 = FormatSummary("mse", "images", 1, 1, 1.0, float_nodes={"/a/Conv": "--keep-float"})
    record = Record("", "", "", None, "INT8", int8=int8, origins=origins)
    (layer,) = join([LayerTime("/a/Conv/channels_0 || /a/Conv/channels_32 + ln/norm", 1, 1, 1, 1, 1, 1)], None, record)
    assert (layer.nodes, layer.reason) == (("/a/Conv", "Div", "Sub"), "--keep-float")


def test_equal_names_get_their_own_descriptions():
    information = {"Layers": [{"Name": "twin", "LayerType": kind} for kind in ("Scale", "Pooling")]}
    assert [row.type for row in join([LayerTime("twin", 1, 1, 1, 1, 1, 0.5)] * 2, information)] == ["Scale", "Pooling"]


def test_findings_name_reformats_and_float_layers_with_the_builds_reason():
    int8 = FormatSummary("mse", "images", 1, 1, 1.0, float_nodes={"/fc/Gemm": "a matrix-vector product"})
    result = joined(recording("resnet50.explicit"), Record("", "", "", None, "INT8+FP16", int8=int8))
    reformats, floats = result.findings
    share = sum(layer.share for layer in result.layers if layer.type == "Reformat")
    assert f"take {share:.1%}" in reformats and "'input_Q'" in reformats
    assert "not in INT8" in floats and "/fc/Gemm (FP16" in floats and "a matrix-vector product" in floats
    assert "no layer detail" in joined(recording("resnet50.explicit"), detail=False).findings[-1]


def test_sorting_and_grouping():
    layers = joined(recording("resnet50.explicit")).layers
    shown, rest = View("order", top=3).rows(layers)
    assert shown == [layer for layer in layers if layer.total_ms > max(other.total_ms for other in rest)]
    assert dict(groups(layers, "precision")).keys() == {"INT8", "FP16", "FP32", "reformat"}
    assert len(dict(groups(layers, "module", 2))["layer1/layer1.0"]) == 4
    assert sum(layer.share for _, group in groups(layers, "type") for layer in group) == pytest.approx(1)
