import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import trtkit
from tests.support import bindings, models
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.graph.edit import tensors
from trtkit.graph.load import load_model
from trtkit.plugins.equivalents import substitute
from trtkit.runtime.plugins.adapter import output_expressions
from trtkit.runtime.plugins.base import create, fields_of, restore, save
from trtkit.runtime.plugins.files import plugins_in
from trtkit.runtime.plugins.registry import load_plugins, require_op

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
WINDOW = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 2, 1)}
GATE = """
from __future__ import annotations
from dataclasses import dataclass
from onnx.helper import make_node
import trtkit

@dataclass(frozen=True)
class Gate(trtkit.Plugin):
    beta: float = 1.0

    def output_shapes(self, inputs):
        return inputs

    def launch(self, inputs, outputs, stream):
        raise NotImplementedError

    def equivalent(self, inputs, outputs):
        return [
            make_node("Constant", [], ["beta"], value_float=self.beta),
            make_node("Mul", [inputs[0], "beta"], ["scaled"]),
            make_node("Sigmoid", ["scaled"], outputs),
        ]
"""


def written(folder, text, name="plugin.py"):
    (folder / name).write_text(text)
    return folder / name


def loaded(folder, text):
    return load_model(models.save(models.model(text), folder / "model.onnx"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"strides": None}, "'strides' .* is missing"),
        ({"kernel_shape": [3]}, "'kernel_shape' .* 1 values, where it needs 2"),
        ({"pType": [0, 1]}, "'pType' .* 2 values"),
        ({"pads": [1, 1, 1]}, "'pads' .* two or four"),
        ({"pads": [0, 2]}, "'pads' .* less than the kernel"),
        ({"strides": [1, 0]}, "'strides' .* positive"),
        ({"strides": [1.5, 1]}, "'strides' .* integers"),
        ({"strides": [2**40, 1]}, "'strides' .* int32"),
        ({"pType": "max"}, "'pType' .* integers"),
        ({"pType": 2}, "'pType' .* 0 for the maximum"),
    ],
)
def test_a_bad_field_is_named(change, message):
    with pytest.raises(InputError, match=message):
        create(trtkit.MaxPoolPlugin, {name: value for name, value in (WINDOW | change).items() if value is not None})


def test_state_is_restored_whole_or_refused():
    plugin = trtkit.MaxPoolPlugin(**WINDOW, pType=1)
    state = save(plugin)
    assert restore(trtkit.MaxPoolPlugin, state) == plugin
    for length in range(len(state)):
        with pytest.raises(InputError, match="cut short"):
            restore(trtkit.MaxPoolPlugin, state[:length])
    for change in ({"version": 2}, {"plugin_version": "2"}, {"fields": WINDOW}):
        with pytest.raises(InputError, match="another version"):
            restore(trtkit.MaxPoolPlugin, json.dumps(json.loads(state) | change).encode())


def test_fields_must_be_declared_and_typed():
    class Undecorated(trtkit.MaxPoolPlugin):
        extra: int = 0

    @dataclass(frozen=True)
    class Listed(trtkit.MaxPoolPlugin):
        extra: list[int] = ()

    with pytest.raises(InputError, match=r"'extra'.*@dataclass"):
        fields_of(Undecorated)
    with pytest.raises(InputError, match=r"'extra'.*tuple"):
        fields_of(Listed)


