"""The two sides of a comparison: a model, an engine, a dump folder or Polygraphy's results."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtkit.core import files, sniff
from trtkit.core.arrays import Arrays
from trtkit.core.errors import InputError
from trtkit.core.serialization import restore
from trtkit.core.shapes import Shapes
from trtkit.data.tensor_files.encoding import widen
from trtkit.data.tensor_files.folder import DumpFolder
from trtkit.data.tensor_files.polygraphy_json import read_results
from trtkit.data.tensor_files.summary import SUMMARY
from trtkit.debug_writer import HOW_TO_MARK
from trtkit.debugging.dumping import selection
from trtkit.debugging.dumping.pairs import Grid, Pair, find_pairs
from trtkit.execution.loader import Loader, Side
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.runnable import load_runnable, recorded_model
from trtkit.graph.edit import name_of
from trtkit.quantization.formats import BF16, FP16, Format
from trtkit.spec.build import built_with
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)


@dataclass
class TracedSide(Side):
    """A side that computes its tensors with a `runner`, or has them `recorded`, once for each feed that it was given.

    `origin` finds the model that an engine or a dump came from. `outputs` is empty for a recording. `half` is the
    format of an engine's or a dump's half precision, and `fp32_nodes` finds the nodes of a graph that stayed out of it.
    """

    recorded: Sequence[Arrays] = ()
    recorded_inputs: Arrays | None = None
    origin: Callable[[], ir.Model | None] = lambda: None
    pairs: Sequence[Pair] = field(default_factory=list)
    outputs: Sequence[str] = ()
    half: Format | None = None
    fp32_nodes: Callable[[ir.Model], Collection[str]] = lambda _: ()

    @cached_property
    def _pairs_on(self) -> dict[str, list[Pair]]:
        found: dict[str, list[Pair]] = {}
        for pair in self.pairs:
            found.setdefault(pair.tensor, []).append(pair)
        return found

    def grid_into(self, node: ir.Node, tensor: str) -> Grid | None:
        """Return the grid of the pair through which a node gets a tensor, if there is one."""
        names = {node.name, node.outputs[0].name}
        return next((pair.grid for pair in self._pairs_on.get(tensor, ()) if names & {*pair.readers}), None)

    def tensors(self, index: int, feed: Arrays) -> Arrays:
        """Return what the side makes of the nth feed."""
        if self.runner is None:
            return self.recorded[index]
        return {name: widen(array) for name, array in self.runner.run(feed).items()}


def open_side(path: Path, globs: Sequence[str], loader: Loader, runner: int) -> TracedSide:
    """Open one side for the tensors in `globs`. `runner` is which of a results file's runners to take."""
    kind = sniff.kind(path)
    if kind == "folder" or (kind == "json" and path.name == SUMMARY):
        return _folder(path if kind == "folder" else path.parent, loader.shapes, loader.options)
    if kind == "json":
        found = read_results(path)
        name, runs = found[runner]
        return TracedSide(f"{path} ({name})" if len(found) > 1 else str(path), recorded=runs)
    side = TracedSide(**vars(loader.open(path, partial(selection.matches, globs=globs))))
    return _engine(side, loader.options) if side.model is None else _model(side, side.model, globs)


def _model(side: TracedSide, model: ir.Model, globs: Sequence[str]) -> TracedSide:
    names, _ = selection.computed_tensors(model)
    # With no match, all are computed, so that the error can offer the nearest names.
    runner = OnnxRunner(model, [name for name in names if selection.matches(name, globs)] or names)
    outputs = [name_of(value) for value in model.graph.outputs if value.name in names]
    return replace(side, runner=runner, pairs=find_pairs(model), outputs=outputs)


def _engine(side: TracedSide, options: BuilderOptions) -> TracedSide:
    assert side.runner is not None
    record = side.record
    if record and not record.debug_tensors and not built_with(record).options.debug_unfused:
        log.info("%s has no debug tensors, so only its outputs are compared. %s to see inside.", side.name, HOW_TO_MARK)
    return replace(
        side,
        origin=lambda: recorded_model(record, options.plugins),
        outputs=[name for name in side.runner.outputs if not (record and name in record.debug_tensors)],
        half=_half_in(record and record.precision),
        fp32_nodes=lambda _: record.fp32_nodes if record else (),
    )


def _folder(path: Path, shapes: Shapes, options: BuilderOptions) -> TracedSide:
    dump = DumpFolder(path)
    sizes = {name: array.shape for name, array in (dump.inputs or {}).items()}

    def origin() -> ir.Model | None:
        model, weights = dump.metadata.get("model"), dump.metadata.get("weights")
        if isinstance(model, str) and isinstance(weights, str | None) and Path(model).is_file():
            with suppress(InputError):
                if files.digest(model) == dump.metadata.get("model_sha256"):
                    return load_runnable(model, weights, sizes or shapes, options.plugins, options.freeze)
        return None

    try:
        pairs = restore(tuple[Pair, ...], dump.metadata.get("quantized", ()))
    except (TypeError, ValueError) as error:
        raise InputError(f"The Q/DQ pairs in {path / SUMMARY} are damaged. Dump the tensors again.") from error

    def fp32_nodes(graph: ir.Model) -> list[str]:
        made = ((name_of(node), node.outputs[0].name) for node in graph.graph)
        return [node for node, result in made if result in dump and dump[str(result)].dtype == np.float32]

    # BF16 is widened in a dump, so nothing tells which nodes had it.
    half = FP16 if _half_in(dump.metadata.get("precision")) is FP16 else None
    side = TracedSide(str(path), recorded=[dump], recorded_inputs=dump.inputs, origin=origin, pairs=pairs)
    return replace(side, half=half, fp32_nodes=fp32_nodes)


def _half_in(precision: object) -> Format | None:
    return next((each for each in (FP16, BF16) if str(each) in str(precision).split("+")), None)
