"""Running a search's stages with onnxruntime's CUDA provider, where `onnxruntime-gpu` is installed.

Only trials run there. The check that a gate rests on stays on the CPU, and so does a stage that fails on the GPU.
"""

import logging
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import TrtkitError
from trtkit.execution.onnx_runner import CUDA, OnnxRunner
from trtkit.execution.runner import Runner
from trtkit.graph.weights import is_large

log = logging.getLogger(__name__)

GPU_WORKERS = 4  # batches at once, each with its own tensors in the GPU's memory
_WARNING, _FATAL = 2, 4  # onnxruntime's levels, of which the first is its default


def open_stage(model: ir.Model, workers: int, gpu: int | None) -> Runner:
    """Open a stage on the GPU with this index if that works, and otherwise on the CPU.

    A large model's weights are inputs, which would cross to the GPU for every batch.
    """
    if gpu is None or is_large(model) or not _cuda_works(gpu):
        return OnnxRunner(model, None, workers, is_stage=True)
    return _GpuFirst(model, min(workers, GPU_WORKERS), gpu)


@cache
def _cuda_works(gpu: int) -> bool:
    """Try a convolution. The provider is listed even where its libraries or the driver are missing."""
    if CUDA not in ort.get_available_providers():
        return False
    ones = np.ones((1, 1, 2, 2), np.float32)
    source = ir.val("x", ir.DataType.FLOAT, ones.shape)
    node = ir.node("Conv", [source, source], outputs=[ir.val("y", ir.DataType.FLOAT)], name="probe")
    model = ir.Model(ir.Graph([source], node.outputs, nodes=[node], opset_imports={"": 13}, name="probe"), ir_version=8)
    ort.set_default_logger_severity(_FATAL)  # or it prints three coloured lines of its own for a missing library
    try:
        return bool(OnnxRunner(model, gpu=gpu).run({"x": ones})["y"].item() == ones.size)
    except TrtkitError as error:
        log.info("The search runs on the CPU, since onnxruntime's CUDA provider does not work here. %s", error)
        return False
    finally:
        ort.set_default_logger_severity(_WARNING)


class _GpuFirst(Runner):
    """A stage on the GPU until anything fails there, as it does when the memory is full."""

    def __init__(self, model: ir.Model, workers: int, gpu: int) -> None:
        self._model, self.workers, self._on_gpu = model, workers, None
        try:
            self._on_gpu = OnnxRunner(model, None, workers, is_stage=True, gpu=gpu)
        except TrtkitError as error:
            log.debug("A stage opens on the CPU: %s", error)

    @cached_property
    def _on_cpu(self) -> Runner:
        return OnnxRunner(self._model, None, self.workers, is_stage=True)

    def run(self, feed: Arrays) -> dict[str, Array]:
        if runner := self._on_gpu:
            try:
                return runner.run(feed)
            except TrtkitError as error:
                log.debug("A stage goes on with the CPU: %s", error)
                self._on_gpu = None
        return self._on_cpu.run(feed)
