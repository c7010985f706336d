"""Merging several profiles into one."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any, TypeVar

from trtkit.profiler import Key, LayerTime
from trtkit.profiling.findings import with_findings
from trtkit.profiling.regression import mismatches, numbered, require_alike
from trtkit.profiling.results import Latency, Layer, Profile

Times = TypeVar("Times", bound=LayerTime)


def merge(profiles: Sequence[Profile], allow_mismatch: bool) -> Profile:
    """Merge profiles. Counts, totals and means are exact. No samples are kept, so percentiles are weighted means."""
    for other in profiles[1:]:
        require_alike(profiles[0], other, mismatches(profiles[0], other), allow_mismatch)
    rows: dict[Key, list[Layer]] = {}
    for profile in profiles:
        for key, layer in zip(numbered(profile.layers), profile.layers, strict=True):
            rows.setdefault(key, []).append(layer)
    totals = [profile.total for profile in profiles if profile.total]
    whole = sum(total.total_ms for total in totals)
    timed = [profile for profile in profiles if profile.latency]
    merged = Profile(
        " + ".join(dict.fromkeys(profile.name for profile in profiles)),
        profiles[0].setup,
        _latency([profile.latency for profile in timed if profile.latency]) if timed else None,
        tuple(_row(parts, whole) for parts in rows.values()),
        _row(totals, whole) if totals else None,
        _timeline=timed[0]._timeline if len(timed) == 1 else None,
    )
    return with_findings(merged)


def _mean(parts: Sequence[object], name: str, weights: Sequence[int]) -> Any:
    values = [getattr(part, name) for part in parts]
    if None in values:
        return None
    return sum(value * weight for value, weight in zip(values, weights, strict=True)) / max(sum(weights), 1)


def _row(parts: Sequence[Times], whole_ms: float) -> Times:
    counts, total = [part.invocations for part in parts], sum(part.total_ms for part in parts)
    means = {name: _mean(parts, name, counts) for name in ("mean_ms", "median_ms", "p95_ms")}
    return replace(
        parts[0], invocations=sum(counts), total_ms=total, share=total / whole_ms if whole_ms else 0, **means
    )


def _latency(parts: Sequence[Latency]) -> Latency:
    counts = [part.queries for part in parts]
    merged = Latency(**{item.name: _mean(parts, item.name, counts) for item in fields(Latency)})
    square = sum(part.queries * part.mean_ms**2 * (1 + part.variation**2) for part in parts) / max(sum(counts), 1)
    bounded = merged.median_low_ms is not None and merged.median_high_ms is not None
    low, high = min(part.median_low_ms or 0 for part in parts), max(part.median_high_ms or 0 for part in parts)
    return replace(
        merged,
        queries=sum(counts),
        min_ms=min(part.min_ms for part in parts),
        max_ms=max(part.max_ms for part in parts),
        variation=max(square / merged.mean_ms**2 - 1, 0) ** 0.5 if merged.mean_ms else 0,
        # The difference between runs is noise too.
        median_low_ms=min(low, merged.median_ms) if bounded else None,
        median_high_ms=max(high, merged.median_ms) if bounded else None,
    )
