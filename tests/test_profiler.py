from contextlib import closing

import numpy as np
import pytest

import trtkit
from tests.support.recordings import replaying
from trtkit import InputError, Profiler
from trtkit.runtime.inference.loading import load_engine
from trtkit.runtime.timing.bench import Bench


def feed(profiler, *iterations):
    """Each iteration is a string of one-letter layers, which take 1, 2, 3... ms."""
    for names in iterations:
        for place, name in enumerate(names, 1):
            profiler.report_layer_time(name, place)
    return profiler


def counts(profiler):
    return [(row.name, row.invocations, row.total_ms) for row in profiler.layers()]


def test_statistics_match_numpy_and_warm_up_is_dropped():
    times = np.random.default_rng(0).lognormal(-3, 0.3, (203, 2))
    times[:3] = 50
    profiler = Profiler(warmup=3)
    for first, second in times:
        profiler.report_layer_time("a", first)
        profiler.report_layer_time("b", second)
    kept = times[3:]
    for row, values in zip((*profiler.layers(), profiler.total()), (*kept.T, kept.sum(1)), strict=True):
        got = row.invocations, row.total_ms, row.mean_ms, row.median_ms, row.p95_ms, row.share
        want = 200, values.sum(), values.mean(), *np.percentile(values, [50, 95]), values.sum() / kept.sum()
        assert got == pytest.approx(want)


@pytest.mark.parametrize("layers", ["", "arbr"])
def test_layers_with_equal_names_stay_apart(layers):
    profiler = feed(Profiler(warmup=0, layers=layers), "arbr", "arbr")
    assert counts(profiler) == [("a", 2, 2), ("r", 2, 4), ("b", 2, 6), ("r", 2, 8)]


def test_a_twin_of_the_first_layer_starts_no_iteration():
    profiler = feed(Profiler(warmup=0, layers="rar"), "rar", "rar")
    assert counts(profiler) == [("r", 2, 2), ("a", 2, 4), ("r", 2, 6)]
    assert profiler.total().invocations == 2


def test_a_loop_adds_invocations_to_its_layers():
    profiler = feed(Profiler(warmup=0, layers="abcz"), "abcbcbcz", "abcz", "az")
    assert [row.invocations for row in profiler.layers()] == [3, 4, 4, 3]
    assert (profiler.total().invocations, profiler.total().median_ms) == (3, 10)


def test_branches_count_only_when_taken_though_they_share_a_name():
    profiler = feed(Profiler(warmup=0, layers="ctxexz"), "ctxz", "cexz", "cexz")
    assert [row[:2] for row in counts(profiler)] == [("c", 3), ("t", 1), ("x", 1), ("z", 3), ("e", 2), ("x", 2)]


def test_marked_iterations_allow_a_loop_at_the_start():
    profiler = Profiler(layers="bz")
    for names in ("bz", "bbbz", "bbz"):
        with profiler.iteration():
            feed(profiler, names)
    assert counts(profiler) == [("b", 5, 9), ("z", 2, 7)]
    assert profiler.total().invocations == 2


def test_merging_equals_one_long_run_and_leaves_the_parts():
    first, second = feed(Profiler("one", warmup=0), "ab"), feed(Profiler("two", warmup=0), "acb", "acb")
    merged, whole = first.merge(second, name="both"), feed(Profiler(warmup=0), "ab", "acb", "acb")
    assert (merged.name, merged.layers(), merged.total()) == ("both", whole.layers(), whole.total())
    assert first.total().invocations == 1


def test_memory_is_bounded_and_percentiles_stay_close():
    times = np.random.default_rng(0).uniform(0.1, 0.3, 30_000)
    profiler = Profiler(warmup=0)
    for ms in times.tolist():
        profiler.report_layer_time("a", ms)
    (row,) = profiler.layers()
    assert len(profiler._times["a", 0].counts) <= 512
    assert (row.invocations, row.total_ms) == (30_000, pytest.approx(times.sum()))
    assert [row.median_ms, row.p95_ms] == pytest.approx(np.percentile(times, [50, 95]), rel=0.005)


@pytest.fixture
def execution(machine, tmp_path):
    """It has TensorRT's `context`, ready to run."""
    with (
        closing(load_engine(replaying(machine, tmp_path / "model.trt").path)) as engine,
        engine.device.active(),
        Bench(engine, 0, {"input": np.zeros((1, 3, 4, 4))}).execution() as ready,
    ):
        yield ready


def test_in_a_users_own_program(execution):
    context = execution.context
    profiler = Profiler("mine").attach(context)
    for _ in range(4):
        context.execute_async_v3(execution.stream)
    assert isinstance(context.profiler, execution.engine.backend.trt.IProfiler)
    assert {row.invocations for row in profiler.layers()} == {3}
    assert str(profiler).endswith("100.0%  Total")
    result = trtkit.profile(profiler)
    assert (result.name, result.iterations, result.layers[1].precision) == ("mine", 3, "INT8")
    with pytest.raises(InputError, match="one for each"):
        profiler.attach(context)


def test_an_error_inside_the_callback_comes_out_later(execution):
    context = execution.context
    profiler = Profiler().attach(context)
    context.profiler.report_layer_time("a", float("nan"))
    with pytest.raises(InputError, match="nan"):
        profiler.layers()


def test_misuse():
    with pytest.raises(InputError, match="IExecutionContext"):
        Profiler().attach(object())
    with pytest.raises(InputError, match="no inference"):
        trtkit.profile(Profiler())
