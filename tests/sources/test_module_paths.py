from pathlib import Path

import onnx
import pytest

import trtkit
from tests.support import models
from trtkit.core.errors import InputError
from trtkit.graph.load import load_model
from trtkit.profiler import LayerTime
from trtkit.profiling.join import join
from trtkit.profiling.views import groups
from trtkit.quantization.selection import select
from trtkit.spec.options import Precision

MODULES = {"stem": "conv_in", "conv1": "blocks.0.first", "conv2": "blocks.1.first", "logits": "head"}


def save_exported(path):
    """Write a model with the names and the metadata of torch's default exporter."""
    proto = models.cnn()
    for node in proto.graph.node:
        node.name = f"node_{node.output[0]}"
        scopes = ["", MODULES[node.output[0]], "op"] if node.output[0] in MODULES else ["", "op"]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(scopes))
    onnx.save(proto, path)


@pytest.mark.parametrize(
    ("glob", "nodes"),
    [
        ("head", {"node_logits"}),
        ("blocks", {"node_conv1", "node_conv2"}),
        ("blocks.1.*", {"node_conv2"}),
        ("*conv*", {"node_conv1", "node_conv2"}),  # as before modules counted
    ],
)
def test_a_glob_that_names_no_node_names_modules(tmp_path, glob, nodes):
    save_exported(tmp_path / "net.onnx")
    assert select(load_model(tmp_path / "net.onnx"), Precision(fp16=True, keep_fp32=[glob]), ()).fp32 == nodes


def test_a_misspelt_module_is_offered(tmp_path):
    save_exported(tmp_path / "net.onnx")
    with pytest.raises(InputError, match=r"matches no node\. Did you mean head"):
        select(load_model(tmp_path / "net.onnx"), Precision(fp16=True, keep_fp32=["haed"]), ())


def test_a_report_shows_the_module_beside_the_node(workdir, cli):
    save_exported("net.onnx")
    for _ in ("built", "reused"):
        assert "node_logits (head): " in cli("build", "net.onnx", "--fp16", "--keep-fp32", "head").out


def test_compare_shows_the_module_beside_the_tensor(workdir, cli):
    save_exported("net.onnx")
    proto = onnx.load("net.onnx")
    name = next(node.input[1] for node in proto.graph.node if node.name == "node_conv2")
    weight = next(each for each in proto.graph.initializer if each.name == name)
    weight.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weight), name))
    onnx.save(proto, "broken.onnx")
    assert (
        "First wrong tensor: conv2 (blocks.1.first)"
        in cli("compare", "net.onnx", "broken.onnx", "--html", "a.html").out
    )
    assert Path("a.html").read_text().count("conv2 (blocks.1.first)") == 3  # the verdict, the sources and the table


def test_a_profile_shows_and_groups_by_the_module(workdir):
    save_exported("net.onnx")
    times = [LayerTime(name, 1, 1, 1, 1, 1, 0.5) for name in ("node_conv1 + node_relu1", "node_logits")]
    layers = join(times, None, trtkit.build("net.onnx").record)
    trtkit.export_profile(trtkit.Profile("net", layers=tuple(layers), total=times[0]), "a.html", "html")
    assert "node_conv1 (blocks.0.first), node_relu1" in Path("a.html").read_text()
    assert [name for name, _ in groups(layers, "module", 2)] == ["blocks.0", "head"]


def test_a_modules_path_names_its_tensors(workdir):
    save_exported("net.onnx")
    dump = trtkit.dump_tensors("net.onnx", "dump", tensors=["blocks", "logits"], runtime="onnxruntime")
    assert [each.name for each in dump.tensors] == ["conv1", "conv2", "logits"]
    assert [each.name for each in trtkit.compare("net.onnx", "dump", tensors="blocks.1").tensors] == ["conv2"]


@pytest.mark.parametrize("glob", ["blocks.0.conv", "blocks.0.first"])
def test_a_convolution_with_its_batch_norm_folded_in_answers_to_both_modules(tmp_path, glob):
    save_exported(tmp_path / "net.onnx")
    model = load_model(tmp_path / "net.onnx")
    model.graph.node("node_conv1").inputs[1].name = "blocks.0.conv.weight"
    assert select(model, Precision(fp16=True, keep_fp32=[glob]), ()).fp32 == {"node_conv1"}
