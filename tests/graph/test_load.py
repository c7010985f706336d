import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support import models
from trtkit.core.errors import InputError
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import all_values, tensors
from trtkit.graph.indices import index_limits
from trtkit.graph.inference import infer_types
from trtkit.graph.load import load_model, model_files
from trtkit.graph.save import save_model, serialized
from trtkit.quantization.formats import FP16
from trtkit.quantization.half_conversion import convert_half

FEED = {"input": models.normal(2, 3, 16, 16)}


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "source" / "model.onnx"
    path.parent.mkdir()
    onnx.save(models.cnn(), path, save_as_external_data=True, location="copy.onnx.data", size_threshold=0)
    return path


def assert_is_the_cnn(path):
    np.testing.assert_allclose(models.run(path, FEED)["logits"], models.run(models.cnn(), FEED)["logits"], atol=1e-5)


def test_constants_become_initializers_and_weights_leave_the_inputs(load):
    proto = models.model(
        """(float[N, 3] x, float16[2, 3] w) => (float[N, 2] y, float[2] k) {
            y = Add (product, half)
            product = MatMul (x, turned)
            same = Identity (w)
            wide = Cast <to = 1> (same)
            turned = Transpose (wide)
            half = Constant <value_float = 0.5> ()
            k = Constant <value = float[2] {1, 2}> ()
        }""",
        w=np.arange(6, dtype=np.float16).reshape(2, 3),
    )
    model = load(proto)
    assert [value.name for value in model.graph.inputs] == ["x"]
    assert sorted(node.op_type for node in model.graph) == ["Add", "Identity", "MatMul"]
    assert tensors(model)["product"].shape == ["N", 2]
    got = OnnxRunner(model).run({"x": np.ones((1, 3), np.float32)})
    assert (got["y"].tolist(), got["k"].tolist()) == ([[3.5, 12.5]], [1, 2])


def test_names_are_unique_in_every_scope_and_existing_ones_stay(load):
    proto = models.model(
        """(float[2] x, bool c) => (float[2] y) {
            a = Relu (x)
            y = If (c) <
                then_branch = g1 () => (float[2] r) { k = Constant <value = float {2}> ()  r = Mul (a, k) },
                else_branch = g2 () => (float[2] r) { k = Constant <value = float {3}> ()  r = Mul (a, k) }>
        }"""
    )
    proto.graph.node[0].name = proto.graph.node[1].name = "same"
    model = load(proto)
    nodes, values = [node.name for node in model.graph.all_nodes()], [value.name for value in all_values(model)]
    assert len(set(nodes)) == len(nodes) == 4 and all(nodes) and nodes[0] == "same"
    assert len(set(values)) == len(values) and {"x", "a", "y", "k", "r"} <= set(values)
    assert OnnxRunner(model).run({"x": np.ones(2, np.float32), "c": np.array(False)})["y"].tolist() == [3, 3]


