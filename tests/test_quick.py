"""The list behind `make quick` keeps up with the tests."""

from pathlib import Path

import pytest

from tests.support.quick import KEPT, SLOW


@pytest.mark.parametrize("listed", SLOW + KEPT)
def test_a_listed_test_exists(listed):
    file, _, function = listed.partition("::")
    path = Path(__file__).parents[1] / file
    assert path.exists() and (not function or f"def {function}" in path.read_text("utf-8"))
