"""`profile()`: from an engine, a model or a saved profile to a result, gated against a baseline."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from trtkit.spec.data import Data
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
    request = _Request(data, shapes, precision, options, read_layer_info(layer_info) if layer_info else None, weights)
    request.require_used([_kind(item) for item in (*sources, *([] if baseline is None else [baseline]))], timing)
    for item in (*sources, baseline):
        if isinstance(item, str | os.PathLike):
            files.protect(item)  # from the build of a model among them
    # The baseline comes first, so that a bad file is found before minutes of building.
    old = None if baseline is None else request.open(baseline)
    new = [request.open(item) for item in sources]
    can_repeat = any(isinstance(item, _Engine) for item in (old, *new))
    for retries_left in range(RETRIES, -1, -1):
        parts = [request.profile(item, timing) for item in new]
        result = parts[0] if len(parts) == 1 else merge(parts, allow_mismatch)
        found = None if old is None else compare(request.profile(old, timing), result, max_slowdown, allow_mismatch)
        if found is None or found.verdict != "undecided" or not can_repeat or not retries_left:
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
    kind = sniff.kind(source)
    if kind in ("onnx", "caffe"):
        return "model"
    if kind == "json":
        return "saved"
    if kind in ("engine", "unknown"):  # a later TensorRT may change an engine's first bytes
        return "engine"
    if kind in ("text", "html", "empty"):
        raise InputError(f"{source} is not an engine, a model or a profile saved as JSON. Check the path.")
    raise InputError(sniff.explain(source))


@dataclass(frozen=True)
class _Engine:
    path: Path
    shapes: Shapes


@dataclass(frozen=True)
class _Request:
    data: Data
    shapes: Shapes
    precision: Precision
    options: BuilderOptions
    information: dict[str, Any] | None
    weights: PathLike | None

    def require_used(self, kinds: Sequence[str], timing: Timing) -> None:
        """Refuse an option that would change nothing, since the user would believe that it had."""
        if "model" not in kinds:
            for name in (*changed(self.precision), *changed(self.options), *["weights"] * bool(self.weights)):
                if name not in _RUNTIME_OPTIONS:
                    raise InputError(
                        f"{flag(name)} only applies when a model is built. Give the model, or leave it out."
                    )
        if set(kinds) == {"saved"}:
            if given := [*changed(timing), *["shape"] * bool(self.shapes), *["data"] * (self.data is not None)]:
                raise InputError(f"{flag(given[0])} cannot change a saved profile. Give the engine, or leave it out.")
        elif self.information and "saved" not in kinds:
            raise InputError("--layer-info only applies to trtexec's saved profiles. Leave it out.")

    def open(self, source: Source) -> Profile | _Engine:
        if isinstance(source, Profile):
            return source
        if isinstance(source, Profiler):
            if not source.layers():
                raise InputError(f"The profiler '{source.name}' has seen no inference since its warm-up.")
            layers = tuple(join(source.layers(), self.information or source._information))
            return with_findings(Profile(source.name, layers=layers, total=source.total()))
        path, kind = Path(source), _kind(source)
        if kind == "saved":
            return read_profile(path, self.information)
        return _Engine(path, self.shapes) if kind == "engine" else _Engine(self._build(path), ())

    def _build(self, model: Path) -> Path:
        require_gpu(self.options.device, "Profiling")
        # A name of its own: MODEL.trt may be an engine that the user built with other options.
        output = model.with_suffix(f".{self.precision.label.lower().replace('+', '-')}.profile.trt")
        options = replace(self.options, measure_latency=False)
        built = build(
            model,
            output,
            precision=self.precision,
            data=self.data,
            shapes=self.shapes,
            options=options,
            weights=self.weights,
        )
        log.info("%s %s", "Reusing" if built.reused else "Built", built.engine)
        return built.engine

    def profile(self, item: Profile | _Engine, timing: Timing) -> Profile:
        return item if isinstance(item, Profile) else measure(item.path, timing, self.data, item.shapes, self.options)
