"""`profile()`: from an engine, a model or a saved profile to a result, gated against a baseline."""

import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trtkit.builder import build
from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.shapes import Shapes
from trtkit.profiler import Profiler
from trtkit.profiling.findings import with_findings
from trtkit.profiling.join import join
from trtkit.profiling.latency import BLOCKS, cautions
from trtkit.profiling.measure import measure
from trtkit.profiling.merge import merge
from trtkit.profiling.regression import compare, enforce
from trtkit.profiling.results import Profile
from trtkit.profiling.saved import read_layer_info, read_profile
from trtkit.runtime.cuda.driver import require_gpu
from trtkit.runtime.timing.loop import Timing
from trtkit.spec.data import Data, RandomData
from trtkit.spec.models import default_engine, is_hub_name
from trtkit.spec.options import BuilderOptions, Precision, changed, flag

log = logging.getLogger(__name__)

Source = PathLike | Profile | Profiler
RETRIES = 2  # each doubles the run, so an undecided gate takes about seven times as long in all
MIN_RETRY_SECONDS = 0.5  # for a run that had only --iterations, and so no duration to double
_RUNTIME_OPTIONS = ("backend", "device", "plugins")


@files.protecting()
def profile(
    source: Source | Sequence[Source],
    *,
    timing: Timing = Timing(),  # noqa: B008
    data: Data = None,
    shapes: Shapes = (),
    precision: Precision = Precision(),
    options: BuilderOptions = BuilderOptions(),
    layer_info: PathLike | None = None,
    baseline: Source | None = None,
    max_slowdown: float | None = None,
    allow_mismatch: bool = False,
    weights: PathLike | None = None,
) -> Profile:
    """Profile an engine, or a model after building it, or open a saved profile. A list of sources is merged.

    With `max_slowdown`, in percent, it raises GateError unless the median is shown to be within that of the baseline's.
    The error's `result` is the profile, and its `exit_code` is 1 rather than 3 if noise hid the answer.
    """
    if max_slowdown is not None and baseline is None:
        raise InputError("--max-slowdown needs a --baseline to compare with.")
    if max_slowdown is not None and not 0 <= max_slowdown < math.inf:
        raise InputError(f"--max-slowdown must be a percentage from 0 up, not {max_slowdown}.")
    sources = list(source) if isinstance(source, Sequence) and not isinstance(source, str) else [source]
    if not sources:
        raise InputError("There is nothing to profile. Give an engine, a model or a saved profile.")
    data = list(data) if isinstance(data, Iterator) else data  # it is read more than once
    information = read_layer_info(layer_info) if layer_info else None
    kinds = {_kind(item) for item in (*sources, *([] if baseline is None else [baseline]))}
    _require_used(
        kinds,
        for_builds=[*changed(precision), *changed(options), *["weights"] * bool(weights)],
        for_runs=[*changed(timing), *["shape"] * bool(shapes), *["data"] * (data is not None)],
        layer_info=bool(information),
    )
    for item in (*sources, baseline):
        if isinstance(item, str | os.PathLike):
            files.protect(item)  # from the build of a model among them

    def opened(item: Source) -> Callable[[Timing], Profile]:
        """Read a saved profile or build a model, and return what gives its profile at a timing."""
        if isinstance(item, Profile | Profiler) or _kind(item) == "saved":
            saved = _saved(item, information)
            return lambda _: saved
        if _kind(item) == "engine":
            return partial(measure, Path(item), data=data, shapes=shapes, options=options)
        engine = _build(Path(item), precision, options, data=data, shapes=shapes, weights=weights)
        return partial(measure, engine, data=data, shapes=(), options=options)

    # The baseline comes first, so that a bad file is found before minutes of building.
    old = None if baseline is None else opened(baseline)
    new = [opened(item) for item in sources]
    for retries_left in range(RETRIES if kinds != {"saved"} else 0, -1, -1):
        parts = [each(timing) for each in new]
        result = parts[0] if len(parts) == 1 else merge(parts, allow_mismatch)
        found = None if old is None else compare(old(timing), result, max_slowdown, allow_mismatch)
        if found is None or found.verdict != "undecided" or not retries_left:
            break
        log.info("Noise hides whether the gate is met, so the run is repeated for twice as long.")
        iterations = timing.iterations and max(timing.iterations * 2, BLOCKS)
        timing = replace(timing, iterations=iterations, duration=max(timing.least_seconds * 2, MIN_RETRY_SECONDS))
    result = replace(result, regression=found)
    for caution in cautions(result):
        log.warning("%s: %s", result.name, caution)
    enforce(result)
    return result


def _kind(source: Source) -> str:
    if isinstance(source, Profile | Profiler):
        return "saved"
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"Cannot profile {type(source).__name__}. Give a path, a Profile or a Profiler.")
    kind = "folder" if is_hub_name(source) else sniff.kind(source)
    if kind in ("onnx", "caffe", "folder"):
        return "model"
    if kind == "json":
        return "saved"
    if kind in ("engine", "unknown"):  # a later TensorRT may change an engine's first bytes
        return "engine"
    if kind in ("text", "html", "empty"):
        raise InputError(f"{source} is not an engine, a model or a profile saved as JSON. Check the path.")
    raise InputError(sniff.explain(source))


def _require_used(kinds: set[str], for_builds: Sequence[str], for_runs: Sequence[str], layer_info: bool) -> None:
    """Refuse an option that would change nothing for these sources, since the user would believe that it had."""
    if "model" not in kinds and (unused := [name for name in for_builds if name not in _RUNTIME_OPTIONS]):
        raise InputError(f"{flag(unused[0])} only applies when a model is built. Give the model, or leave it out.")
    if kinds == {"saved"} and for_runs:
        raise InputError(f"{flag(for_runs[0])} cannot change a saved profile. Give the engine, or leave it out.")
    if layer_info and "saved" not in kinds:
        raise InputError("--layer-info only applies to trtexec's saved profiles. Leave it out.")


def _saved(source: Source, information: dict[str, Any] | None) -> Profile:
    if not isinstance(source, Profiler):
        return source if isinstance(source, Profile) else read_profile(Path(source), information)
    if not source.layers():
        raise InputError(f"The profiler '{source.name}' has seen no inference since its warm-up.")
    layers = tuple(join(source.layers(), information or source._information))
    return with_findings(Profile(source.name, layers=layers, total=source.total()))


def _build(model: Path, precision: Precision, options: BuilderOptions, **inputs: Any) -> Path:
    require_gpu(options.device, "Profiling")
    precision = precision.with_default_fp16()
    # A name of its own: MODEL.trt may be an engine that the user built with other options.
    output = default_engine(model).with_suffix(f".{precision.label.lower().replace('+', '-')}.profile.trt")
    if (precision.input_type == "uint8" or options.frame) and inputs["data"] is None and not precision.calib_cache:
        inputs["data"] = RandomData()  # any normalization takes the same time
    built = build(model, output, precision=precision, options=replace(options, measure_latency=False), **inputs)
    log.info("%s %s", "Reusing" if built.reused else "Built", built.engine)
    return built.engine
