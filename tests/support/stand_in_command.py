"""`python -m tests.support.stand_in_command ...` is `trtkit ...` on the stand-in machine, with TensorRT 10.16."""

import pytest

from tests.support.machine import StandInMachine
from trtkit.__main__ import main

if __name__ == "__main__":
    StandInMachine(pytest.MonkeyPatch()).install("10.16")
    main()
