"""Python plugins, plugin libraries and TensorRT's registry."""
