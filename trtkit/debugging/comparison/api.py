"""`compare`: two runs of one network, tensor by tensor."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from trtkit.core import files, progress
from trtkit.core.arrays import Arrays
from trtkit.core.errors import GateError, InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing, select
from trtkit.core.shapes import Shapes
from trtkit.data.tensor_files.folder import DumpFolder
from trtkit.data.tensor_files.polygraphy_json import write_results
from trtkit.debugging.comparison import difference, naming
from trtkit.debugging.comparison.blame import blame
from trtkit.debugging.comparison.feeds import MAX_SAMPLES, Feed, choose_feeds, graph_feed
from trtkit.debugging.comparison.remedies import with_remedies
from trtkit.debugging.comparison.results import Comparison, Histograms, Suspect, TensorDifference
from trtkit.debugging.comparison.sides import TracedSide, open_side
from trtkit.debugging.comparison.tracing import Run, Trace, trace
from trtkit.execution.loader import Loader
from trtkit.execution.outputs import require_outputs
from trtkit.graph.edit import tensors as tensors_of
from trtkit.graph.modules import module_of, tensor_globs
from trtkit.graph.origins import Origins, origins_of
from trtkit.sources.info import informed_run
from trtkit.sources.resolve import resolve, resolve_unless_dump
from trtkit.spec.data import Data
from trtkit.spec.options import BuilderOptions, Check

HISTOGRAMS = 4
LARGE_ERROR = 0.1  # at the outputs: worth a remedy even if no one source stands out
Known = Mapping[str, ir.Value]
"""The graph's tensors by name, which are none if neither side leads to a graph."""


@files.protecting()
def compare(
    reference: PathLike,
    other: PathLike,
    *,
    data: Data = None,
    shapes: Shapes = (),
    tensors: Sequence[str] = (),
    max_error: float | None = None,
    model: PathLike | None = None,
    save_results: PathLike | None = None,
    options: BuilderOptions = BuilderOptions(),
    weights: PathLike | None = None,
) -> Comparison:
    """Compare every tensor that two models, engines, dump folders or Polygraphy results share, or those in `tensors`.

    `model` supplies the graph where neither side leads to one, and `weights` are a Caffe network's.
    Raises GateError if any tensor is over `max_error`, or if an output could not be compared with it.
    """
    Check(max_error=max_error)  # for its refusal of a negative limit
    reference, other = resolve_unless_dump(reference), resolve_unless_dump(other)
    model = None if model is None else resolve(model)
    require_outputs([save_results], [reference, other, model, weights, data, options])
    globs = [tensors] if isinstance(tensors, str) else list(tensors)
    with ExitStack() as stack:
        paths = [Path(path) for path in (reference, other, model) if path is not None]
        data, shapes, _ = informed_run(paths, data, shapes)
        loader = Loader.of(paths, weights, shapes, options, stack)
        # Given twice, a results file has its first runner compared with its last.
        sides = [open_side(paths[0], globs, loader, 0), open_side(paths[1], globs, loader, -1)]
        graph = loader.model(Path(model)) if model else _graph_of(sides)
        if globs != (globs := tensor_globs(globs, graph)):
            sides = [open_side(paths[0], globs, loader, 0), open_side(paths[1], globs, loader, -1)]
            graph = graph if model else _graph_of(sides)
        known = tensors_of(graph) if graph else {}
        _restore_names(sides, known)
        description, samples, feeds = choose_feeds(sides, data, loader, graph)
        rows: dict[str, TensorDifference] = {}
        saved: list[list[Arrays]] = [[], []]
        worst, label, counts = None, None, []
        kept: list[Feed] = []
        renamed: dict[str, str] = {}
        unchecked: dict[str, str] = {}
        made = set() if globs else naming.made_by_optimizer(sides)
        with progress.track("Comparing tensors", samples) as advance:
            for index, feed in enumerate(feeds):
                values = [side.tensors(index, feed.arrays) for side in sides]
                renamed = renamed if index else naming.renamed_outputs(sides, values)
                values = [_renamed(own, new, made) for own, new in zip(values, ({}, renamed), strict=True)]
                unchecked |= {} if globs else naming.unchecked_outputs(sides, values, renamed, graph)
                names = _shared(sides, values, feed.arrays, globs, known)
                run = Run(sides, values, graph_feed(graph, feed.arrays), _measure(names, values, rows, known), graph)
                if worst is None or _badness(run) > _badness(worst):
                    worst, label = run, feed.label
                for side, runs in enumerate(saved if save_results else ()):
                    runs.append({name: values[side][name] for name in names} | dict(feed.arrays))
                counts.append(feed.samples)
                kept += [feed] if len(kept) < MAX_SAMPLES else []
                advance(feed.samples or 1)
    assert worst is not None
    with progress.track("Tracing the error", 2) as advance:
        traced = trace(worst)
        advance(1)
        first_wrong, suspects = blame(worst, traced)
    error = max(row.error for row in rows.values())
    if max_error is not None:
        first_wrong = first_wrong or next(iter(suspects), None) if error > max_error else None
    origins = origins_of(graph) if graph else Origins()
    alone = [tuple(name for name in values if name not in rows and name not in worst.feed) for values in worst.values]
    result = Comparison(
        reference=sides[0].name,
        other=sides[1].name,
        data=description,
        samples=None if None in counts else sum(filter(None, counts)),
        traced_sample=label,
        error=error,
        max_error=max_error,
        first_wrong=first_wrong and naming.in_users_names(first_wrong, origins),
        measured=traced.measured,
        suspects=tuple(naming.in_users_names(suspect, origins) for suspect in suspects),
        tensors=_annotate(rows, traced, known, origins),
        only_in_reference=() if globs else alone[0],
        only_in_other=() if globs else alone[1],
        unchecked_outputs=unchecked,
        _histograms=_histograms(worst, [first_wrong, *suspects]),
    )
    if first_wrong or (max_error is None and max(worst.output_errors, default=0) > LARGE_ERROR):
        blamed = list(dict.fromkeys(filter(None, (first_wrong, *suspects))))
        result = with_remedies(result, worst, blamed, kept, renamed)
    if save_results:
        write_results(
            save_results, [(f"reference: {result.reference}", saved[0]), (f"other: {result.other}", saved[1])]
        )
    if max_error is not None and error > max_error:
        first = next(row for row in rows.values() if row.error > max_error)
        raise GateError(
            f"'{first.name}' is the first tensor over --max-error {max_error:g}, at {first.error:.3g}.", result
        )
    if max_error is not None and unchecked:
        name, reason = next(iter(unchecked.items()))
        raise GateError(
            f"--max-error is not met, since the output '{name}' was not compared: {reason}. "
            "To gate other tensors alone, name them with --tensor.",
            result,
        )
    return result


