"""Caffe networks as ONNX models, without Caffe."""
