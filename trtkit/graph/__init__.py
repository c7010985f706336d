"""Loading, rewriting, running and saving ONNX graphs. Nothing here knows TensorRT."""
