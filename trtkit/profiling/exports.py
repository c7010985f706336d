"""A profile in the layouts that other tools read: trtexec's two, CSV, and Chrome's trace."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from trtkit.core.errors import InputError
from trtkit.profiling.results import Profile
from trtkit.runtime.timing.loop import COLUMNS

MAX_TRACED_QUERIES = 2000  # at four events each, a trace of about a megabyte
_CSV_COLUMNS = ("name", "type", "precision", "invocations", "total_ms", "mean_ms", "median_ms", "p95_ms", "share")


def _array(rows: Sequence[dict[str, Any]]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"


def _require_layers(profile: Profile) -> None:
    if not profile.layers:
        raise InputError(f"{profile.name} holds no layer times to export. Profile the engine itself.")


def trtexec_profile(profile: Profile) -> str:
    """Return the JSON of trtexec's --exportProfile. NVIDIA's engine explorer drops a row with any other key."""
    _require_layers(profile)
    rows = [
        {
            "name": layer.name,
            "timeMs": layer.total_ms,
            "averageMs": layer.total_ms / profile.iterations,
            "medianMs": layer.median_ms,
            "percentage": 100 * layer.share,
        }
        for layer in profile.layers
    ]
    return _array([{"count": profile.iterations}, *rows])


def _queries(profile: Profile, limit: int | None = None) -> Iterator[dict[str, float]]:
    for row in profile._timeline.rows[:limit] if profile._timeline else ():
        yield dict(zip(COLUMNS, row.tolist(), strict=True))


def trtexec_times(profile: Profile) -> str:
    """Return the JSON of trtexec's --exportTimes."""
    if profile._timeline is None:
        raise InputError(f"{profile.name} does not hold the time of each query. Export them when the engine is timed.")
    parts = {"H2d": "upload", "Compute": "compute", "D2h": "download"}
    rows = []
    for query in _queries(profile):
        row = {}
        for theirs, ours in {"Enq": "enqueue", **parts}.items():
            row[f"start{theirs}Ms"] = query[f"{ours}_start"]
            row[f"end{theirs}Ms"] = query[f"{ours}_start"] + query[f"{ours}_ms"]
        lengths = {f"{theirs.lower()}Ms": query[f"{ours}_ms"] for theirs, ours in parts.items()}
        rows.append({key: round(ms, 6) for key, ms in (row | lengths | {"latencyMs": sum(lengths.values())}).items()})
    return _array(rows)


def to_csv(profiles: Sequence[Profile]) -> str:
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(["profile", *_CSV_COLUMNS, "inputs", "outputs", "tactic", "nodes", "reason"])
    for profile in profiles:
        _require_layers(profile)
        for layer in profile.layers:
            row = [profile.name, *(getattr(layer, column) for column in _CSV_COLUMNS)]
            row += ["; ".join(layer.inputs), "; ".join(layer.outputs), layer.tactic, "; ".join(layer.nodes)]
            writer.writerow(map(_inert, [*row, layer.reason]))
    return out.getvalue()


def _inert(value: object) -> object:
    """Escape a cell that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    text = value.replace("\0", "\\x00")  # Python 3.10's writer refuses it
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r")) else text


def to_trace(profiles: Sequence[Profile]) -> str:
    """Return the layers and the first queries in Chrome's trace format."""
    events = [{**event, "pid": number} for number, profile in enumerate(profiles, 1) for event in _events(profile)]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}) + "\n"


def _events(profile: Profile) -> Iterator[dict[str, Any]]:
    tracks: dict[str, int] = {}

    def span(track: str, name: str, start_ms: float, ms: float, **details: object) -> dict[str, Any]:
        thread = tracks.setdefault(track, len(tracks) + 1)
        return {"ph": "X", "name": name, "tid": thread, "ts": start_ms * 1e3, "dur": ms * 1e3, "args": details}

    # TensorRT reports how long a layer took but not when, so the layers are laid end to end.
    moment = 0.0
    for layer in profile.layers:
        ms = layer.total_ms / profile.iterations
        details = {"type": layer.type, "precision": layer.precision, "tactic": layer.tactic, "nodes": layer.nodes}
        yield span("Layers of a mean iteration", layer.name, moment, ms, **details)
        moment += ms
    queries = list(_queries(profile, MAX_TRACED_QUERIES))
    zero = min((min(query["enqueue_start"], query["upload_start"]) for query in queries), default=0)
    for query in queries:
        for part in ("enqueue", "upload", "compute", "download"):
            if query[f"{part}_ms"]:
                track = f"Stream {query['stream']:.0f}: {part}"
                yield span(track, part, query[f"{part}_start"] - zero, query[f"{part}_ms"])
    yield {"ph": "M", "name": "process_name", "tid": 0, "args": {"name": profile.name}}
    for track, thread in tracks.items():
        yield {"ph": "M", "name": "thread_name", "tid": thread, "args": {"name": track}}
