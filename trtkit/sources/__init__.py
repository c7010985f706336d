"""A file, a folder, a hub name or a torch module becomes an ONNX file."""
