import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import trtkit
from tests.support import models
from trtkit.calibrators import cache
from trtkit.calibrators.histogram import Histogram
from trtkit.calibrators.methods import choose_range

METHODS = ["entropy", "percentile", "mse", "max"]
finite = arrays(np.float32, st.integers(0, 200), elements=st.floats(-(2.0**100), 2.0**100, width=32))
seeded = settings(max_examples=60, derandomize=True, deadline=None)


def histogram_of(*parts):
    histogram = Histogram()
    assert all([histogram.add(np.asarray(part, np.float32)) for part in parts])  # noqa: C419
    return histogram


@seeded
@given(finite, finite)
def test_a_histogram_depends_on_neither_order_nor_sign_nor_batching(first, second):
    whole, parts = histogram_of(np.concatenate([first, second])), histogram_of(-second, first[::-1])
    assert np.array_equal(whole.counts, parts.counts)
    assert whole.peak == parts.peak == np.abs(np.concatenate([first, second])).max(initial=0)


@seeded
@given(finite, st.sampled_from(METHODS))
def test_any_values_give_a_positive_range_within_the_peak(values, method):
    histogram = histogram_of(values)
    assert 0 < choose_range(histogram, method) <= (histogram.peak if histogram.counts.any() else 1)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_reported(bad):
    histogram = Histogram()
    assert not histogram.add(np.float32([1, bad, -3]))
    assert histogram.peak == 3


def test_percentile_is_numpys_to_within_a_bin():
    values = np.random.default_rng(0).laplace(size=500_000)
    got = choose_range(histogram_of(values), "percentile", 99.9)
    assert got == pytest.approx(np.percentile(np.abs(values), 99.9), rel=1 / 128)


def test_mse_has_the_least_squared_error():
    values = np.random.default_rng(0).laplace(size=200_000)

    def error(limit):
        step = limit / 127
        return np.square(np.rint(values / step).clip(-127, 127) * step - values).sum()

    best = min(map(error, np.linspace(4, np.abs(values).max(), 60)))
    assert error(choose_range(histogram_of(values), "mse")) < 1.03 * best


def test_entropy_is_among_the_best_cuts_of_a_plain_search():
    histogram = histogram_of(np.random.default_rng(0).standard_t(5, size=400_000))
    counts = histogram.linear(2048)

    def divergence(cut):
        kept = counts[:cut]
        p = np.append(kept[:-1], counts[cut - 1 :].sum())
        level = np.arange(cut) * 128 // cut
        q = (np.bincount(level, kept) / np.maximum(np.bincount(level, kept > 0), 1))[level] * (kept > 0)
        p, q = p / p.sum(), q / q.sum()
        return np.inf if (q[p > 0] == 0).any() else (p[p > 0] * np.log(p[p > 0] / q[p > 0])).sum()

    curve = {cut: divergence(cut) for cut in range(128, 2049)}
    good = [histogram.peak * cut / 2048 for cut in curve if curve[cut] < 1.1 * min(curve.values())]
    assert histogram.peak / 10 < min(good) < choose_range(histogram, "entropy") < max(good) < histogram.peak / 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("seed", range(8))
def test_ranges_hardly_move_under_the_rounding_of_tf32(method, seed):
    generator = np.random.default_rng(seed)
    values = generator.standard_t(4, size=1_000_000)
    rounded = values * generator.normal(1, 1e-3, values.shape)
    first, second = (choose_range(histogram_of(each), method) for each in (values, rounded))
    assert first == pytest.approx(second, rel=0.02)


def test_the_cache_holds_the_ranges_of_the_method(tmp_path):
    data = models.normal(12, 3, 16, 16)
    precision = trtkit.Precision(int8=True, method="max", calib_cache=tmp_path / "ranges.cache")
    path = models.save(models.cnn(), tmp_path / "m.onnx")
    trtkit.quantize(path, tmp_path / "q.onnx", precision=precision, data=data, validation=data)
    assert cache.read(precision.calib_cache).ranges["input"] == pytest.approx(np.abs(data).max())
