"""Build checked TensorRT engines, then profile and debug them.

The names in `__init__.pyi` are the public API; every module path is private. They load on first use, so importing
trtkit imports neither TensorRT, CUDA nor onnx.
"""

__version__ = "0.3.0"


def __getattr__(name: str) -> object:
    # Even the loader waits: the command cannot handle Ctrl-C until this file has run.
    import lazy_loader

    find, _, names = lazy_loader.attach_stub(__name__, __file__)
    globals().update(__getattr__=find, __all__=names)
    return names if name == "__all__" else find(name)


def __dir__() -> list[str]:
    from trtkit import __all__

    return list(__all__)
