"""A profile against a baseline: what changed layer by layer, and the speed gate."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

from trtkit.core.errors import GateError, InputError
from trtkit.profiling.join import plain_name
from trtkit.profiling.results import Layer, LayerChange, Profile, Regression

log = logging.getLogger(__name__)

_MUST_MATCH = {
    "gpu": "GPU",
    "shapes": "shapes",
    "cuda_graph": "CUDA graph",
    "transfers": "transfers",
    "streams": "streams",
}


class UndecidedError(GateError):
    """Noise hid whether the gate was met. It is no pass, and no proof of a slowdown either."""

    exit_code = 1


def mismatches(baseline: Profile, profile: Profile) -> list[str]:
    """Return the differences that make times incomparable. Another TensorRT is none, so upgrades can be gated."""
    if baseline.setup is None and profile.setup is None:
        return []
    if baseline.setup is None or profile.setup is None:
        return [f"{(profile if baseline.setup else baseline).name} does not record its GPU and settings"]
    pairs = {label: (getattr(baseline.setup, key), getattr(profile.setup, key)) for key, label in _MUST_MATCH.items()}
    return [f"{label}: {_show(old)} against {_show(new)}" for label, (old, new) in pairs.items() if old != new]


def _show(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name}:{shape}" for name, shape in value.items())
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def require_alike(first: Profile, second: Profile, differences: Sequence[str], allowed: bool) -> None:
    """Fail if two profiles were measured differently, or only warn if that is `allowed`."""
    if differences:
        problem = f"{first.name} and {second.name} were not measured alike ({'; '.join(differences)})."
        if not allowed:
            raise InputError(f"{problem} Measure them the same way, or pass --allow-mismatch.")
        log.warning("%s", problem)


def compare(baseline: Profile, profile: Profile, max_slowdown: float | None, allow_mismatch: bool) -> Regression:
    """Compare a profile with its baseline, and give a verdict if there is a `max_slowdown`."""
    differences = mismatches(baseline, profile)
    require_alike(baseline, profile, differences, allow_mismatch or max_slowdown is None)
    if baseline.setup is None and profile.setup is None:
        log.warning("Neither profile records its GPU and settings, so trtkit cannot check that they were the same.")
    least: float | None = None
    most: float | None = None
    if (old := baseline.latency) and (new := profile.latency):
        basis, before, now = "latency", old.median_ms, new.median_ms
        if old.median_low_ms and old.median_high_ms and new.median_low_ms and new.median_high_ms:
            least, most = (
                _percent(old.median_high_ms, new.median_low_ms),
                _percent(old.median_low_ms, new.median_high_ms),
            )
    elif baseline.layers and profile.layers:
        basis, before, now = "layers", _typical_ms(baseline, baseline.layers), _typical_ms(profile, profile.layers)
        log.warning("Only sums of layer times can be compared. They include the profiler's cost, and hide the noise.")
    else:
        raise InputError(
            f"Of {baseline.name} and {profile.name}, one has only layer times and the other only latencies. "
            "Give two files of the same kind."
        )
    for side, ms in ((baseline, before), (profile, now)):
        if ms <= 0:
            raise InputError(f"{side.name} took no time at all, so it cannot be compared. Measure it again.")
    slowdown = _percent(before, now)
    bounds = (slowdown, slowdown) if basis == "layers" else (least, most)
    verdict = None if max_slowdown is None else _verdict(*bounds, max_slowdown)
    changes = sorted(_changes(baseline, profile), key=lambda change: -abs(change.ms - change.baseline_ms))
    return Regression(
        baseline.name, basis, before, now, slowdown, least, most, max_slowdown, verdict, (*differences,), (*changes,)
    )


def _percent(before: float, now: float) -> float:
    return round(100 * (now / before - 1), 9)  # so that 1.05 against 1 is not more than 5%


def _verdict(least: float | None, most: float | None, limit: float) -> str:
    if least is None or most is None:
        return "undecided"
    return "passed" if most <= limit else "failed" if least > limit else "undecided"


def enforce(profile: Profile) -> None:
    """Raise GateError if the speed gate failed, or UndecidedError if noise hid the answer."""
    found = profile.regression
    if found is None or found.verdict in (None, "passed"):
        return
    times = f"{found.ms:.4g} ms against {found.baseline_ms:.4g} ms"
    if found.verdict == "failed":
        raise GateError(
            f"{profile.name} is {found.slowdown:.1f}% slower than {found.baseline} ({times}), "
            f"and the limit is {found.max_slowdown:g}%. Look at the layers that changed, or save a new baseline.",
            profile,
        )
    doubt = (
        "There are too few queries to judge the noise"
        if found.least_slowdown is None
        else f"Noise allows a change from {found.least_slowdown:+.1f}% to {found.most_slowdown:+.1f}%"
    )
    raise UndecidedError(
        f"Cannot tell whether {profile.name} is within {found.max_slowdown:g}% of {found.baseline} ({times}). {doubt}. "
        "Measure both with a longer --duration, on an idle GPU with locked clocks.",
        profile,
    )


def _typical_ms(profile: Profile, layers: Sequence[Layer]) -> float:
    return sum(layer.median_ms * layer.invocations / profile.iterations for layer in layers)


def _changes(baseline: Profile, profile: Profile) -> Iterator[LayerChange]:
    if not baseline.layers or not profile.layers:
        return
    layers, split = (*baseline.layers, *profile.layers), len(baseline.layers)
    for group in _matched(baseline.layers, profile.layers):
        old, new = [layers[i] for i in group if i < split], [layers[i] for i in group if i >= split]
        yield LayerChange(
            nodes=tuple(dict.fromkeys(node for layer in (*new, *old) for node in layer.nodes)),
            baseline_layers=tuple(layer.name for layer in old),
            layers=tuple(layer.name for layer in new),
            baseline_ms=_typical_ms(baseline, old),
            ms=_typical_ms(profile, new),
            baseline_precision=_precisions(old),
            precision=_precisions(new),
        )


def _precisions(layers: Sequence[Layer]) -> str | None:
    return "+".join(dict.fromkeys(layer.precision for layer in layers if layer.precision)) or None


def _matched(old: Sequence[Layer], new: Sequence[Layer]) -> list[list[int]]:
    """Group indices into `old + new` by their work. Layers of one name are a pair, and shared nodes link the rest."""
    layers, names = (*old, *new), [*numbered(old), *numbered(new)]
    uses = Counter(names)
    leader = list(range(len(layers)))

    def find(index: int) -> int:
        while leader[index] != index:
            leader[index] = leader[leader[index]]
            index = leader[index]
        return index

    first: dict[object, int] = {}
    for index, (layer, name) in enumerate(zip(layers, names, strict=True)):
        # A reformat has no node, and is named after its neighbour: the tensors that it converts say which it is.
        tensors = [(layer.type, layer.inputs, layer.outputs)] if layer.outputs else []
        for link in [name] if uses[name] == 2 else layer.nodes or tensors:
            leader[find(index)] = find(first.setdefault(link, index))
    groups: dict[int, list[int]] = {}
    for index in range(len(layers)):
        groups.setdefault(find(index), []).append(index)
    return list(groups.values())


def numbered(layers: Sequence[Layer]) -> Iterator[tuple[str, int]]:
    """Yield each layer's name, with how many before it have that name."""
    seen: Counter[str] = Counter()
    for name in (plain_name(layer.name) for layer in layers):
        yield name, seen[name]
        seen[name] += 1
