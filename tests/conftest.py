import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of real photographs, models and recorded TensorRT output."""
    folder = os.environ.get("TRTKIT_TEST_DATA")
    if not folder:
        pytest.skip("TRTKIT_TEST_DATA does not name the folder of test data")
    return Path(folder)
