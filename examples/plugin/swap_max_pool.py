"""Replace a model's MaxPool nodes with MaxPoolPlugin, then build it with TensorRT 10 or later:

python swap_max_pool.py model.onnx swapped.onnx
trtkit build swapped.onnx --plugin plugin.py --int8 --images photos/
"""

import argparse

import onnx

DOMAIN = "trt.plugins"


def swap(model: onnx.ModelProto) -> tuple[onnx.ModelProto, int]:
    """The new model, and the number of nodes replaced. Those that the plugin cannot compute stay as they are."""
    # ONNX cannot infer types through a plugin, so record them while it still can.
    model = onnx.shape_inference.infer_shapes(model)
    count = 0
    for node in model.graph.node:
        if node.op_type != "MaxPool" or len(node.output) > 1:
            continue
        given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        plain = {"ceil_mode": 0, "dilations": [1, 1], "auto_pad": b"NOTSET"}
        if len(given["kernel_shape"]) != 2 or any(given.get(name, value) != value for name, value in plain.items()):
            continue
        replacement = onnx.helper.make_node(
            "MaxPoolPlugin",
            node.input,
            node.output,
            node.name,
            domain=DOMAIN,
            kernel_shape=given["kernel_shape"],
            strides=given.get("strides", [1, 1]),
            pads=given.get("pads", [0, 0, 0, 0]),
            pType=0,
        )
        node.CopyFrom(replacement)
        count += 1
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        model.opset_import.add(domain=DOMAIN, version=1)
    return model, count


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("output")
    arguments = parser.parse_args()
    swapped, count = swap(onnx.load(arguments.model))
    onnx.save(swapped, arguments.output)
    print(f"Replaced {count} MaxPool nodes.")
