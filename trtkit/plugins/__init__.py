"""The plugins that come with trtkit, and standard ONNX in place of a model's plugin nodes."""
