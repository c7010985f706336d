"""Reading saved profiles: trtkit's own, and trtexec's --exportProfile and --exportTimes."""

import math
from dataclasses import fields, replace
from pathlib import Path
from types import GenericAlias
from typing import Any

import numpy as np

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.serialization import plain, read_json, restore, to_json
from trtkit.profiler import LayerTime
from trtkit.profiling.findings import with_findings
from trtkit.profiling.join import join
from trtkit.profiling.latency import summarize
from trtkit.profiling.results import Profile
from trtkit.runtime.timing.loop import Timeline

FORMAT, VERSION = "trtkit.profile", 1


def to_saved(profile: Profile) -> str:
    """Return the JSON that `read_profile` opens again."""
    return to_json({"format": FORMAT, "version": VERSION, **plain(profile)})


def read_profile(path: Path, information: dict[str, Any] | None = None) -> Profile:
    """Read a profile of trtkit or trtexec. `information` is the inspector's description of trtexec's layers."""
    stored = read_json(path)
    try:
        profile = _from_trtexec(path, stored, information) if isinstance(stored, list) else _from_trtkit(path, stored)
        _require_sound(profile)
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{path} is damaged or is not a profile: {detail}. Save it again.") from error
    return with_findings(profile)


def read_layer_info(path: PathLike) -> dict[str, Any]:
    stored = read_json(path)
    if not isinstance(stored, dict) or not isinstance(stored.get("Layers"), list):
        raise InputError(f"{path} does not describe an engine's layers. Write it with trtexec --exportLayerInfo.")
    return stored


def _from_trtkit(path: Path, stored: dict[str, Any]) -> Profile:
    kind = stored.get("format")
    if kind == "trtkit.record":
        raise InputError(f"{path} is the record of a build, not a profile. Give the engine beside it.")
    if "Layers" in stored:
        raise InputError(f"{path} describes layers but has no times. Give it as --layer-info, beside a profile.")
    if kind != FORMAT and (kind, stored.get("command")) != ("trtkit.result", "profile"):
        raise InputError(f"{path} is not a profile. Write one with `trtkit profile --save` or trtexec --exportProfile.")
    if stored["version"] > VERSION:
        raise InputError(f"{path} is a version {stored['version']} profile, from a later trtkit. Upgrade trtkit.")
    if kind != FORMAT:  # what --json prints
        found = (stored["result"] or {}).get("profiles", [])
        if len(found) != 1:
            raise InputError(f"{path} holds {len(found)} profiles, not one. Save each with --save.")
        stored = found[0]
    # A stored verdict was about another baseline, and must not pass for this run's.
    profile: Profile = restore(Profile, {**stored, "regression": None, "_timeline": None})
    return replace(profile, name=path.name)


def _from_trtexec(path: Path, rows: list[Any], information: dict[str, Any] | None) -> Profile:
    if rows and "startComputeMs" in rows[0]:
        timeline = _timeline(rows)
        return Profile(path.name, latency=summarize(timeline, None), _timeline=timeline)
    if not rows or "count" not in rows[0]:
        raise ValueError("it starts with neither an iteration count nor a query's times")
    count = int(rows[0]["count"])
    if count < 1:
        raise ValueError("it holds no iterations")
    whole = sum(float(row["timeMs"]) for row in rows[1:])
    times = []
    for row in rows[1:]:
        total, mean = float(row["timeMs"]), float(row["averageMs"])
        median = float(row.get("medianMs", mean))  # an older trtexec writes none
        times.append(LayerTime(row["name"], count, total, mean, median, None, total / whole if whole else 0.0))
    summed = LayerTime("Total", count, whole, whole / count, sum(row.median_ms for row in times), None, 1.0)
    return Profile(path.name, layers=tuple(join(times, information)), total=summed)


def _timeline(queries: list[dict[str, Any]]) -> Timeline:
    names = ("startEnqMs", "endEnqMs", "startH2dMs", "h2dMs", "startComputeMs", "computeMs", "startD2hMs", "d2hMs")
    rows = np.array([[0, *(float(query[name]) for name in names)] for query in queries])
    if not np.isfinite(rows).all():
        raise ValueError("a time is not a number")
    rows[:, 2] -= rows[:, 1]
    return Timeline(rows, len(rows), float((rows[:, 7] + rows[:, 8]).max() - rows[:, 3].min()))


def _require_sound(profile: Profile) -> None:
    """Refuse a NaN, a zero or bounds in the wrong order, any of which would decide a gate."""
    if not profile.layers and profile.latency is None:
        raise ValueError("it holds no times")
    for part in (profile.setup, profile.latency, profile.total, *profile.layers):
        for item in fields(part) if part else ():
            if not _fits(value := getattr(part, item.name), item.type):
                raise ValueError(f"{item.name} cannot be {value!r}")
    if profile.layers and profile.iterations < 1:
        raise ValueError("it holds no iterations")
    latency = profile.latency
    if latency and not (latency.median_low_ms or 0) <= latency.median_ms <= (latency.median_high_ms or math.inf):
        raise ValueError("its median lies outside its own bounds")


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(value, tuple | dict) and isinstance(kind, GenericAlias):
        return all(isinstance(text, str) for text in value)
    return isinstance(value, kind) and (not isinstance(value, int | float) or 0 <= value < math.inf)
