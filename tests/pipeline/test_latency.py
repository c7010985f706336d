"""The brief timing after a build."""

import pytest

from tests.support.builds import RANGE
from tests.support.machine import H100

pytestmark = pytest.mark.usefixtures("workdir")


@pytest.mark.parametrize("capturable", [True, False])
def test_a_build_times_its_engine_at_the_optimum_without_transfers(build, machine, capturable):
    machine.driver.copy_ms = 50

    @machine.on_build
    def slow(engine):
        engine.latency_ms, engine.capturable = 7, capturable

    done = build("--shape", RANGE)
    latency = done.record.latency
    assert latency.median_ms == pytest.approx(7, rel=0.01) and latency.cuda_graph == capturable
    assert (
        latency.shapes == {"input": "4x3x16x16"} == {"input": "x".join(map(str, machine.engines[0].shapes[0]["input"]))}
    )
    assert "ms on NVIDIA GeForce RTX 4090 at input:4x3x16x16" in " ".join(done.out.split())


@pytest.mark.parametrize(
    ("gpu", "flags"), [(None, ()), (H100, ()), (..., ("--no-measure-latency",)), (..., ("--check-on", "simulation"))]
)
def test_an_engine_that_is_not_to_run_is_said_to_be_untimed(build, machine, gpu, flags):
    if gpu is not ...:
        machine.install(gpu=gpu)
    done = build("--shape", RANGE, *flags)
    assert done.record.latency is None and "not timed" in done.out
    assert machine.engine("model.trt").runs == 0


def test_a_failure_to_time_costs_the_figure_and_not_the_engine(build, machine):
    machine.on_build(lambda engine: setattr(engine, "format", "CHW4"))
    done = build("--shape", RANGE)
    assert done.record.latency is None and "The engine is not timed" in done.err and "CHW4" in done.err
