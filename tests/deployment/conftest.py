import pytest


@pytest.fixture
def tensorrt(workdir, machine):
    """A working directory, and a TensorRT whose engines the servers load."""
    machine.install("10.16")
