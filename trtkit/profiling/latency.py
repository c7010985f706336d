"""From the times of single queries to latency figures, and what may make them misleading."""

import numpy as np
from numpy.typing import NDArray

from trtkit.profiling.results import Latency, Profile
from trtkit.runtime.timing.loop import Timeline

BLOCKS = 10  # of queries, whose medians bound the run's: see `_median_bounds`
ENQUEUE_BOUND = 0.8  # of the compute time, at which trtexec warns too
NOISY = 0.1  # deviation over mean, at which single queries differ by more than a gate of a few percent


def summarize(timeline: Timeline, batch: int | None) -> Latency:
    """Return the latency figures of a run. `batch` is the samples in a query, if that is known."""
    times = timeline["upload_ms"] + timeline["compute_ms"] + timeline["download_ms"]
    least, median, p90, p95, p99, most = map(float, np.percentile(times, [0, 50, 90, 95, 99, 100]))
    rate, mean = 1e3 * timeline.queries / timeline.span_ms if timeline.span_ms > 0 else 0.0, float(times.mean())
    low, high = _median_bounds(times)
    return Latency(
        queries=timeline.queries,
        queries_per_second=rate,
        samples_per_second=None if batch is None else rate * batch,
        min_ms=least,
        median_ms=median,
        mean_ms=mean,
        p90_ms=p90,
        p95_ms=p95,
        p99_ms=p99,
        max_ms=most,
        variation=float(times.std()) / mean if mean else 0.0,
        median_low_ms=low,
        median_high_ms=high,
        **{part: float(np.median(timeline[part])) for part in ("enqueue_ms", "upload_ms", "compute_ms", "download_ms")},
    )


def _median_bounds(times: NDArray[np.float64]) -> tuple[float | None, float | None]:
    """Return a confidence interval for the median, from the medians of long blocks of queries.

    Neighbouring queries share a clock speed and a temperature, so they are not independent. The second and ninth of ten
    independent values hold their true median 98 times in 100, whatever their distribution.
    """
    if len(times) < BLOCKS:
        return None, None
    medians = sorted(float(np.median(block)) for block in np.array_split(times, BLOCKS))
    median = float(np.median(times))
    return min(medians[1], median), max(medians[-2], median)


def cautions(profile: Profile) -> list[str]:
    """Return a warning for each thing that makes the latency misleading: the host, the transfers or noise."""
    latency, setup = profile.latency, profile.setup
    if latency is None:
        return []
    found = []
    streams = setup.streams if setup else 1
    # One thread feeds every stream, so it has that much less time for each.
    if latency.enqueue_ms * streams > ENQUEUE_BOUND * latency.compute_ms:
        remedy = "Use a larger batch" if setup and setup.cuda_graph else "Use a CUDA graph or a larger batch"
        found.append(
            f"The run is enqueue-bound: the host takes {latency.enqueue_ms:.3g} ms to queue a query that computes for "
            f"{latency.compute_ms:.3g} ms, so the GPU may be waiting. {remedy}."
        )
    for tensors, ms in (("inputs", latency.upload_ms), ("outputs", latency.download_ms)):
        if ms > latency.compute_ms:
            found.append(
                f"The run is transfer-bound: copying the {tensors} takes {ms:.3g} ms, and computing "
                f"{latency.compute_ms:.3g} ms. Make them smaller, or keep them on the GPU."
            )
    if latency.variation > NOISY:
        found.append(
            f"The run is noisy: latency varies by {latency.variation:.0%} of its mean. "
            "Stop other work on the GPU, and lock its clocks."
        )
    return found
