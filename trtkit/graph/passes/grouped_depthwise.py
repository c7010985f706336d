"""Depthwise convolutions with large kernels, as grouped ones with zeros off the diagonal.

TensorRT 8.6 runs a 7 x 7 depthwise layer in FP32, between two reformats. Groups of 32 channels do 32 times the
arithmetic, but on tensor cores and with no reformat.
"""

import numpy as np
import onnx_ir as ir

from trtkit.graph.layers import is_large_depthwise, is_weighted, weight_of
from trtkit.graph.passes.rewriter import Rewriter

GROUP_SIZES = (32, 16, 8)  # 32 was the quickest for ConvNeXt-T on an H200, and tensor cores take 8 channels at a time


def group_depthwise(rewriter: Rewriter) -> int:
    """Group each large depthwise layer that runs in half precision. In FP32 the zeros would only cost time."""
    count = 0
    for conv in filter(is_weighted, rewriter.nodes("Conv")):
        weight, channels = weight_of(conv), conv.attributes.get_int("group", 1)
        size = next((size for size in GROUP_SIZES if channels % size == 0), 0)
        if size and is_large_depthwise(weight.shape, channels) and rewriter.is_half(conv):
            grouped = np.zeros((channels, size, *weight.shape[2:]), weight.dtype)
            grouped[np.arange(channels), np.arange(channels) % size] = weight[:, 0]
            conv.replace_input_with(1, rewriter.constant(f"{conv.name}/grouped", grouped))
            conv.attributes["group"] = ir.AttrInt64("group", channels // size)
            count += 1
    return count
