import re

import pytest

from trtkit.cli import group


@pytest.mark.parametrize("name", ["build", "quantize"])
def test_help_has_an_example_then_the_common_options_and_every_option_once(cli, name):
    text = cli(name, "--help").out
    assert text.index(f"  trtkit {name} yolo.onnx") < text.index("Common options:") < text.index("\n  --int8")
    assert text.index("\n  --images") < text.index("\nCalibration:") < text.index("\n  --method")
    options = [each for each in group.commands[name].params if each.opts[0][0] == "-" and not each.hidden]
    shown = re.findall(r"^  (?:-\w, )?(--[\w-]+)", text[text.index("Common options:") :], re.MULTILINE)
    assert sorted(shown) == sorted(["--help", *(each.opts[-1] for each in options)])
