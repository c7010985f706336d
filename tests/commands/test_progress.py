"""The counts of long steps, and the lines that a log gets."""

import io
import logging
import queue
import re
from pathlib import Path

import pytest

from tests.support.builds import IMAGES
from tests.support.progress import watching
from trtkit.core import progress
from trtkit.report import progress as display
from trtkit.runtime.building.phases import BuildPhases


@pytest.fixture
def line_at(monkeypatch, caplog):
    """Sets the clock, and gives the line that a log would get then."""
    now, log = [0], io.StringIO()
    monkeypatch.setattr(display, "clock", lambda: now[0])
    caplog.set_level(logging.DEBUG, "trtkit.progress")
    lines = display.Lines(log)

    def at(seconds):
        now[0] = seconds
        lines.refresh()
        return log.getvalue().splitlines()[-1]

    yield at
    lines.stop()


def test_a_line_has_the_count_and_the_time_left(line_at):
    with progress.track("Trying", 10, at_most=True) as advance:
        assert line_at(20) == "Trying: 0 of at most 10, 0:20 so far"
        advance(2)
        assert line_at(25) == "Trying: 2 of at most 10, 0:25 so far, up to 1:15 left"
        assert line_at(60) == "Trying: 2 of at most 10, 1:00 so far, up to 2:20 left"  # a slow step slows the pace
        advance(1, left=1)
        with progress.track("Timing", 1, seconds=4000):
            assert line_at(70).endswith("0:10 left; Timing: 0 of 1, 0:10 so far, about 1:06:30 left")
    assert line_at(100) == "Working: 0:30 so far"


def test_the_innermost_of_tensorrts_phases_gives_the_time_left(line_at):
    with progress.track("Building the engine", None, seconds=0) as advance:
        phases = BuildPhases(advance)
        phases.phase_start("Building engine", None, 6)
        phases.step_complete("Building engine", 0)
        phases.phase_start("Timing tactics", "Building engine", 3)
        phases.step_complete("Timing tactics", 0)
        phases.phase_start("Timing graph nodes", "Timing tactics", 100)
        line_at(30)
        phases.step_complete("Timing graph nodes", 24)
        assert line_at(30).split("; ") == [
            "Building the engine: 1 of 6, 0:30 so far",
            "Timing tactics: 1 of 3, 0:30 so far",
            "Timing graph nodes: 25 of 100, 0:30 so far, about 1:30 left",
        ]
        phases.close()
        assert line_at(31) == "Building the engine: 1 of 6, 0:31 so far"


def test_lines_keep_coming_while_the_builder_does_not_return(workdir, machine, cli, monkeypatch):
    lines, heard = queue.Queue(), []
    monkeypatch.setattr(display, "LINE_SECONDS", 0.01)
    monkeypatch.setattr(display, "print_line", lambda console, text: lines.put(text))

    @machine.on_build
    def wait_for_three(engine):
        while len(heard) < 3:
            heard.extend(re.findall("^Building the engine: .* so far", lines.get(timeout=200)))

    assert cli("build", "model.onnx").code == 0 and len(heard) == 3


@pytest.mark.parametrize(
    "line",
    [
        "build model.onnx --int8 --fp16",
        "quantize model.onnx -o q.onnx --max-error 0.004 --min-int8-share 0",
        "quantize model.onnx -o q.onnx --fp8",
        "tune model.onnx --max-error 0.2",
        "evaluate model.onnx --reference model.onnx",
        "profile model.onnx --iterations 20",
        "dump-tensors model.onnx -o dump",
        "compare model.onnx model.onnx",
    ],
)
def test_every_step_has_a_total_that_holds(workdir, machine, cli, line):
    totals = {}
    with watching(lambda activity: totals.setdefault(activity, []).append(activity.total)):
        done = cli(*line.split(), *IMAGES)
    assert done.code == 0, done.err
    assert totals
    for activity, seen in totals.items():
        if activity.title != "Building the engine":  # whose total TensorRT gives once it has begun
            assert None not in seen and seen == sorted(seen, reverse=True), activity
            # A last step ends with its activity, and need not be counted.
            assert activity.finished and (activity.at_most or activity.total - activity.done in (0, 1)), activity


def test_a_script_that_yields_its_data_is_counted(workdir, cli):
    Path("data.py").write_text("import numpy\ndef load_data(): return list(numpy.ones((5, 1, 3, 16, 16), 'f'))")
    assert "Reading the data: 0 of 5" in cli("compare", "model.onnx", "model.onnx", "--data", "data.py").err
