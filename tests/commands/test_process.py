"""trtkit as a process: signals, and streams that are closed or full."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.usefixtures("workdir"), pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")]

TRTKIT = [sys.executable, "-m", "trtkit"]
QUANTIZE = ["quantize", "model.onnx", "-o", "q.onnx", "--method", "max", "--data", "data.py", "--json"]


def with_data_script(body, **settings):
    """Runs `body` once some of the data is in the temporary file."""
    start = "import os, signal, time, numpy\ndef load_data():\n    yield numpy.ones((2, 3, 16, 16), 'f')\n"
    Path("data.py").write_text(start + "".join(f"    {line}\n" for line in body))
    Path("tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(Path("tmp").resolve())}
    done = subprocess.run(
        [*TRTKIT, *QUANTIZE], capture_output=True, text=True, env=environment, timeout=100, **settings
    )
    assert "Traceback" not in done.stderr
    assert not [path for path in Path("tmp").iterdir() if path.is_dir()]
    assert done.returncode == json.loads(done.stdout)["exit_code"]
    assert Path("q.onnx").exists() == (done.returncode == 0)
    return done


def as_in_a_terminal():
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGHUP", 129)])
def test_a_signal_cleans_up_and_prints_the_json(name, code):
    body = [f"os.kill(os.getpid(), signal.{name})", "time.sleep(200)"]
    assert with_data_script(body, preexec_fn=as_in_a_terminal).returncode == code


def test_so_it_does_when_the_main_thread_never_returns():
    body = ["try: os.kill(os.getpid(), signal.SIGTERM); time.sleep(200)", "except BaseException: time.sleep(200)"]
    done = with_data_script(body)
    assert (done.returncode, json.loads(done.stdout)["error"]) == (143, "Stopped by SIGTERM.")


def test_an_ignored_signal_and_one_for_a_worker_stop_nothing():
    body = [
        "os.kill(os.getpid(), signal.SIGHUP)",
        "if not (worker := os.fork()): os.kill(os.getpid(), signal.SIGTERM); time.sleep(200)",
        "assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == -signal.SIGTERM",
    ]
    assert with_data_script(body, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)).returncode == 0


@pytest.mark.parametrize("module", ["trtkit.core.signals", "click", "onnx"])
def test_ctrl_c_during_an_import_prints_no_traceback(module):
    script = f"""
import os, signal, sys
sys.addaudithook(lambda name, on: name == "import" and on[0] == {module!r} and os.kill(os.getpid(), signal.SIGINT))
from trtkit.__main__ import main
main()
"""
    line = [sys.executable, "-c", script, "inspect", "model.onnx", "--json"]
    done = subprocess.run(line, capture_output=True, text=True, preexec_fn=as_in_a_terminal)
    assert (done.returncode, done.stderr.strip()) == (130, "Error: Interrupted.")
    assert json.loads(done.stdout)["exit_code"] == 130


@pytest.fixture
def unread():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize("line", [["--help"], ["inspect", "model.onnx"], ["inspect", "model.onnx", "--json"]])
def test_output_that_nobody_reads_ends_quietly(unread, line):
    done = subprocess.run([*TRTKIT, *line], stdout=unread, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_failure_keeps_its_code_though_nobody_reads(unread):
    assert subprocess.run([*TRTKIT, "build", "--json"], stdout=unread, stderr=unread).returncode == 2


def test_output_that_cannot_be_written_is_a_failure():
    done = subprocess.run([*TRTKIT, "--version"], stderr=subprocess.PIPE, text=True, preexec_fn=lambda: os.close(1))
    assert (done.returncode, done.stderr) == (1, "Error: Cannot write to standard output: Bad file descriptor.\n")


@pytest.mark.parametrize("closed", [False, True])
def test_the_work_goes_on_without_standard_error(unread, closed):
    line = [*TRTKIT, "quantize", "model.onnx", "-o", "q.onnx", "--fp16", "--json"]
    done = subprocess.run(line, stdout=subprocess.PIPE, stderr=unread, preexec_fn=lambda: closed and os.close(2))
    assert (done.returncode, json.loads(done.stdout)["result"]["precision"]) == (0, "FP16")
