"""What the terminal, Markdown and HTML forms of a profile all say."""

from collections.abc import Sequence

from trtkit.profiling.join import brief_name
from trtkit.profiling.results import Latency, LayerChange, Profile, Regression, Setup


def summary(profile: Profile) -> dict[str, str]:
    """Return the labelled lines on a profile's setup and latency."""
    return (_setup(profile.setup) if profile.setup else {}) | (_latency(profile.latency) if profile.latency else {})


def _setup(setup: Setup) -> dict[str, str]:
    run = [
        "CUDA graph" if setup.cuda_graph else "no CUDA graph",
        "with transfers" if setup.transfers else "no transfers",
        f"{setup.streams} stream{'s' * (setup.streams != 1)}",
        *[f"profile {setup.profile}"] * bool(setup.profile),
    ]
    return {
        "Engine": ", ".join(str(part) for part in (setup.precision, setup.tensorrt, setup.gpu) if part),
        "Run": ", ".join([*(f"{name}:{shape}" for name, shape in setup.shapes.items()), *run]),
    }


def _latency(latency: Latency) -> dict[str, str]:
    figures = {name: getattr(latency, f"{name}_ms") for name in ("min", "mean", "p90", "p95", "p99")}
    samples = "" if latency.samples_per_second is None else f", {latency.samples_per_second:,.1f} samples/s"
    parts = {name: getattr(latency, f"{name}_ms") for name in ("enqueue", "upload", "compute", "download")}
    return {
        "Latency": f"{latency.median_ms:.4f} ms median of {latency.queries:,}, variation {latency.variation:.1%}",
        "Spread": ", ".join(f"{name} {ms:.4f}" for name, ms in figures.items()) + " ms",
        "Parts": ", ".join(f"{name} {ms:.4f}" for name, ms in parts.items() if ms) + " ms",
        "Throughput": f"{latency.queries_per_second:,.1f} queries/s{samples}",
    }


def layers_caption(profile: Profile) -> str:
    return f"Layer times in ms, from {profile.iterations:,} iterations with the profiler, which adds time."


def verdict(found: Regression) -> str:
    what = "Median latency" if found.basis == "latency" else "The sum of layer times"
    text = f"{what} is {found.ms:.4f} ms against {found.baseline_ms:.4f} ms in {found.baseline}: {found.slowdown:+.1f}%"
    if found.least_slowdown is not None:
        text += f" (noise allows {found.least_slowdown:+.1f}% to {found.most_slowdown:+.1f}%)"
    if found.verdict:
        text += f". Gate of {found.max_slowdown:g}%: {found.verdict}"
    if found.mismatches:
        text += f". They were not measured alike: {'; '.join(found.mismatches)}"
    return text + "."


def change_name(change: LayerChange) -> str:
    return (change.layers or change.baseline_layers)[0]


def change_note(change: LayerChange) -> str:
    """Describe a change, as in `FP16 to INT8, 3 layers to 1`."""
    old, new = len(change.baseline_layers), len(change.layers)
    if not old or not new:
        return "added" if new else "removed"
    notes = [f"{old} layer{'s' * (old > 1)} to {new}"] if old != new else []
    if change.baseline_precision and change.precision and change.baseline_precision != change.precision:
        notes.insert(0, f"{change.baseline_precision} to {change.precision}")
    return ", ".join(notes)


def label(nodes: Sequence[str], name: str, width: int) -> str:
    """Return as many of a layer's nodes as fit, or its name if it has none. Later ones drop the first's folders."""
    if not nodes:
        return shorten(brief_name(name), width)
    folders = nodes[0].split("/")[:-1]
    prefixes = ["/".join(folders[:count]) + "/" for count in range(len(folders), 1, -1)]
    text, shown = nodes[0], 1
    for node in nodes[1:]:
        brief = next((node.removeprefix(prefix) for prefix in prefixes if node.startswith(prefix)), node)
        if len(f"{text}, {brief}{_more(len(nodes) - shown - 1)}") > width:
            break
        text, shown = f"{text}, {brief}", shown + 1
    more = _more(len(nodes) - shown)
    return shorten(text, width - len(more)) + more


def _more(count: int) -> str:
    return f" +{count}" if count else ""


def shorten(text: str, width: int) -> str:
    """Cut the middle out of a text that is too long, since names differ at both ends."""
    if len(text) <= width:
        return text
    keep = max(width - 2, 2)
    return f"{text[: keep // 3]}..{text[keep // 3 - keep :]}"