def test_local_functions_are_inlined(load):
    proto = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "local": 1]>
        graph (float[2] x) => (float[2] y) { a = local.Twice (x)  y = local.Twice (a) }
        <domain: "local", opset_import: ["": 17]>
        Twice (p) => (q) { two = Constant <value = float {2}> ()  q = Mul (p, two) }"""
    )
    model = load(proto)
    assert [node.op_type for node in model.graph] == ["Mul", "Mul"]
    assert OnnxRunner(model).run({"x": np.ones(2, np.float32)})["y"].tolist() == [4, 4]


def test_inference_replaces_stale_shapes_and_passes_a_plugin(load):
    proto = models.model("(float[N, 4] x) => (float[1, 4] y) { a = Relu (x)  b = My_TRT (a)  y = Relu (b) }")
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 4]))
    proto.graph.value_info.append(onnx.helper.make_tensor_value_info("b", 1, ["N", 4]))
    assert [value.shape for value in tensors(load(proto)).values()] == [["N", 4]] * 4


def test_a_computed_reshape_has_a_rank_at_an_old_opset(load):
    text = "(float[N, 4] x, int64[3] s) => (float[A, B, C] y) { r = Reshape (x, s)  a = Relu (r)  y = Relu (a) }"
    assert len(tensors(load(models.model(text, opset=11)))["a"].shape) == 3


def test_inference_leaves_mixed_types_for_the_checker_to_refuse(load):
    model = load(models.model("(float[2] x, float16[2] h) => (float[2] y) { y = Add (x, h) }"))
    infer_types(model)
    with pytest.raises(onnx.shape_inference.InferenceError, match="inconsistent"):
        onnx.checker.check_model(ir.to_proto(model), full_check=True)


def test_damaged_models_are_input_errors(load, tmp_path):
    with pytest.raises(InputError, match="'ghost', which nothing produces"):
        load(models.model("(float[2] x) => (float[2] y) { y = Add (x, ghost) }"))
    with pytest.raises(InputError, match="cycle"):
        load(models.model("(float[2] x) => (float[2] y) { a = Add (x, y)  y = Relu (a) }"))
    short = models.cnn()
    short.graph.initializer[0].raw_data = b"\0" * 8
    with pytest.raises(InputError, match="not a valid ONNX model"):
        load(short)
    (tmp_path / "cut.onnx").write_bytes(models.cnn().SerializeToString()[:5000])
    with pytest.raises(InputError, match="cut short"):
        load_model(tmp_path / "cut.onnx")


def test_external_data_stays_external_and_is_never_overwritten(external):
    data = external.with_name("copy.onnx.data")
    before = data.read_bytes()
    assert model_files(external) == [external, data]
    model = load_model(external)
    save_model(model, external.with_name("copy.onnx"))
    assert data.read_bytes() == before
    assert len(model_files(external.with_name("copy.onnx"))) == 2
    assert_is_the_cnn(external.with_name("copy.onnx"))
    with serialized(model) as source:
        assert_is_the_cnn(source)
    assert not source.exists()
    save_model(convert_half(model, FP16, ()), external.with_name("half.onnx"))
    assert external.with_name("half.onnx.data").stat().st_size < 0.51 * len(before)


def test_weights_go_external_only_past_the_limit(load, tmp_path):
    model = load(models.cnn())
    with serialized(model) as source:
        assert_is_the_cnn(onnx.load_from_string(source))
    save_model(model, tmp_path / "small.onnx")
    save_model(model, tmp_path / "large.onnx", limit=1000)
    assert [path.name for path in tmp_path.glob("*.data")] == ["large.onnx.data"]
    assert_is_the_cnn(tmp_path / "large.onnx")


def test_broken_external_data_is_named(external):
    data = external.with_name("copy.onnx.data")
    data.write_bytes(data.read_bytes()[:-4])
    with pytest.raises(InputError, match=r"copy\.onnx\.data is cut short"):
        load_model(external)
    data.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(InputError, match="git lfs pull"):
        load_model(external)
    data.unlink()
    with pytest.raises(InputError, match=r"copy\.onnx\.data, which is missing"):
        load_model(external)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_cannot_be_outside_the_folder(external, tmp_path, way):
    outside = external.with_name("copy.onnx.data").rename(tmp_path / "outside")
    external.with_name("link").symlink_to(outside)
    proto = onnx.load(external, load_external_data=False)
    for tensor in proto.graph.initializer:
        tensor.external_data[0].value = {"relative": "../outside", "absolute": str(outside), "link": "link"}[way]
    external.write_bytes(proto.SerializeToString())
    with pytest.raises(InputError, match="outside its folder"):
        load_model(external)


@pytest.mark.parametrize("place", ["strings", "list attribute", "branch in a function"])
def test_external_data_is_confined_wherever_the_tensor_is(tmp_path, place):
    (tmp_path / "outside").write_bytes(bytes(8))
    tensor = onnx.TensorProto(name="w", dims=[2], data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL")
    tensor.external_data.add(key="location", value="../outside")
    proto = models.model("(float[2] x, bool c) => (float[2] y) { y = mine.Op (x, c) }")
    proto.opset_import.add(domain="mine", version=1)
    if place == "strings":
        tensor.data_type = onnx.TensorProto.STRING
        proto.graph.initializer.append(tensor)
    elif place == "list attribute":
        proto.graph.node[0].attribute.append(onnx.helper.make_attribute("tables", [tensor]))
    else:
        function = onnx.parser.parse_function(
            """<domain: "mine", opset_import: ["": 17]> Op (x, c) => (y) {
                y = If (c) <then_branch = g () => (a) { a = Add (x, w) }, else_branch = h () => (b) { b = Neg (x) }>
            }"""
        )
        function.node[0].attribute[0].g.initializer.append(tensor)
        proto.functions.append(function)
    (tmp_path / "inside").mkdir()
    (tmp_path / "inside" / "model.onnx").write_bytes(proto.SerializeToString())
    for read in (load_model, model_files):
        with pytest.raises(InputError, match="outside its folder"):
            read(tmp_path / "inside" / "model.onnx")


def test_a_download_cache_of_links_loads(external, tmp_path):
    (tmp_path / "snapshot").mkdir()
    for index, file in enumerate(model_files(external)):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(file.with_name(f"blob{index}")))
    got = OnnxRunner(load_model(tmp_path / "snapshot" / "model.onnx")).run(FEED)["logits"]
    assert models.error(got, models.run(models.cnn(), FEED)["logits"]) < 1e-5


def test_index_limits_follow_inputs_to_their_smallest_table(load):
    proto = models.model(
        """(int32[4] ids, int64[4] positions, int64[4] mask) => (float[4, 8] y, float[50, 4] z, float[4] m) {
            wide = Cast <to = 7> (ids)
            words = Gather (table, wide)
            z = Gather <axis = 1> (table, wide)
            shifted = Add (positions, two)
            places = Gather (table, shifted)
            y = Add (words, places)
            m = Cast <to = 1> (mask)
        }""",
        table=models.weight(50, 8),
        two=2,
    )
    assert index_limits(load(proto)) == {"ids": 8, "positions": 48}
