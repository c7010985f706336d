"""The front and back ends, in operators that every TensorRT has: no plugin, and no shape that depends on the data."""
