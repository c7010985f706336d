"""Standard ONNX in place of plugin nodes, so that a model can be calibrated and checked on the CPU."""

from collections.abc import Sequence

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.graph.edit import Editor, name_of
from trtkit.graph.inference import is_standard
from trtkit.graph.normal_form import normalize
from trtkit.plugins.max_pool import MaxPoolPlugin
from trtkit.runtime.plugins.base import Plugin, create
from trtkit.runtime.plugins.files import plugins_in
from trtkit.spec.options import is_python


def substitute(model: ir.Model, plugin_paths: Sequence[PathLike] = ()) -> ir.Model:
    """Return a copy in which each plugin that has an equivalent is replaced by it. Every tensor keeps its name."""
    model = model.clone()
    if plugins := plugin_nodes(model, plugin_paths):
        editor = Editor(model)
        for node, plugin in plugins.items():
            _replace(node, plugin, editor)
        normalize(model)
    return model


def plugin_nodes(model: ir.Model, plugin_paths: Sequence[PathLike] = ()) -> dict[ir.Node, Plugin]:
    """Return the nodes that a Python plugin implements. An attribute that does not suit its plugin is an error."""
    custom = [node for node in model.graph.all_nodes() if not is_standard(node)]
    if not custom:
        return {}
    # A shared library may have a MaxPoolPlugin of its own, which computes something else.
    kinds: list[type[Plugin]] = [MaxPoolPlugin] if all(map(is_python, plugin_paths)) else []
    kinds += [kind for path in filter(is_python, plugin_paths) for kind in plugins_in(path)]
    known = {(kind.__name__, kind.plugin_version, kind.plugin_namespace): kind for kind in kinds}
    plugins = {}
    for node in custom:
        values = {name: attribute.value for name, attribute in node.attributes.items()}
        key = node.op_type, str(values.get("plugin_version", "1")), str(values.get("plugin_namespace", ""))
        if key in known:
            try:
                plugins[node] = create(known[key], values)
            except InputError as error:
                raise InputError(f"Node '{node.name}': {error}") from error
    return plugins


def _replace(node: ir.Node, plugin: Plugin, editor: Editor) -> None:
    inputs = [name_of(value) if value else "" for value in node.inputs]
    outputs = [name_of(value) for value in node.outputs]
    protos = plugin.equivalent(inputs, outputs)
    if not protos:
        return
    subject = f"The ONNX equivalent of {node.op_type} for node '{node.name}'"
    values = {"": None, **dict(zip(inputs, node.inputs, strict=True))}
    nodes = []
    for index, proto in enumerate(protos, 1):
        if unknown := [name for name in proto.input if name not in values]:
            raise InputError(f"{subject} reads '{unknown[0]}' before anything writes it.")
        operands = [values[name] for name in proto.input]
        results = [ir.val(name if name in outputs else editor.name(f"{node.name}/{name}")) for name in proto.output]
        values |= {name: value for name, value in zip(proto.output, results, strict=True) if name}
        attributes = [ir.serde.deserialize_attribute(attribute) for attribute in proto.attribute]
        name = node.name if index == len(protos) else editor.name(f"{node.name}/{proto.op_type}")
        nodes.append(ir.Node(proto.domain, proto.op_type, operands, attributes, outputs=results, name=name))
    written = [value for name in outputs if (value := values.get(name)) is not None]
    if len(written) < len(outputs):
        raise InputError(f"{subject} must write each of {', '.join(outputs)}.")
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], nodes, node.outputs, written)
