"""One simulation of a recipe, for any number of trials that differ in which of its layers are in float.

The model is cut into stages once. A trial opens only the stages whose pairs differ from an earlier trial's, and starts
from the tensors that were kept before the first of them. Switches inside one graph would need no opening at all, but
onnxruntime lays out only constant weights for speed.
"""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock

import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.core.threads import map_ahead
from trtkit.evaluation.check import Simulator
from trtkit.evaluation.evaluator import IsClear, Outcome
from trtkit.execution.cutting import cut
from trtkit.execution.gpu_stages import open_stage
from trtkit.execution.runner import Runner
from trtkit.graph.edit import name_of
from trtkit.quantization.placement import Placement, place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import float_model, tied_ranges, write_pairs

STAGES = 24
KEPT_BYTES = 256 << 20  # of tensors between the stages. The samples past that start from the model's inputs
OPEN_FORMS = 2  # of each stage, each with its own copy of the weights


@dataclass(frozen=True)
class _Form:
    """A stage with one choice of pairs, for which the `key` stands."""

    key: Hashable
    inputs: Sequence[str]
    runner: Runner


class _Stage:
    """A part of the float model, with the forms of it that were used last."""

    def __init__(self, model: ir.Model, open_model: Callable[[ir.Model], Runner]) -> None:
        self._model, self._open = model, open_model
        self._nodes = {name_of(node) for node in model.graph}
        self._forms: dict[Hashable, _Form] = {}

    def form(self, whole: Placement, recipe: Recipe) -> _Form:
        """Return the stage as the recipe quantizes it. Its ranges must be tied already."""
        layers = {name: layer for name, layer in whole.layers.items() if name in self._nodes}
        edges = tuple(edge for edge in whole.edges if edge.node in self._nodes)
        pairs = (
            (each.node, each.index, recipe.plan.quantized[each.owner], recipe.ranges.get(each.tensor)) for each in edges
        )
        key = (tuple(layers), tuple(pairs))
        if not (form := self._forms.pop(key, None)):
            if len(self._forms) == OPEN_FORMS:
                del self._forms[next(iter(self._forms))]
            model = self._model.clone()
            write_pairs(model, Placement(layers, edges, ()), recipe, weight_pairs=False)
            form = _Form(key, [name_of(value) for value in model.graph.inputs], self._open(model))
        self._forms[key] = form
        return form


class _Kept:
    """What each stage last gave for the batches that a simulator holds, as far as `KEPT_BYTES` go."""

    def __init__(self, feeds: Iterable[Arrays]) -> None:
        self._runs: dict[int, list[tuple[Hashable, Arrays]]] = {id(feed): [] for feed in feeds}
        self._sizes: dict[int, int] = {}
        self._lock = Lock()

    def has_room(self, feed: Arrays) -> bool:
        with self._lock:
            return id(feed) in self._sizes or (id(feed) in self._runs and sum(self._sizes.values()) < KEPT_BYTES)

    def before_change(self, feed: Arrays, forms: Sequence[_Form]) -> list[tuple[Hashable, Arrays]]:
        """Return the results of the stages before the first whose form has changed."""
        last = self._runs.get(id(feed), [])
        return last[: next((index for index, (key, _) in enumerate(last) if key != forms[index].key), len(last))]

    def keep(self, feed: Arrays, results: Sequence[tuple[Hashable, Arrays]]) -> None:
        with self._lock:
            self._sizes[id(feed)], self._runs[id(feed)] = 0, []
            for key, arrays in results:
                if sum(self._sizes.values()) + (size := sum(each.nbytes for each in arrays.values())) > KEPT_BYTES:
                    break
                self._sizes[id(feed)] += size
                self._runs[id(feed)].append((key, arrays))


