"""Running a model on the CPU with onnxruntime: the float reference, and the simulation of Q/DQ."""

import gc
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from onnx_ir.passes.common import LiftSubgraphInitializersToMainGraphPass

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.names import suggest
from trtkit.core.threads import thread_count
from trtkit.execution.half_simulation import simulate_half
from trtkit.execution.noise import fix_noise
from trtkit.execution.runner import Runner
from trtkit.execution.stages import StagedSession
from trtkit.execution.weight_pairs import fold_weight_pairs
from trtkit.graph.edit import all_values, name_of, remove_node, tensors
from trtkit.graph.normal_form import drop_unused_weights
from trtkit.graph.ops import HALF_TYPES
from trtkit.graph.weights import is_big, is_large, skeleton

_SETTINGS = {
    # Q/DQ pairs stay as they are, in floating point: no integer kernels, no quantized biases, no merged pairs.
    "session.disable_quant_qdq": "1",
    "session.disable_double_qdq_remover": "1",
    "session.intra_op.allow_spinning": "0",
}
CUDA = "CUDAExecutionProvider"
_CUDA_SETTINGS = {
    "use_tf32": 0,  # whose rounding would be counted as the layers'
    # Many sessions are open at once, and each runs only a few times.
    "cudnn_conv_algo_search": "HEURISTIC",
    "cudnn_conv_use_max_workspace": 0,
    "arena_extend_strategy": "kSameAsRequested",
}
# It drops a Relu before an FP8 QuantizeLinear, as if that type had no negative numbers. 1.23 also gives a MaxPool the
# Pad before it, whose zeros then no longer beat negative values.
WRONG_REWRITES = {"ReluQuantRewrite", "ClipQuantRewrite", "Pad_Fusion"}


class CannotRun(UnsupportedError):
    """onnxruntime lacks something that the model uses, such as a TensorRT plugin."""


