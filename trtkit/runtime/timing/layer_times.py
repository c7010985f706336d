"""TensorRT's side of layer profiling: the `IProfiler` that forwards to a plain function."""

import sys
from collections.abc import Callable
from typing import Any

from trtkit.core.errors import InputError
from trtkit.runtime.callbacks import implement
from trtkit.runtime.inference.inspector import read_inspector


def _bindings(context: Any) -> Any:
    """Return the TensorRT that made a context. The user's program chose it, so it need not be trtkit's backend."""
    module = sys.modules.get(type(context).__module__)
    if not hasattr(module, "IProfiler") or not hasattr(context, "report_to_profiler"):
        raise InputError(f"A profiler attaches to TensorRT's IExecutionContext, not to {type(context).__name__}.")
    return module


def describe_layers(context: Any) -> dict[str, Any]:
    """Return the inspector's description of the engine behind a user's context."""
    return read_inspector(_bindings(context), context.engine)


def attach(context: Any, report: Callable[[str, float], None]) -> Any:
    """Make `report` the context's profiler. Keep the result alive for as long as the context runs."""
    adapter = implement(_bindings(context).IProfiler, {"report_layer_time": report})
    context.profiler = adapter
    return adapter
