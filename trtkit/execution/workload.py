"""A float model with its shapes and data: what every later step works on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from trtkit.core.ends import Ends
from trtkit.core.shapes import Dims, ShapeProfile
from trtkit.core.threads import thread_count
from trtkit.data.dataset import Dataset
from trtkit.data.samples import fixed_batch
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runner import Runner
from trtkit.graph.attention import find_attention
from trtkit.graph.edit import name_of, reads, tensors, with_inner
from trtkit.graph.inference import is_standard
from trtkit.graph.layers import WeightedLayer, before_layers, find_layers, is_recurrent, is_weighted, recurrent_work
from trtkit.graph.origins import origins_of
from trtkit.graph.passes import Pass
from trtkit.graph.passes.rewriter import Setting
from trtkit.plugins.equivalents import substitute
from trtkit.spec.data import Data, FoundImages
from trtkit.spec.options import BuilderOptions

WORKER_BUDGET = 1536 << 20  # bytes of activations in all workers together
# The multiply-adds that take as long as all else that is done to one element of a layer's input. YOLOX-nano, with 0.5
# billion multiply-adds and 11 million such elements, takes a sixth of the time of DINOv2-S, with 5.5 and 11.
ELEMENT_WORK = 50


@dataclass(frozen=True)
class Workload:
    """A model to build: the `original`, and as `model` after the optimizer's `rewrites`. `digest` hashes its `files`.

    The original is in FP32, and has only operators that TensorRT can build. `half_nodes` are those that its file has in
    half precision, and `removed_nodes` those of its file that it lacks. The `late_passes` are still to run, in
    that `setting`, once the model has its precision.
    """

    original: ir.Model
    model: ir.Model
    profiles: list[ShapeProfile]
    source: Data
    options: BuilderOptions
    files: Sequence[Path]
    digest: str
    open_data: Callable[[], Dataset]
    rewrites: Mapping[str, int] = field(default_factory=dict)
    half_nodes: Mapping[str, ir.DataType] = field(default_factory=dict)
    removed_nodes: Sequence[str] = ()
    late_passes: Sequence[Pass] = ()
    setting: Setting = field(default_factory=Setting)
    found: FoundImages | None = None  # the preprocessing of pictures that were given none
    gpu: int | None = None  # the one that onnxruntime may use for a search
    ends: Ends = field(default_factory=Ends)  # which the model gets last, on its way to the compiler

    @property
    def data(self) -> Dataset:
        """The data, opened on first use, which an FP32 build may never make, and only once, as an iterable is spent."""
        return self.open_data()

    def runnable(self, model: ir.Model) -> ir.Model:
        """Return the model, or a rewriting of it, with ONNX equivalents in place of its plugins."""
        return model if all(map(is_standard, model.graph.all_nodes())) else substitute(model, self.options.plugins)

    def runner(self, model: ir.Model, outputs: Sequence[str] | None = None, samples: int = 1) -> Runner:
        """Open the model or a rewriting of it on the CPU, with as many workers as that many samples keep busy."""
        return OnnxRunner(self.runnable(model), outputs, self.workers(samples))

    @cached_property
    def beyond_cpu(self) -> set[str]:
        """The tensors that depend on a plugin which onnxruntime cannot stand in for."""
        found: set[str] = set()
        for node in self.runnable(self.model).graph:
            if not all(map(is_standard, with_inner(node))) or any(value.name in found for value in reads(node)):
                found.update(value.name for value in node.outputs if value.name)
        return found

    @cached_property
    def unchecked(self) -> set[str]:
        """The tensors past a plugin, or past a final choice such as NMS, which the slightest error reorders."""
        graph = self.model.graph
        body, computed, found = before_layers(self.model), set[ir.Node](), set(self.beyond_cpu)
        for node in graph:
            if is_weighted(node) or computed.intersection(value.producer() for value in reads(node)):
                computed.add(node)
                chooses = _is_choice(node) and node not in body
                if chooses or any(value.name in found for value in reads(node)):
                    found.update(value.name for value in node.outputs if value.name)
        return found

    @cached_property
    def checked(self) -> list[str]:
        """What a simulation compares: the outputs or, where they are `unchecked`, what they are made from."""
        graph = self.model.graph
        outputs = [name_of(value) for value in graph.outputs if value.name not in self.unchecked]
        blocked = [node for node in graph if any(value.name in self.unchecked for value in node.outputs)]
        if any(map(is_weighted, blocked)):
            return []
        entering = [value for node in blocked for value in reads(node) if value.producer()]
        entering = [value for value in entering if value.name not in self.unchecked]
        numbers = [value for value in entering if value.dtype is None or value.dtype.is_floating_point()]
        return list(dict.fromkeys(outputs + [name_of(value) for value in numbers or entering]))

    def picked_from(self, names: Sequence[str]) -> set[str]:
        """Return the tensors whose values reach these `unchecked` ones, and do not only steer a choice on the way."""
        found = set(names)
        for node in reversed(self.model.graph):
            reached = [value for value in node.outputs if value.name in found and value.name in self.unchecked]
            if reached and (not _is_choice(node) or (node.op_type == "TopK" and node.outputs[0] in reached)):
                found.update(value.name for value in reads(node) if value.name)
        return found

    @property
    def reference(self) -> ir.Model:
        """The model that a simulation is compared with, so that the check also holds the optimizer's rewrites."""
        return self.original if tensors(self.original).keys() >= set(self.checked) else self.model

    @property
    def shapes_vary(self) -> bool:
        return any(each.min != each.max for profile in self.profiles for each in profile.values())

    @cached_property
    def layers(self) -> dict[str, WeightedLayer]:
        return find_layers(self.model)[0]

    @cached_property
    def _recurrent(self) -> dict[ir.Node, str]:
        """Each recurrent layer, with its input."""
        return {node: name_of(value) for node in self.model.graph if is_recurrent(node) and (value := node.inputs[0])}

    @cached_property
    def _measured(self) -> tuple[dict[str, Dims], int]:
        """The shapes of the layers' inputs and of attention's keys in one batch, and the samples in that batch."""
        keys = [name_of(block.operands[1][2]) for block in find_attention(self.model)]
        inputs = [*(layer.input for layer in self.layers.values()), *self._recurrent.values()]
        wanted = [name for name in (*inputs, *keys) if name not in self.beyond_cpu]
        if not wanted:
            return {}, 1
        batch = next(self.data.batches(1))
        arrays = self.runner(self.model, wanted).run(batch.feed)
        return {name: array.shape for name, array in arrays.items()}, batch.count

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Elements per sample in each layer's input: measured, or past a plugin as far as they are declared."""
        known, (shapes, count) = tensors(self.model), self._measured
        sizes = {}
        for layer in self.layers.values():
            declared = [size for size in known[layer.input].shape or () if isinstance(size, int)]
            guess = max(math.prod(declared), 2 * layer.inputs)
            sizes[layer.input] = math.prod(shapes[layer.input]) // count if layer.input in shapes else guess
        return sizes

    @cached_property
    def attention_keys(self) -> dict[str, Dims]:
        """The shape of each attention block's transposed keys, which is empty past a plugin."""
        shapes = self._measured[0]
        return {block.name: shapes.get(name_of(block.operands[1][2]), ()) for block in find_attention(self.model)}

    @cached_property
    def work(self) -> dict[str, float]:
        """Multiply-adds per sample, by the user's layer. Recurrent layers count too, though none is quantized."""
        work: dict[str, float] = {}
        for node, name in self._recurrent.items():
            origin, (shapes, count) = origins_of(self.model).of_node(name_of(node))[0], self._measured
            work[origin] = recurrent_work(node, shapes.get(name, (0,))) / count
        for layer in self.layers.values():
            work[layer.origin] = work.get(layer.origin, 0) + layer.work(self.sizes[layer.input])
        return work

    def cpu_work(self, layer: WeightedLayer) -> float:
        """Return roughly how long a layer takes to simulate on one sample, in multiply-adds."""
        return layer.work(self.sizes[layer.input]) + ELEMENT_WORK * self.sizes[layer.input]

    def batch_size(self, budget: int = 64 << 20, limit: int = 16) -> int:
        """Return how many samples' activations fit in about `budget` bytes."""
        return max(1, min(limit, budget // self._sample_bytes))

    def workers(self, samples: int) -> int:
        """Return how many batches to run side by side, which keeps many cores busier than sharing each layer."""
        if samples <= 1:
            return 1
        size = fixed_batch(self.data.inputs) or self.batch_size()
        return max(1, min(thread_count(), math.ceil(samples / size), WORKER_BUDGET // (size * self._sample_bytes)))

    @property
    def _sample_bytes(self) -> int:
        inputs = sum(math.prod(ranges.opt[1:]) for ranges in self.profiles[0].values())
        return 4 * max(sum(self.sizes.values()), inputs, 1)


def _is_choice(node: ir.Node) -> bool:
    if node.op_type == "ReduceMax":  # a candidate's best score, by which it is ranked
        return any(later.op_type == "TopK" for later in node.successors())
    return node.op_type in ("ArgMax", "ArgMin", "NonMaxSuppression", "TopK")
