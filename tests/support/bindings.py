"""The real Python bindings of TensorRT 10 and 11, importable as `tensorrt` without their libraries or a GPU.

The few functions that the bindings link against are compiled as stubs that return null. Classes, enums and
subclassing work; `Builder()`, `Runtime()` and the plugin registry do not.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).parents[2]
_WHEELS = {
    "10.3": "tensorrt-cu12-bindings==10.3.0",
    "10.16": "tensorrt-cu13-bindings==10.16.1.11",
    "11.4": "tensorrt-cu13-bindings==11.4.0.106",
}
VERSIONS = tuple(_WHEELS)


class _Unavailable(Exception):
    pass


def run(version, python_source):
    """The standard output of a script that can import `tensorrt`, `trtkit` and `tests`. A failure fails the test."""
    folder = _install(version)
    if isinstance(folder, _Unavailable):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"no TensorRT {version} bindings: {folder}")
    paths = os.pathsep.join(filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": paths, "LD_LIBRARY_PATH": str(folder / "stubs"), "TRTKIT_BACKEND": "tensorrt"}
    command = [sys.executable, "-X", "faulthandler", "-"]
    done = subprocess.run(command, input=textwrap.dedent(python_source), env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"exit {done.returncode} under TensorRT {version}:\n{done.stdout}{done.stderr}"
    return done.stdout


@functools.cache
def _install(version):
    cache = Path(os.environ.get("TRTKIT_TEST_CACHE") or ROOT / ".cache").resolve()
    folder = cache / f"{_WHEELS[version].replace('==', '-')}-{sys.implementation.cache_tag}"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        # This is written last, so an interrupted installation starts again.
        alias = folder / "tensorrt.py"
        if not alias.exists():
            try:
                _prepare(_WHEELS[version], folder)
            except _Unavailable as reason:
                return reason
            alias.write_text("import sys\nimport tensorrt_bindings\nsys.modules[__name__] = tensorrt_bindings\n")
    return folder


def _prepare(requirement, folder):
    if sys.platform != "linux" or not all(map(shutil.which, ("gcc", "nm"))):
        raise _Unavailable("the stubs need Linux, gcc and nm")
    shutil.rmtree(folder, ignore_errors=True)
    _call(sys.executable, "-m", "pip", "install", "--no-deps", "--only-binary=:all:", "--target", folder, requirement)
    (module,) = folder.glob("tensorrt_bindings/tensorrt*.so")
    # What has no symbol version, as most of libc has, and is neither Python's nor dlopen's is TensorRT's.
    symbols = re.findall(r" U ((?!_?Py|dl)\w+)$", _call("nm", "-D", "-u", module), re.MULTILINE)
    stubs = folder / "stubs"
    stubs.mkdir()
    (stubs / "stubs.c").write_text("".join(f"void *{symbol}(void) {{ return 0; }}\n" for symbol in symbols))
    for library in set(re.findall(rb"libnv\w+\.so\.\d+", module.read_bytes())):
        _call("gcc", "-shared", "-fPIC", "-o", stubs / library.decode(), stubs / "stubs.c")


def _call(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise _Unavailable(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
