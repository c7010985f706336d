"""The changes to a base that are worth a build, from its graph and from its layers' times beside half precision's."""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

from trtkit.core.names import listing
from trtkit.graph.edit import name_of, tensors
from trtkit.graph.layers import before_layers, side_share
from trtkit.graph.modules import nodes_for
from trtkit.pipeline.candidate import Candidate
from trtkit.pipeline.compile import AUX_STREAMS, takes_streams
from trtkit.pipeline.optimize import passes_of
from trtkit.pipeline.planning import plan_precision
from trtkit.profiling.join import is_opaque, is_reformat
from trtkit.profiling.results import Layer
from trtkit.quantization.dialect import Dialect
from trtkit.quantization.smoothing import attention_by_result, find_folds, smoothed_readers
from trtkit.search.fastest import NOISE, Change
from trtkit.spec.build import BuildSpec
from trtkit.tuning.cut_outs import role_of

HIGHEST_LEVEL = 5
MOST_REGIONS, MOST_PLACES = 3, 4  # changes of one kind. Each costs a build, and the default budget is ten minutes
# The share of the time that a change might save where no profile shows it. These are estimates, and only decide what
# is tried first. Float attention in INT8 is unfused on TensorRT 8.6.
_SAVINGS = {"attention": 0.15, "unfused attention": 0.01, "unsmooth": 0.06, "end": 0.01, "skip": 0.02, "level": 0.03}
MOST_SAVING = 0.9  # layers' times are noisy and may add up to the whole, though some time always remains


def propose(
    spec: BuildSpec, candidate: Candidate, dialect: Dialect, steps: Sequence[Layer], half_steps: Sequence[Layer]
) -> tuple[Change, ...]:
    """Return the changes to try. `steps` are the base's layers as they run, and `half_steps` half precision's."""
    workload, plan = candidate.workload, candidate.recipe.plan
    changes = list(_quantized_changes(spec, candidate, dialect, steps, half_steps)) if plan.quantized else []
    for each in (passes := passes_of(workload)):
        if each.either_way:
            changes.append(Change("skip", (each.id,), f"without {each.name}", _SAVINGS["skip"]))
    if not plan.quantized and passes and len(workload.rewrites) > len(changes):
        changes.append(Change("skip", tuple(each.id for each in passes), "without the optimizer", _SAVINGS["skip"]))
    if spec.options.max_aux_streams is None and takes_streams(workload, dialect):
        changes.append(Change("streams", ("0",), "no auxiliary streams", _SAVINGS["skip"]))
    elif spec.options.max_aux_streams is None and (share := side_share(workload.model, workload.layers)) > NOISE:
        changes.append(Change("streams", (str(AUX_STREAMS),), f"{AUX_STREAMS} auxiliary streams", share))
    if spec.options.optimization_level is None:
        level = str(HIGHEST_LEVEL)
        changes.append(Change("level", (level,), f"optimization level {level}", _SAVINGS["level"]))
    distinct: dict[Hashable, Change] = {}
    for change in changes:
        if change.names and not (change.kind == "float" and set(change.names) >= plan.quantized.keys()):
            distinct.setdefault((change.kind, frozenset(change.names)), change)
    return tuple(distinct.values())


def _quantized_changes(
    spec: BuildSpec, candidate: Candidate, dialect: Dialect, steps: Sequence[Layer], half_steps: Sequence[Layer]
) -> Iterator[Change]:
    workload, plan = candidate.workload, candidate.recipe.plan
    globs = spec.precision.layer_precision
    fixed = {name for glob in globs for name in nodes_for(glob, list(plan.quantized), workload.original)}
    free = [name for name in plan.quantized if name not in fixed]
    layers = [name for name in free if name in workload.work]
    roles = {each.origin: role_of(workload, each) for each in workload.layers.values() if each.origin in layers}
    yield from costly_regions(steps, half_steps, roles, plan.quantized)

    blocks = tuple(name for name in free if name not in workload.work)
    saving = _SAVINGS["unfused attention" if dialect.int8_attention else "attention"]
    yield Change("float", blocks, "attention in float", saving)
    if workload.attention_keys and not dialect.int8_attention:
        wanted = plan_precision(workload, spec.precision, replace(dialect, int8_attention=True)).quantized
        blocks = tuple(name for name in wanted if name not in plan.quantized and name not in plan.float_nodes)
        yield Change("quantize", blocks, "attention quantized", _SAVINGS["attention"])

    yield from _unsmoothings(candidate)

    first = next(iter(workload.layers.values()))
    if first.origin in layers and first.is_convolution:
        yield Change("float", (first.origin,), "the stem in float", _SAVINGS["end"])
    body = {name_of(node) for node in before_layers(workload.model)}
    last = {layer.origin for name, layer in workload.layers.items() if name not in body}
    yield Change("float", tuple(name for name in layers if name in last), "the head in float", _SAVINGS["end"])


