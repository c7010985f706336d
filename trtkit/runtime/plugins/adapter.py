"""A Plugin as TensorRT's IPluginV3, with its creator."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from trtkit.core.errors import TrtkitError, UnsupportedError
from trtkit.runtime.backend import Backend
from trtkit.runtime.callbacks import implement
from trtkit.runtime.dtypes import numpy_type
from trtkit.runtime.log import logger_of
from trtkit.runtime.plugins.base import Plugin, PluginTensor, create, fields_of, restore, save


@functools.cache
def creator_of(backend: Backend, kind: type[Plugin]) -> Any:
    """Return TensorRT's creator for a plugin class. The cache keeps it alive, as the registry needs."""
    trt = backend.trt
    # Bindings that predate numpy 2, such as 10.3's, silently repeat a field's first value.
    if trt.PluginField("", np.arange(2, dtype=np.int32), trt.PluginFieldType.INT32).data.tolist() != [0, 1]:
        raise UnsupportedError(
            f"{backend} misreads the fields of Python plugins under numpy {np.__version__}. Install numpy<2."
        )

    def create_plugin(name: str, fields: Any, phase: Any) -> Any:
        given = {field.name: field.data for field in fields}
        if phase == trt.TensorRTPhase.BUILD:
            return _adapt(backend, create(kind, given))
        return _adapt(backend, restore(kind, given["state"].tobytes() if "state" in given else b""))

    creator = _implement(backend, kind, (trt.IPluginCreatorV3One,), {"create_plugin": create_plugin})
    creator.name = kind.__name__
    creator.plugin_version = kind.plugin_version
    creator.plugin_namespace = kind.plugin_namespace
    types = {int: trt.PluginFieldType.INT32, float: trt.PluginFieldType.FLOAT32}
    entries = [(field.name, np.empty(0), types[field.element]) for field in fields_of(kind)]
    creator.field_names = _collection(trt, creator, entries)
    return creator


def _collection(trt: Any, owner: Any, entries: Sequence[tuple[str, Any, Any]]) -> Any:
    """Return a PluginFieldCollection. TensorRT copies only pointers, so `owner` keeps the names, data and fields."""
    fields = [trt.PluginField(trt.FallbackString(name), data, kind) for name, data, kind in entries]
    collection = trt.PluginFieldCollection(fields)
    owner._kept = fields, collection
    return collection


def _adapt(backend: Backend, plugin: Plugin) -> Any:
    trt = backend.trt

    def supports_format_combination(position: int, tensors: Any, num_inputs: int) -> bool:
        desc = tensors[position].desc
        if desc.format != trt.TensorFormat.LINEAR or desc.type != tensors[0].desc.type:
            return False
        return numpy_type(desc.type).name in plugin.dtypes

    def get_output_shapes(inputs: Any, shape_inputs: Any, expr_builder: Any) -> list[Any]:
        return [trt.DimsExprs(shape) for shape in output_expressions(trt, plugin, inputs, expr_builder)]

    def enqueue(input_descs: Any, output_descs: Any, inputs: Any, outputs: Any, workspace: int, stream: int) -> None:
        plugin.launch(list(map(_tensor, input_descs, inputs)), list(map(_tensor, output_descs, outputs)), stream)

    bases = trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime
    methods: dict[str, Callable[..., Any]] = {
        "get_capability_interface": lambda _: adapter,
        "clone": lambda: _adapt(backend, plugin),
        "attach_to_context": lambda _: _adapt(backend, plugin),
        "get_output_data_types": lambda types: [types[0]] * plugin.num_outputs,
        "get_output_shapes": get_output_shapes,
        "supports_format_combination": supports_format_combination,
        "configure_plugin": lambda *_: None,
        "on_shape_change": lambda *_: None,
        "set_tactic": lambda _: None,
        "get_fields_to_serialize": lambda: state,
        "enqueue": enqueue,
    }
    adapter = _implement(backend, type(plugin), bases, methods)
    adapter.plugin_name = type(plugin).__name__
    adapter.plugin_version = plugin.plugin_version
    adapter.plugin_namespace = plugin.plugin_namespace
    adapter.num_outputs = plugin.num_outputs
    saved = np.frombuffer(save(plugin), np.int8)
    state = _collection(trt, adapter, [("state", saved, trt.PluginFieldType.UNKNOWN)])
    return adapter


def _tensor(desc: Any, pointer: int) -> PluginTensor:
    dtype = numpy_type(desc.type).name
    # The scale means nothing unless TensorRT quantized the tensor.
    return PluginTensor(pointer, tuple(desc.dims), dtype, desc.scale if dtype == "int8" and desc.scale > 0 else 1.0)


def _implement(
    backend: Backend, kind: type[Plugin], bases: tuple[type, ...], methods: Mapping[str, Callable[..., Any]]
) -> Any:
    """Implement the interfaces, logging each exception first: the bindings fail the call but lose the reason."""

    def reporting(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except Exception as error:
            reason = str(error) if isinstance(error, TrtkitError) else f"{kind.__name__} failed with {error!r}."
            logger_of(backend).log(backend.trt.ILogger.Severity.ERROR, f"Plugin error: {reason}")
            raise

    return implement(bases, {name: functools.partial(reporting, function) for name, function in methods.items()})


def output_expressions(trt: Any, plugin: Plugin, inputs: Any, expr_builder: Any) -> list[list[Any]]:
    """Run the plugin's shape function on TensorRT's expressions for its inputs' sizes."""

    def expression(size: "Symbol | int") -> Any:
        return size.expression if isinstance(size, Symbol) else expr_builder.constant(int(size))

    def operator(operation: Any, reflected: bool = False) -> Callable[[Any, Any], Any]:
        def apply(self: Any, other: Any) -> Any:
            left, right = (other, self) if reflected else (self, other)
            return Symbol(expr_builder.operation(operation, expression(left), expression(right)))

        return apply

    @dataclass(eq=False)
    class Symbol:
        expression: Any

        __add__ = __radd__ = operator(trt.DimensionOperation.SUM)
        __mul__ = __rmul__ = operator(trt.DimensionOperation.PROD)
        __sub__ = operator(trt.DimensionOperation.SUB)
        __rsub__ = operator(trt.DimensionOperation.SUB, reflected=True)
        __floordiv__ = operator(trt.DimensionOperation.FLOOR_DIV)
        __rfloordiv__ = operator(trt.DimensionOperation.FLOOR_DIV, reflected=True)

    shapes = [[size.get_constant_value() if size.is_constant() else Symbol(size) for size in dims] for dims in inputs]
    return [list(map(expression, shape)) for shape in plugin.output_shapes(shapes)]