def _renamed(values: Arrays, names: Mapping[str, str], dropped: Collection[str]) -> Arrays:
    if not names and not dropped:  # a dump reads each of its tensors only when that is wanted
        return values
    return {names.get(name, name): values[name] for name in values if name not in dropped}


def _graph_of(sides: Sequence[TracedSide]) -> ir.Model | None:
    return next((model for side in sides if (model := side.model or side.origin()) is not None), None)


def _restore_names(sides: Sequence[TracedSide], known: Known) -> None:
    for side, opposite in zip(sides, reversed(sides), strict=True):
        for dump in side.recorded:
            if isinstance(dump, DumpFolder):
                dump.recognize(known or next(iter(opposite.recorded), ()))


def _shared(
    sides: Sequence[TracedSide], values: Sequence[Arrays], feed: Arrays, globs: Sequence[str], known: Known
) -> list[str]:
    """Return the tensors to compare in the graph's order, and then those that it lacks in the reference's."""
    ordered = dict.fromkeys([*known, *values[0]])
    names = [name for name in ordered if name in values[0] and name in values[1] and name not in feed]
    if globs:
        return select(globs, names, "--tensor", "tensor that both sides have")
    if not names:
        raise InputError(
            f"{sides[0].name} ({listing(values[0], 3)}) and {sides[1].name} ({listing(values[1], 3)}) have no tensor "
            "name in common. Compare two forms of one model."
        )
    return names


def _measure(
    names: Sequence[str], values: Sequence[Arrays], rows: dict[str, TensorDifference], known: Known
) -> dict[str, float]:
    """Return the errors on one feed. `rows` keeps each tensor's worst."""
    errors = {}
    for name in names:
        want, got = values[0][name], values[1][name]
        errors[name] = difference.error_of(got, want)
        if name not in rows or errors[name] > rows[name].error:
            declared = known[name].shape if name in known else None
            dims = tuple(size if isinstance(size, int) else -1 for size in declared or ())
            rows[name] = difference.describe(name, got, want, errors[name], dims)
    return errors


def _badness(run: Run) -> tuple[float, float]:
    return max(run.output_errors, default=0.0), max(run.errors.values())


def _annotate(
    rows: Mapping[str, TensorDifference], traced: Trace, known: Known, origins: Origins
) -> tuple[TensorDifference, ...]:
    nodes = {name: value.producer() for name, value in known.items()}
    added = {step.suspect.tensor: step.suspect.added_error for step in traced.steps if step.suspect.cause == "node"}
    return tuple(
        replace(
            row,
            node=naming.users_node(node.name, origins) if (node := nodes.get(name)) else None,
            op_type=node.op_type if node else None,
            module=module_of(node) if node else None,
            inherited_error=traced.inherited.get(name),
            added_error=added.get(name),
        )
        for name, row in rows.items()
    )


def _histograms(run: Run, suspects: Sequence[Suspect | None]) -> tuple[Histograms, ...]:
    """Count the values of the worst sources, then of the worst tensors. A quantized one is counted as rounded."""
    blamed = {suspect.tensor: suspect for suspect in reversed(suspects) if suspect}
    finite = sorted(
        (name for name, error in run.errors.items() if 0 < error < math.inf), key=lambda name: -run.errors[name]
    )
    names = dict.fromkeys([*[suspect.tensor for suspect in suspects if suspect][: HISTOGRAMS - 1], *finite])
    found = []
    for name in list(names)[:HISTOGRAMS]:
        both = [run.value(side, name) for side in (0, 1)]
        for side in (0, 1) if name in blamed and blamed[name].cause == "quantization" else ():
            grid = next((pair.grid for pair in run.sides[side].pairs if pair.tensor == name), None)
            both[side] = grid.round(both[side]) if grid else both[side]
        found.append(difference.histograms(name, both[1], both[0]))
    return tuple(found)