def test_shape_function_builds_expressions_for_dynamic_sizes(rtx):
    def size(value, constant=False):
        return SimpleNamespace(value=value, is_constant=lambda: constant, get_constant_value=lambda: value)

    def operation(kind, a, b):
        a, b = a.value, b.value
        return size({"SUM": a + b, "SUB": a - b, "PROD": a * b, "FLOOR_DIV": a // (b or 1)}[kind.name])

    def shapes(plugin):
        builder = SimpleNamespace(constant=size, operation=operation)
        [shape] = output_expressions(rtx.trt, plugin, [[size(5), size(3, True), size(11), size(8, True)]], builder)
        return [item.value for item in shape]

    assert shapes(trtkit.MaxPoolPlugin(**WINDOW)) == [5, 3, 6, 8]
    reflected = SimpleNamespace(output_shapes=lambda inputs: [[9 - inputs[0][0], 20 // inputs[0][0], 2 * inputs[0][2]]])
    assert shapes(reflected) == [4, 4, 22]


@pytest.mark.parametrize("version", bindings.VERSIONS)
def test_creator_round_trips_under_the_real_bindings(version):
    if version == "10.3" and not np.__version__.startswith("1."):
        pytest.skip("the bindings of 10.3 need numpy 1")
    bindings.run(
        version,
        f"""
        import gc
        import numpy as np
        import tensorrt as trt
        import trtkit
        from trtkit.runtime.backend import load_backend
        from trtkit.runtime.log import collect_errors
        from trtkit.runtime.plugins.adapter import creator_of

        def churn():
            gc.collect()
            return [trt.PluginField("x" * 9, np.zeros(40, np.int32), trt.PluginFieldType.INT32) for _ in range(99)]

        def make(phase, kind=trt.PluginFieldType.INT32, **arrays):
            fields = [trt.PluginField(trt.FallbackString(name), array, kind) for name, array in arrays.items()]
            # Called on the base class, this goes through C++ and back, as TensorRT's own call does.
            return trt.IPluginCreatorV3One.create_plugin(creator, "pool", trt.PluginFieldCollection(fields), phase)

        def desc(dims, kind=trt.DataType.INT8, scale=0.5, layout=trt.TensorFormat.LINEAR):
            result = trt.DynamicPluginTensorDesc()
            result.desc.dims, result.desc.type, result.desc.scale, result.desc.format = dims, kind, scale, layout
            return result

        launches = []

        class MaxPoolPlugin(trtkit.MaxPoolPlugin):
            run_kernel = staticmethod(lambda ptx, *rest: launches.append(rest))

        creator = creator_of(load_backend(), MaxPoolPlugin)
        churn()
        assert (creator.name, creator.plugin_version, creator.plugin_namespace) == ("MaxPoolPlugin", "1", "")
        listed = [(field.name, field.type.name) for field in creator.field_names]
        assert listed == [(name, "INT32") for name in ("kernel_shape", "strides", "pads", "pType")], listed

        window = {{name: np.array(sizes, np.int32) for name, sizes in {WINDOW}.items()}}
        built = make(trt.TensorRTPhase.BUILD, **window, pType=np.ones(1, np.int32)).clone()
        for capability in trt.PluginCapabilityType.__members__.values():
            # In 10.3 the base's method does not lead to C++.
            owner = type(built) if "{version}" == "10.3" else trt.IPluginV3
            assert owner.get_capability_interface(built, capability) is built
        assert (built.plugin_name, built.plugin_version, built.num_outputs) == ("MaxPoolPlugin", "1", 1)
        assert built.get_output_data_types([trt.DataType.HALF]) == [trt.DataType.HALF]
        x, half = desc((2, 3, 11, 8)), desc((2, 3, 11, 8), trt.DataType.HALF)
        others = [half, desc((1,), layout=trt.TensorFormat.CHW4)]
        assert all(built.supports_format_combination(1, [same, same], 1) for same in (x, half))
        assert not any(built.supports_format_combination(1, [x, other], 1) for other in others)
        assert not built.supports_format_combination(0, [desc((1,), trt.DataType.INT32)] * 2, 1)

        fields = built.get_fields_to_serialize()
        churn()
        [(name, kind, state)] = [(field.name, field.type, field.data) for field in fields]
        restored = make(trt.TensorRTPhase.RUNTIME, kind, **{{name: state}}).attach_to_context(None)
        restored.enqueue([x.desc], [desc((2, 3, 6, 8), scale=0.25).desc], [100], [200], 0, 77)
        arguments = [100, 200, 288, 11, 8, 6, 8, 3, 2, 2, 1, 1, 0, 1, 2.0]
        assert launches == [("pool_int8", 2, 256, arguments, 77)], launches

        with collect_errors() as errors:
            assert make(trt.TensorRTPhase.RUNTIME, kind, **{{name: state[:-1]}}) is None
            assert make(trt.TensorRTPhase.BUILD, kernel_shape=window["kernel_shape"]) is None
        assert "cut short" in errors[0] and "'strides'" in errors[1], errors
        """,
    )


def test_bindings_that_misread_fields_are_refused():
    source = """
        import trtkit
        from trtkit.runtime.backend import load_backend
        from trtkit.runtime.plugins.adapter import creator_of
        try:
            creator_of(load_backend(), trtkit.MaxPoolPlugin)
        except trtkit.UnsupportedError as error:
            print(error)
    """
    assert ("numpy<2" in bindings.run("10.3", source)) != np.__version__.startswith("1.")


def test_example_swaps_pools_and_the_equivalent_swaps_them_back(tmp_path, monkeypatch):
    original, swapped = models.save(models.cnn(), tmp_path / "a.onnx"), tmp_path / "b.onnx"
    monkeypatch.setattr(sys, "argv", ["swap", str(original), str(swapped)])
    runpy.run_path(str(EXAMPLE / "swap_max_pool.py"), run_name="__main__")
    onnx.checker.check_model(swapped, full_check=True)
    model = load_model(swapped)
    plain = substitute(model, [EXAMPLE / "plugin.py"])
    assert [node.op_type for node in model.graph if "Pool" in node.op_type][:1] == ["MaxPoolPlugin"]
    assert list(tensors(plain)) == list(tensors(model))
    assert [node.name for node in plain.graph] == [node.name for node in model.graph]
    feed = {"input": models.normal(2, 3, 16, 16)}
    np.testing.assert_array_equal(models.run(ir.to_proto(plain), feed)["logits"], models.run(original, feed)["logits"])


def test_an_equivalent_of_several_nodes_can_be_used_twice(tmp_path):
    model = loaded(tmp_path, "(float[4] x) => (float[4] y) { a = Gate <beta = 2.0> (x)  y = Gate (a) }")
    x = models.normal(4)
    got = models.run(ir.to_proto(substitute(model, [written(tmp_path, GATE)])), {"x": x})
    np.testing.assert_allclose(got["y"], 1 / (1 + np.exp(-1 / (1 + np.exp(-2 * x)))), rtol=1e-5)


def test_nodes_of_other_plugins_are_left_alone(tmp_path):
    body = 'a = MaxPoolPlugin (x)  y = Gate <plugin_version = "2"> (a)'
    model = loaded(tmp_path, f"(float[4] x) => (float[4] y) {{ {body} }}")
    kept = substitute(model, [written(tmp_path, GATE), "libpool.so"])
    assert [node.op_type for node in kept.graph] == ["MaxPoolPlugin", "Gate"]
    with pytest.raises(InputError, match="Node 'a_node': The field 'kernel_shape'"):
        substitute(model, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(0)", "SystemExit"),
        (GATE.replace("def launch", "def lunch"), "Gate .* lacks launch"),
    ],
    ids=range(3),
)
def test_a_broken_plugin_file_is_explained(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        plugins_in(written(tmp_path, text))


def test_rtx_refuses_a_python_plugin_without_running_it(rtx, tmp_path):
    with pytest.raises(UnsupportedError, match=r"Python plugins.*TensorRT 10"):
        load_plugins(rtx, [written(tmp_path, "raise RuntimeError")])


def test_a_bad_library_is_explained(rtx, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load_plugins(rtx, [tmp_path / "absent.so"])
    with pytest.raises(InputError, match="does not load"):
        load_plugins(rtx, [written(tmp_path, "no library", "text.so")])


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_a_library_without_plugins_is_pointed_out_once(rtx, tmp_path, caplog):
    library = tmp_path / "libempty.so"
    subprocess.run(["gcc", "-shared", "-o", library, written(tmp_path, "int nothing;", "empty.c")], check=True)
    load_plugins(rtx, [library, library])
    assert caplog.text.count("registered no new plugin") == 1


def test_a_missing_op_says_what_supplies_it(rtx):
    for op in ("Conv", "ROIAlign_TRT", "TRT_FP8QuantizeLinear", "SimplifiedLayerNormalization"):
        require_op(rtx, op)
    with pytest.raises(UnsupportedError, match=r"EfficientNMS_TRT.*pip install tensorrt"):
        require_op(rtx, "EfficientNMS_TRT")
    with pytest.raises(UnsupportedError, match="Python plugins, such as MaxPoolPlugin"):
        require_op(rtx, "MaxPoolPlugin")
    with pytest.raises(InputError, match=r"MyOp.*--plugin"):
        require_op(rtx, "MyOp")