class _Trial(Runner):
    """Runs one form of each stage. If it `keeps` what they give, later trials start from that."""

    def __init__(self, forms: Sequence[_Form], outputs: Sequence[str], kept: _Kept, keeps: bool) -> None:
        self._forms, self.outputs, self._kept, self._keeps = forms, outputs, kept, keeps
        self.workers = forms[0].runner.workers if forms else 1
        self._last_read = {name: index for index, form in enumerate(forms) for name in form.inputs}
        self._last_read |= dict.fromkeys(outputs, len(forms))

    def run(self, feed: Arrays) -> dict[str, Array]:
        results, keeps = self._kept.before_change(feed, self._forms), self._keeps and self._kept.has_room(feed)
        values = {**feed, **{name: array for _, arrays in results for name, array in arrays.items()}}
        for index in range(len(results), len(self._forms)):
            form = self._forms[index]
            arrays = form.runner.run({name: values[name] for name in form.inputs})
            values = {name: each for name, each in (values | arrays).items() if self._last_read.get(name, 0) > index}
            if keeps:
                results.append((form.key, arrays))
        if keeps:
            self._kept.keep(feed, results)
        return {name: values[name] for name in self.outputs}


class _Recording(Runner):
    """The `results` of some feeds, to be compared later or on another thread."""

    def __init__(self, feeds: Iterable[Arrays], results: Iterable[dict[str, Array]]) -> None:
        self._results = dict(zip(map(id, feeds), results, strict=True))

    def run(self, feed: Arrays) -> dict[str, Array]:
        return self._results[id(feed)]


class Simulation:
    """Runs a recipe on a simulator's samples, with any of its layers in float, as the rewritten model would.

    Half precision is left out. The cores are shared between so many `trials` at once.
    """

    def __init__(self, simulator: Simulator, recipe: Recipe, trials: int = 1) -> None:
        self._simulator, self._recipe, workload = simulator, recipe, simulator.workload
        self._model = float_model(workload.model, recipe)
        workers = workload.workers(simulator.reference.count * trials)
        costs = {name: workload.cpu_work(layer) for name, layer in workload.layers.items()}
        stages = cut(workload.runnable(self._model), simulator.outputs, costs, STAGES)
        self._stages = [_Stage(each, partial(open_stage, workers=workers, gpu=workload.gpu)) for each in stages]
        self._feeds = [case.batch.feed for case in simulator.reference.held]
        self._kept = _Kept(self._feeds)

    def runner(self, in_float: Collection[str], keeps: bool = True) -> Runner:
        """Return a runner of the model with these layers in float. Later ones start from what it `keeps`."""
        recipe = self._recipe.with_float(in_float)
        placement = place(self._model, recipe.plan)
        recipe = replace(recipe, ranges=tied_ranges(placement, recipe))
        forms = [stage.form(placement, recipe) for stage in self._stages]
        return _Trial(forms, self._simulator.outputs, self._kept, keeps)

    def outcome(self, in_float: Collection[str], is_clear: IsClear = None) -> Outcome:
        """Compare the model with these layers in float. If the simulator's preview `is_clear`, the rest do not run."""
        return self._simulator.evaluate(self.runner(in_float), "Simulating", is_clear=is_clear)

    def by_batch(self) -> list[float]:
        """Return the loss of each batch that is held, with no layer in float."""
        runner = self.runner((), keeps=False)
        recorded = _Recording(self._feeds, runner.run_all(self._feeds))
        return [self._simulator.on_part([index]).evaluate(recorded, None).loss for index in range(len(self._feeds))]

    def each_alone(self, groups: Iterable[Collection[str]], batches: Sequence[int]) -> Iterator[Outcome]:
        """Yield the outcome of quantizing each group of layers alone, on these of the batches that are held."""
        simulator, feeds = self._simulator.on_part(batches), [self._feeds[index] for index in batches]
        layers = self._recipe.plan.quantized.keys()
        in_float = self.runner(layers)
        deque(in_float.run_all(feeds), 0)
        runners = (self.runner(layers - {*group}, keeps=False) for group in groups)
        for recorded in map_ahead(lambda each: _Recording(feeds, map(each.run, feeds)), runners, in_float.workers):
            yield simulator.evaluate(recorded, None)
