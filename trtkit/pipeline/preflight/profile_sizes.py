"""Refusing a profile whose MIN, OPT or MAX is a size at which the model cannot run."""

import math
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from trtkit.core.errors import InputError, TrtkitError
from trtkit.core.shapes import Dims, ShapeProfile, show
from trtkit.data.batching import open_data
from trtkit.data.samples import batch_inputs
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, name_of
from trtkit.graph.sizes import from_data
from trtkit.graph.symbolic.analysis import Analysis, is_static
from trtkit.spec.data import RandomData, Source

MAX_RUN = 1 << 26  # elements in all the tensors of a probe's run: a ViT-B/16 on one picture, which takes under a second

Shapes = Mapping[str, Dims]


def require_runnable(workload: Workload, profiles: Sequence[ShapeProfile]) -> None:
    """Follow each end's shapes through the model. Its first layers are also run, as an index may depend on data."""
    model, probe = workload.model, None
    dynamic = [spec for spec in input_specs(model) if -1 in spec.shape]
    for end, shapes in _ends(profiles) if dynamic else ():
        reason = _contradiction(model, shapes)
        if not reason and any(-1 in spec.shape[1:] or len(spec.shape) == 1 for spec in dynamic):
            probe = probe or _Probe(workload)
            reason = probe.failure(shapes)
        if reason:
            sizes = " ".join(f"{spec.name}:{show(shapes[spec.name])}" for spec in dynamic)
            raise InputError(
                f"The model cannot run at {sizes}, {end}: {reason}. Give --shape sizes that the model can take."
            )


def _ends(profiles: Sequence[ShapeProfile]) -> Iterator[tuple[str, Shapes]]:
    """Yield the distinct ends of the profiles. An empty MIN is left out, as it is from the check."""
    seen: list[Shapes] = []
    for number, profile in enumerate(profiles, 1):
        whose = f"profile {number}" if len(profiles) > 1 else "the profile"
        is_range = any(ranges.min != ranges.max for ranges in profile.values())
        for end in ("opt", "min", "max"):
            shapes = {name: getattr(ranges, end) for name, ranges in profile.items()}
            if shapes not in seen and all(map(all, shapes.values())):
                seen.append(shapes)
                yield f"the {end.upper() if is_range else 'size'} of {whose}", shapes


def _at(model: ir.Model, shapes: Shapes) -> Analysis:
    return Analysis(model, {(name, axis): (n, n) for name, shape in shapes.items() for axis, n in enumerate(shape)})


def _contradiction(model: ir.Model, shapes: Shapes) -> str | None:
    """Return why a node fails at these shapes. One that fails at every size is for TensorRT's parser to explain."""
    here, anywhere = _at(model, shapes), Analysis(model)
    for node in model.graph:
        if node.outputs and (reason := here.failure(node)) and not anywhere.failure(node):
            return f"at the {node.op_type} '{node.name}', {reason}"
    return None


class _Probe:
    """Runs the model on random data, as far as its sizes do not depend on that data."""

    def __init__(self, workload: Workload) -> None:
        self._model = model = workload.runnable(workload.model)
        self._inputs, self._unsized = input_specs(model), from_data(model)[1]
        self._data = RandomData(samples=1, feed=workload.source.feed if isinstance(workload.source, Source) else {})

    def failure(self, shapes: Shapes) -> str | None:
        """Return why the model fails at these shapes, if it runs on the same kind of data at some smaller or larger."""
        shapes = self._smallest_batch(shapes)
        if not (wanted := self._first_tensors(shapes)):
            return None
        try:
            runner = OnnxRunner(self._model, wanted)
        except TrtkitError:
            return None

        def run(at: Shapes) -> str | None:
            try:
                runner.run(open_data(self._data, self._inputs, at, self._model).feed(at))
            except TrtkitError as error:
                return str(error).partition(": ")[2].rstrip(".") or str(error)
            return None

        reason = run(shapes)
        others = (self._scaled(shapes, factor) for factor in (1 / 2, 1 / 8, 0, 2))
        return reason if reason and not all(map(run, others)) else None

    def _smallest_batch(self, shapes: Shapes) -> Shapes:
        batched = batch_inputs(self._inputs)
        names = [spec.name for spec in self._inputs if spec.name in batched and spec.shape[0] < 0 and spec.shape[1:]]
        alone = {**shapes, **{name: (1, *shapes[name][1:]) for name in names}}
        return shapes if len({shapes[name][0] for name in names}) > 1 or _contradiction(self._model, alone) else alone

    def _scaled(self, shapes: Shapes, factor: float) -> Shapes:
        """Return the shapes with each dynamic size scaled, except that of a batch."""
        scaled = {}
        for spec in self._inputs:
            axes = [axis for axis, size in enumerate(spec.shape) if size < 0 and (axis or len(spec.shape) == 1)]
            sizes = enumerate(shapes[spec.name])
            scaled[spec.name] = tuple(max(1, int(size * factor)) if axis in axes else size for axis, size in sizes)
        return scaled

    def _first_tensors(self, shapes: Shapes) -> list[str]:
        """Return the last results of as many nodes as are cheap to run."""
        known, total, nodes = _at(self._model, shapes), 0, set[ir.Node]()
        for node in self._model.graph:
            sizes = [known.shape(value) or () for value in node.outputs]
            total += sum(math.prod(shape) for shape in sizes if is_static(shape))
            if total > MAX_RUN:
                break
            if not self._unsized.intersection(node.outputs):
                nodes.add(node)
        last = (node for node in self._model.graph if node in nodes and nodes.isdisjoint(node.successors()))
        return [name_of(value) for node in last for value in node.outputs if value.name]
