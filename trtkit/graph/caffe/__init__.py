"""Caffe networks as ONNX models, without Caffe."""

from trtkit.graph.caffe.network import convert
from trtkit.graph.caffe.reading import find_weights

__all__ = ["convert", "find_weights"]
