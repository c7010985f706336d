"""The only importers of TensorRT, pycuda and CUDA, each on first use."""
