"""The commands on a pseudo-terminal."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

from tests.support.stored import unpacked
from tests.support.terminal import Terminal
from trtkit.cli import COMMANDS

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.skipif(os.name != "posix", reason="needs a pty")]

NARROW, WIDE = 40, 160
BAR = re.compile(r"━|\d+:\d\d")
DATA = "--images images --preprocess yolo"
# For each command: its arguments, the title of one of its bars, and words of its result.
RUNS = {
    "build": (f"model.onnx -o new.trt --int8 {DATA}", "Trying ranges", "Built new.trt"),
    "tune": (f"model.onnx -o new.trt {DATA} --max-error 0.2 --budget 0", "Trying formats", "winner"),
    "quantize": (f"model.onnx -o q.onnx --method max {DATA}", "Calibrating", "Wrote q.onnx"),
    "run": ("model.onnx images --preprocess yolo -o drawn", "Running", "Wrote drawn/"),
    "evaluate": (f"model.onnx --reference model.onnx {DATA}", "Evaluating", "-0.2500 to +0.0000"),
    "profile": ("model.onnx --iterations 20", "Timing the layers", "Total"),
    "export": ("model.trt --triton served", None, "Wrote served/model/config.pbtxt"),
    "dump-tensors": (f"model.onnx -o dump {DATA}", "Dumping tensors", "Every value is finite."),
    "compare": (f"model.onnx model.onnx {DATA}", "Comparing tensors", "The two are identical."),
    "inspect": ("model.onnx", None, "Quantized tensors: none"),
    "doctor": ("", None, "Features of this TensorRT"),
}
# It stops at its third sample until a line is typed, so that a test knows what is on the screen.
METRIC = """
import logging, os, sys
logging.basicConfig()
calls = []
def mine(outputs):
    calls.append(1)
    if len(calls) == 3:
        sys.stdin.readline()
        {}
    return 1
"""
EVALUATE = ("evaluate", "model.onnx", *DATA.split(), "--metric", "metric.py")


def in_mid_bar(action="pass", **settings):
    Path("metric.py").write_text(METRIC.format(action))
    terminal = Terminal(*EVALUATE, **settings)
    terminal.wait_for(r"^Evaluating .*\d+ of \d+")
    return terminal


def assert_tidy(terminal):
    assert not BAR.search(terminal.text) and "Traceback" not in terminal.text, terminal.text
    assert "\x1b[?25l" not in terminal.raw  # the cursor is never hidden


@pytest.mark.parametrize("columns", [NARROW, WIDE])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_draws_its_bars_and_leaves_only_its_result(cli, machine, command, columns):
    arguments, title, result = RUNS[command]
    if command == "export":
        machine.install("10.16")
        cli("build", "model.onnx")
    terminal = Terminal(command, *arguments.split(), columns=columns, gpu=True)
    assert terminal.finish() == 0, terminal.text
    assert result in terminal.text
    assert title is None or re.search(rf"{title}.* \d+ of ≤?\d+ ", terminal.raw)
    assert_tidy(terminal)


@pytest.mark.parametrize("command", ["run", "evaluate", "dump-tensors", "compare"])
def test_a_table_is_laid_out_to_fit_and_needs_no_standard_error(command):
    terminal = Terminal(command, *RUNS[command][0].split(), columns=NARROW, gpu=True, redirect="2> log.txt")
    assert terminal.finish() == 0 and terminal.screen.folds == 0, terminal.text
    log = Path("log.txt").read_text()
    assert re.search(rf"^{RUNS[command][1]}: 0 of \d+$", log, re.MULTILINE) and "\x1b" not in log


@pytest.mark.parametrize("columns", [NARROW, WIDE])
def test_what_is_printed_in_the_middle_of_a_bar_stays_whole(columns):
    actions = (
        "logging.getLogger('trtkit').warning('Mind [b]this[/b].')",
        "print('one', end=' '); sys.stdout.flush(); print('two\\nthree')",
        "os.write(1, b'native\\n')",
    )
    terminal = in_mid_bar("; ".join(actions), columns=columns)
    assert terminal.screen.folds == 0
    terminal.type("\n")
    assert terminal.finish() == 0
    assert [line for line in terminal.lines if line][:4] == ["Warning: Mind [b]this[/b].", "one two", "three", "native"]
    assert "DEBUG" not in terminal.raw
    assert_tidy(terminal)


@pytest.mark.parametrize("columns", [NARROW, WIDE])
@pytest.mark.parametrize(
    ("stop", "code", "message"),
    [
        (lambda terminal: terminal.type("\n"), 1, "Error: The metric mine failed"),
        (lambda terminal: terminal.type("\x03"), 130, "Error: Interrupted."),
        (lambda terminal: terminal.kill(signal.SIGTERM), 143, "Error: Stopped by SIGTERM."),
    ],
    ids=["error", "ctrl-c", "sigterm"],
)
def test_a_stop_clears_the_bar_and_says_why(columns, stop, code, message):
    terminal = in_mid_bar("1 / 0", columns=columns)
    stop(terminal)
    assert terminal.finish() == code
    assert any(line.startswith(message) for line in terminal.lines), terminal.text
    assert_tidy(terminal)


def test_ctrl_c_clears_the_bar_though_the_work_is_stuck():
    Path("metric.py").write_text(
        "import time\ndef mine(outputs):\n    while True:\n        try: print('stuck'); time.sleep(200)\n"
        "        except BaseException: pass"
    )
    terminal = Terminal(*EVALUATE)
    terminal.wait_for(r"stuck\s+Evaluating")
    terminal.type("\x03")
    assert terminal.finish() == 130 and "Error: Interrupted." in terminal.text
    assert_tidy(terminal)


def test_a_terminal_that_is_not_utf8_gets_ascii():
    terminal = Terminal("build", *RUNS["build"][0].split(), LC_ALL="C", PYTHONCOERCECLOCALE="0", PYTHONUTF8="0")
    assert terminal.finish() == 0 and terminal.raw.isascii()
    assert re.search(r"0 of <=\d+", terminal.raw) and "\\u" not in terminal.raw
    assert_tidy(terminal)


def test_a_dumb_terminal_gets_lines():
    terminal = Terminal("quantize", *RUNS["quantize"][0].split(), TERM="dumb")
    assert terminal.finish() == 0 and "\x1b" not in terminal.raw
    assert re.search(r"^Calibrating: 0 of \d+$", terminal.text, re.MULTILINE)


def test_json_goes_to_its_file_while_the_bars_go_to_the_terminal():
    terminal = in_mid_bar("print('noise')", redirect="--json > out.json")
    terminal.type("\n")
    assert terminal.finish() == 0 and terminal.text.strip() == "noise"
    assert json.loads(Path("out.json").read_text())["ok"]


def test_a_table_in_a_file_does_not_depend_on_the_terminal():
    saved = unpacked("profiles") / "resnet50.int8.profile.json"
    for columns in (NARROW, WIDE):
        assert Terminal("profile", saved, columns=columns, redirect=f"> {columns}.txt").finish() == 0
    assert Path(f"{NARROW}.txt").read_text() == Path(f"{WIDE}.txt").read_text()


def test_quiet_draws_nothing():
    terminal = Terminal("quantize", *RUNS["quantize"][0].split(), "--quiet", redirect="> out.txt")
    assert terminal.finish() == 0 and terminal.raw == ""
