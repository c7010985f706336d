import logging
import subprocess
import sys
from pathlib import Path

import pytest

import trtkit
from tests.support import models
from trtkit.core.messages import Lines

NAME, SHOWN = "a\nFORGED\r\x1b[2J\x85\u2028", r"a\nFORGED\r\x1b[2J\x85\u2028"


@pytest.fixture
def model(workdir):
    proto = models.model("(float[1, 16] x) => (float[1, 16] y) { y = MatMul (x, w) }", w=models.weight(16, 16))
    proto.graph.node[0].name = NAME
    return models.save(proto, Path("model.onnx"))


@pytest.mark.parametrize("verbose", [[], ["--verbose"]])
def test_a_name_cannot_start_a_line_of_an_error(model, cli, verbose):
    done = cli("quantize", model, "-o", "q.onnx", "--fp16", "--keep-fp32", "zz", *verbose)
    assert SHOWN in done.err
    assert all(line.isprintable() and not line.startswith("FORGED") for line in done.err.split("\n"))


def test_nor_of_a_users_own_exception_in_a_traceback(model, cli):
    Path("data.py").write_text(f"raise ValueError({NAME!r})")
    done = cli("quantize", model, "-o", "q.onnx", "--data", "data.py", "--verbose")
    assert f"\nValueError: {SHOWN}\n" in done.err and "\nFORGED" not in done.err


def test_nor_of_an_exception_or_a_log_record_in_python(model, caplog):
    with pytest.raises(trtkit.InputError) as caught:
        trtkit.quantize(model, "q.onnx", precision=trtkit.Precision(fp16=True, keep_fp32=["zz"]))
    assert SHOWN in str(caught.value)
    logging.getLogger("trtkit.some.module").warning("100%% of %s", NAME)
    assert caplog.messages[-1] == f"100% of {SHOWN}"


@pytest.mark.parametrize("setup", ["", "logging.basicConfig(format='%(message)s')"])
def test_a_warning_is_printed_once_with_or_without_handlers(setup):
    script = f"import logging\nfrom trtkit import InputError\n{setup}\nlogging.getLogger('trtkit.a').warning({NAME!r})"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == SHOWN + "\n"


def test_several_messages_keep_their_own_lines():
    assert str(trtkit.GateError(Lines([NAME, "second"]))) == f"{SHOWN}\nsecond"
