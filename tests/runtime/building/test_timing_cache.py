"""Kernel timings are kept between builds, unless they would mislead, and never at the cost of a build."""

import logging
import os
from contextlib import nullcontext
from pathlib import Path

import pytest

from tests.support import models
from tests.support.machine import H100
from tests.support.machine.engines import log_error
from trtkit import BuilderOptions
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building import timing_cache
from trtkit.runtime.building.compile import Job, compile_engine
from trtkit.runtime.cuda import processes

OWN = "00000000:01:00.0"


@pytest.fixture
def smi(monkeypatch):
    """What nvidia-smi says: the GPU's `percent` at each reading, of which the last stays, and its `processes`."""
    state = {"percent": ["0 %"], "processes": 1}

    def answer(query):
        if "compute-apps" in query:
            return f"{OWN}\n" * state["processes"]
        percent = state["percent"].pop(0) if state["percent"][1:] else state["percent"][0]
        return f"00000000:02:00.0, 100 %\n{OWN}, {percent}\n"

    monkeypatch.setattr(processes, "ask_nvidia_smi", answer)
    monkeypatch.setattr(processes, "PAUSE_SECONDS", 0)
    return state


@pytest.fixture
def times(machine, smi):
    """Builds a model of one node, and says whether that had to be timed."""
    machine.install("8.6")

    def build(node="a", meanwhile=lambda: None, **options):
        source = models.model(f"(float[4] x) => (float[4] {node}) {{ {node} = Relu (x) }}").SerializeToString()
        job = Job(source, [], BuilderOptions(**options), prepare=lambda *_: nullcontext(meanwhile()))
        return bool(machine.engine_of(compile_engine(load_backend(), job).serialized).timed)

    return build


def caches():
    return sorted(Path(os.environ["TRTKIT_CACHE_DIR"]).glob("timing/*.cache"))


def test_a_second_build_times_nothing(times):
    assert [times(), times(), times(optimization_level=3, layer_detail=False), times("b")] == [True, False, False, True]


@pytest.mark.parametrize(
    "options",
    [{"optimization_level": 1}, {"workspace": 1 << 20}, {"tf32": False}, {"hardware_compatibility": "ampere-plus"}],
)
def test_options_that_change_the_timing_have_their_own_cache(times, options):
    assert [times(**options), times(), times(**options)] == [True, True, False]


@pytest.mark.parametrize("other", [{"tensorrt": "10.3"}, {"tensorrt": "8.6", "gpu": H100}])
def test_so_does_each_gpu_and_tensorrt(times, machine, other):
    times()
    machine.install(**other)
    assert times() and len(caches()) == 2


def test_builds_that_time_no_kernels_keep_nothing(times, machine):
    times(optimization_level=0)
    machine.install("rtx")
    times()
    assert not caches()


@pytest.mark.parametrize("named", [False, True])
def test_overlapping_builds_both_keep_their_timings(times, tmp_path, named):
    options = {"timing_cache": tmp_path / "mine"} if named else {}
    times("a", lambda: times("b", **options), **options)
    assert not times("a", **options) and not times("b", **options)
    assert len(caches()) == (not named)


def test_a_named_file_takes_the_place_of_the_default_and_is_left_alone_if_refused(times, tmp_path, caplog):
    times()
    (mine := tmp_path / "mine").write_text("notes")
    assert times(timing_cache=tmp_path / "new") and times(timing_cache=mine)
    assert mine.read_text() == "notes" and "is no timing cache" in caplog.text


@pytest.mark.parametrize("content", [b"", b"\xff" * 9, b"timings\nb"])
def test_a_damaged_cache_is_replaced(times, caplog, content):
    times()
    caches()[0].write_bytes(content)
    assert [times("b"), times("b")] == [True, False] and not caplog.text


def test_a_folder_that_cannot_be_written_costs_only_the_timings(times, tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TRTKIT_CACHE_DIR", str(tmp_path / "file"))
    caplog.set_level(logging.INFO, "trtkit.runtime")
    assert times() and times() and "Kernel timings are not kept: Cannot write" in caplog.text


@pytest.mark.skipif(os.name == "nt", reason="Windows does not read XDG_CACHE_HOME")
def test_the_default_folder_is_the_users(times, tmp_path, monkeypatch):
    monkeypatch.delenv("TRTKIT_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    times()
    assert len(list(tmp_path.glob("**/trtkit/timing/nvidia-geforce-rtx-4090-8.6.*.cache"))) == 1


@pytest.mark.parametrize(
    ("percent", "count", "kept"),
    [
        (["90 %"], 2, False),
        (["90 %"], 0, False),  # a container may hide the process
        (["0 %", "90 %"], 2, False),  # it started during the build
        (["90 %"] * processes.READINGS + ["0 %"], 1, False),  # it ended during the build
        (["0 %"], 2, True),  # an idle notebook
        (["0 %", "90 %", "40 %", "0 %"], 1, True),  # the build's own kernels
        (["[N/A]"], 2, False),
        (["[N/A]"], 1, True),
    ],
)
def test_timings_from_a_busy_gpu_are_not_kept(times, smi, percent, count, kept):
    times("old")
    smi.update(percent=list(percent), processes=count)
    times()
    assert not times("old") and times() != kept


def test_a_file_that_has_grown_too_large_starts_afresh(times, monkeypatch):
    times("a"), times("b")
    monkeypatch.setattr(timing_cache, "MAX_FILE_BYTES", caches()[0].stat().st_size - 1)
    assert [times("a"), times("a"), times("b")] == [True, False, True]


def test_the_longest_unused_cache_goes_from_a_full_folder(times, monkeypatch):
    times(optimization_level=1), times(optimization_level=2)
    for cache in caches():
        os.utime(cache, (1, 1))
    monkeypatch.setattr(timing_cache, "MAX_FOLDER_BYTES", 2 * caches()[0].stat().st_size)
    times(optimization_level=1), times(optimization_level=4)
    assert len(list(caches()[0].parent.iterdir())) == 4
    assert [times(optimization_level=level) for level in (1, 4, 2)] == [False, False, True]


def test_the_harmless_error_of_tensorrt_8_6_is_not_shown(times, machine, caplog):
    machine.on_build(lambda engine: log_error(engine.builder.logger, "Myelin. The timing cache will not be used!"))
    times()
    assert not caplog.text
