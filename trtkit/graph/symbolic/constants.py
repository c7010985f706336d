"""Computing a node whose operands are all known."""

from collections.abc import Sequence

import onnx
import onnx_ir as ir
import onnxruntime as ort

from trtkit.core.arrays import Array


def node_proto(node: ir.Node) -> onnx.NodeProto:
    """Return the node with its operands and results named by their positions, since a new one may have no names."""
    inputs = ["" if value is None else f"input{index}" for index, value in enumerate(node.inputs)]
    outputs = ["" if value.name == "" else f"output{index}" for index, value in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op_type, inputs, outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    return proto


def compute(node: ir.Node, operands: Sequence[Array | None], opset: int) -> list[Array | None]:
    """Return the node's results from onnxruntime, with None for each that it cannot give as an array."""
    proto = node_proto(node)
    feed = {name: array for name, array in zip(proto.input, operands, strict=True) if array is not None}
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in feed.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output if name]
    opsets = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph([proto], "constant", inputs, outputs), opset_imports=opsets
    )
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads, options.enable_cpu_mem_arena = 4, 1, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        results = dict(zip(filter(None, proto.output), session.run(None, feed), strict=True))
    except Exception:  # onnxruntime's errors share no narrower base
        results = {}
    return [results[name] if hasattr(results.get(name), "dtype") else None for name in proto.output]