class OnnxRunner(Runner):
    """Computes `outputs`, which are any of the main graph's tensors, or else the model's own outputs.

    Each input is converted to the type that the model declares. The cores are shared between the `workers`,
    of which a large model has only one. A model that `is_stage` is one of many that are open at once.
    With the index of a `gpu` it runs there, or raises CannotRun.
    """

    def __init__(
        self,
        model: ir.Model,
        outputs: Sequence[str] | None = None,
        workers: int = 1,
        is_stage: bool = False,
        gpu: int | None = None,
    ) -> None:
        known = {**model.graph.initializers, **tensors(model)}
        self.workers = workers = 1 if is_large(model) else workers
        self._types = {name_of(value): value.dtype.numpy() for value in model.graph.inputs if value.dtype}
        self.outputs = list(dict.fromkeys(map(name_of, model.graph.outputs) if outputs is None else outputs))
        for name in self.outputs:
            if name not in known:
                raise InputError(f"The model has no tensor '{name}'. {suggest(name, known)}")
        self._computed = [name for name in self.outputs if not known[name].is_graph_input()]
        part = part_for(model, self._computed)
        self._inputs = [name_of(value) for value in part.graph.inputs]
        # The half-precision tensors that cross the boundary as float32.
        self._widened: dict[str, np.dtype[Any]] = {}
        if not self._computed:
            return
        halves = {value: value.dtype for value in all_values(part) if value.dtype in HALF_TYPES}
        # onnxruntime silently computes FP16 in FP32, and has few BF16 kernels, so both are simulated.
        if not all(map(_is_rounding, halves)):
            self._widened = {name_of(value): dtype.numpy() for value, dtype in halves.items() if dtype is not None}
            part = simulate_half(part)
        # Its fusions swallow casts, and with them the rounding and overflow that are being simulated.
        self._session, self._weights = _open(part, workers, is_stage, gpu, optimize=not halves)

    def run(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        for name in (*self._inputs, *set(self.outputs).difference(self._computed)):
            if name not in feed:
                raise InputError(f"The data has nothing for the input '{name}'.")
        with np.errstate(all="ignore"):
            results = {name: np.asarray(array, self._types.get(name)) for name, array in feed.items()}
        if self._computed:
            given = {name: results[name] for name in self._inputs}
            for name in given.keys() & self._widened.keys():
                given[name] = given[name].astype(np.float32)
            try:
                arrays = self._session.run(self._computed, given)
            except Exception as error:  # onnxruntime's errors share no narrower base.
                raise TrtkitError(f"onnxruntime failed to run the model on this data: {_reason(error)}.") from error
            for name, array in zip(self._computed, arrays, strict=True):
                results[name] = array.astype(self._widened[name]) if name in self._widened else array
        return {name: results[name] for name in self.outputs}


def _is_rounding(value: ir.Value) -> bool:
    """Return whether a half-precision tensor lives only between two casts."""
    nodes = [value.producer(), *value.consumers()]
    return not value.is_graph_output() and all(node is not None and node.op_type == "Cast" for node in nodes)


def part_for(model: ir.Model, outputs: Sequence[str]) -> ir.Model:
    """Return a copy with only what the outputs need, and without declared shapes, which may be stale, or noise."""
    model = model.clone()
    fix_noise(model)
    graph = model.graph
    known = {**graph.initializers, **tensors(model)}
    graph.outputs[:] = [known[name] for name in outputs]
    for node in reversed(graph):
        for value in node.outputs:
            value.shape = None
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            remove_node(node)
    fold_weight_pairs(model)
    drop_unused_weights(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]
    # onnxruntime takes arrays only for the main graph's weights.
    LiftSubgraphInitializersToMainGraphPass()(model)
    return model


def _open(model: ir.Model, workers: int, is_stage: bool, gpu: int | None, optimize: bool) -> tuple[Any, list[Any]]:
    """Open a session, and return it with the arrays that must outlive it."""
    proto, omitted = skeleton(model, lambda tensor: is_big(tensor) and tensor.dtype.numpy().isbuiltin == 1)
    for opset in proto.opset_import:
        # Opset 22 only adds BF16 types, and onnxruntime has not registered all its kernels for it.
        if not opset.domain and opset.version == 22:
            opset.version = 21
    # Exporters stamp their newest IR version on models that use nothing from it.
    needed = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    proto.ir_version = min(proto.ir_version, max(needed, 10))
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = _level(model) if optimize else ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    # Left alone, onnxruntime counts the machine's cores, not those that a container may use.
    options.intra_op_num_threads = max(1, thread_count() // workers)
    for key, setting in _SETTINGS.items():
        options.add_session_config_entry(key, setting)
    # Graphs are reference cycles, so those of earlier runners would keep their weights until a full collection.
    if sum(tensor.nbytes for tensor in omitted.values()) > 64 << 20:
        gc.collect()
    # Or each stage would keep all that it ever needed.
    options.enable_cpu_mem_arena = not (is_stage or is_large(model))
    if is_large(model):
        return StagedSession(model, proto, omitted, partial(_session, options, gpu)), []
    arrays = [np.require(tensor.numpy(), requirements=["C", "A"]) for tensor in omitted.values()]
    values = [ort.OrtValue.ortvalue_from_numpy(array) for array in arrays]
    if values:
        options.add_external_initializers(list(omitted), values)
    return _session(options, gpu, proto), [arrays, values]


def _level(model: ir.Model) -> Any:
    """Return how far to optimize.

    The last level re-lays convolutions' weights. That makes opening ResNet-50 six times slower and running it a tenth
    faster, but it halves the time of EfficientNet-B0, whose convolutions are depthwise.
    """
    grouped = any(node.op_type == "Conv" and node.attributes.get_int("group", 1) > 1 for node in model.graph)
    return ort.GraphOptimizationLevel.ORT_ENABLE_ALL if grouped else ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED


def _session(options: Any, gpu: int | None, proto: onnx.ModelProto) -> Any:
    first = [] if gpu is None else [(CUDA, {"device_id": gpu, **_CUDA_SETTINGS})]
    try:
        session = ort.InferenceSession(
            proto.SerializeToString(),
            options,
            providers=[*first, "CPUExecutionProvider"],
            enable_fallback=0,
            disabled_optimizers=WRONG_REWRITES,
        )
    except Exception as error:
        # It also refuses some valid models, so whether this one is invalid is for TensorRT's parser to say.
        raise CannotRun(f"onnxruntime cannot run this model: {_reason(error)}.") from error
    if first and CUDA not in session.get_providers():
        raise CannotRun("onnxruntime cannot load CUDA or cuDNN.")
    return session


def _reason(error: Exception) -> str:
    """Return the message without its status code and C++ source location."""
    text = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    text = re.sub(r"\S+\.(?:cc|h|cpp):\d+ [^(]*\(.*?\)(?: const)? (?:.*? was false\. )?", "", text)
    return text[:400].rstrip(". ")
