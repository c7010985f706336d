"""The CUDA driver: GPUs, contexts, memory and other libraries' tensors. Nothing here uses TensorRT."""
