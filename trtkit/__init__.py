"""Build checked TensorRT engines, then profile and debug them.

The names in `__init__.pyi` are the public API; every module path is private. They load on first use, so importing
trtkit imports neither TensorRT, CUDA nor onnx.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