def _unsmoothings(candidate: Candidate) -> Iterator[Change]:
    """Propose to drop SmoothQuant where it costs a node. Each place in a repeated block is decided alone."""
    workload, recipe = candidate.workload, candidate.recipe
    known, folded = tensors(workload.model), attention_by_result(workload.model).keys() & recipe.value_channels.keys()
    places: dict[Hashable, list[str]] = {}
    for name in recipe.rescaled:
        reader = next(smoothed_readers(known[name]))[1]
        if name not in folded and not find_folds(known[name], reader):
            places.setdefault(role_of(workload, reader), []).append(name)
    groups = list(places.values())
    if len(groups) > MOST_PLACES:
        groups = [[name for group in groups for name in group]]
    for names in groups:
        yield Change("unsmooth", tuple(names), f"no rescaling of {listing(names, 1)}", _SAVINGS["unsmooth"])


def costly_regions(
    steps: Sequence[Layer], half_steps: Sequence[Layer], roles: Mapping[str, Hashable], quantized: Collection[str]
) -> list[Change]:
    """Propose float for layers that are slower quantized: alone, or as a run between float layers, with reformats.

    Those that are alike are decided together. All of them at once come first, since each alone may gain too little to
    be measured.
    """
    if len(steps) < 2 or len(half_steps) < 2:
        return []
    total = sum(step.median_ms for step in steps[1:])
    ours, theirs = _by_layer(steps, roles), _by_layer(half_steps, roles)
    excess = {name: ours[name] - theirs[name] for name in ours if name in theirs}
    regions = [((name,), 0.0) for name in excess]
    runs = [(names, cost) for names, cost in _runs(steps, quantized) if all(name in excess for name in names)]
    found: dict[tuple[str, ...], float] = {}
    for group in (runs, regions):
        alike: dict[Hashable, list[tuple[tuple[str, ...], float]]] = {}
        for names, reformats in group:
            saving = reformats + sum(excess[name] for name in names)
            alike.setdefault(tuple(roles[name] for name in names), []).append((names, saving))
        for repeats in alike.values():
            names, saving = tuple(name for each, _ in repeats for name in each), sum(ms for _, ms in repeats)
            if saving > 0 and not any(name in other for other in found for name in names):
                found[names] = saving / total
    worst = sorted(found, key=lambda names: -found[names])
    together = tuple(name for names in worst for name in names)
    changes = [Change("float", together, f"{len(together)} slow layers in float", sum(found.values()))]
    for names in worst[:MOST_REGIONS]:
        changes.append(Change("float", names, f"{listing(names, 1)} in float", found[names]))
    return [
        replace(each, saving=min(each.saving, MOST_SAVING)) for each in changes[len(worst) < 2 :] if each.saving > NOISE
    ]


def _by_layer(steps: Sequence[Layer], layers: Collection[str]) -> dict[str, float]:
    """Return each layer's time. The first step's includes the delay of the launch, so its layers have none."""
    times: dict[str, float] = {}
    for step in steps[1:]:
        own = [] if is_reformat(step) or is_opaque(step) else [name for name in step.nodes if name in layers]
        for name in own:
            times[name] = times.get(name, 0) + step.median_ms / len(own)
    return {name: ms for name, ms in times.items() if name not in steps[0].nodes}


def _runs(steps: Sequence[Layer], quantized: Collection[str]) -> Iterator[tuple[tuple[str, ...], float]]:
    """Yield the quantized layers between two steps in float, with the time of the reformats among and around them."""

    def in_float(step: Layer) -> bool:
        floating = is_opaque(step) or step.precision in ("FP32", "FP16", "BF16")
        return floating and not is_reformat(step) and not any(name in quantized for name in step.nodes)

    for _, members in groupby(steps, in_float):
        run = list(members)
        names = dict.fromkeys(name for step in run if not is_reformat(step) for name in step.nodes if name in quantized)
        if names:
            yield tuple(names), sum(step.median_ms for step in run if is_reformat(step) and step is not steps[0])
