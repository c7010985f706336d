"""An engine as a test sees it: what the builder was given, how it is to behave, and what it has run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import tensorrt_rtx as rtx

from trtkit.execution.onnx_runner import OnnxRunner


def log_error(logger, message):
    logger.log(rtx.ILogger.Severity.ERROR, f"Error Code 1: {message}")


class Tensor(NamedTuple):
    dtype: rtx.DataType
    shape: tuple
    holds_shape: bool


@dataclass(eq=False, repr=False)
class BuiltEngine:
    # What the builder was given. `layers` has the type of each layer's output, and `pinned` the precisions set by hand.
    name: str
    model: onnx.ModelProto
    strongly_typed: bool
    flags: set
    parser_flags: set
    pinned: dict
    config: Any
    targets: list
    inputs: dict
    outputs: dict
    layers: dict
    debug_tensors: list
    profiles: list
    shape_values: list
    builder: Any
    calibration_cache: bytes | None = None
    calibration_batches: list = field(default_factory=list)
    # The nodes that were not in the timing cache.
    timed: set = field(default_factory=set)
    # None if the build failed.
    plan: bytes | None = None

    # How it behaves. `spoil` may alter each output, and `pace` maps the number of a run to a factor on its time.
    spoil: Callable = lambda name, array: array
    pace: Callable = lambda run: 1
    times: list = field(default_factory=list)
    information: dict = field(default_factory=dict)
    enqueue_ms: float = 0.02
    capturable: bool = True
    format: str = "LINEAR"
    profile_in_use: bool = False

    # What it has run. `shapes` has the inputs' shapes, once for each new feed.
    runs: int = 0
    shapes: list = field(default_factory=list)
    contexts: list = field(default_factory=list)

    def __post_init__(self):
        """Each node is a layer, and together they take a millisecond."""
        names = [node.name or node.output[0] for node in self.model.graph.node]
        self.times = [(name, 1 / len(names)) for name in names]
        self.information = {"Layers": [{"Name": name, "Metadata": f"[ONNX Layer: {name}]"} for name in names]}
        self._runners = {}

    @property
    def latency_ms(self):
        return sum(ms for _, ms in self.times)

    @latency_ms.setter
    def latency_ms(self, total):
        factor = total / self.latency_ms
        self.times = [(name, ms * factor) for name, ms in self.times]

    def compute(self, feed, names):
        if (names := tuple(names)) not in self._runners:
            self._runners[names] = OnnxRunner(ir.from_proto(self.model), names)
        return self._runners[names].run(feed)
