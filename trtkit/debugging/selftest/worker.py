"""Running the self-test in another process, since a fault in TensorRT or a plugin may abort the one that it is in."""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from trtkit.core import progress, scratch
from trtkit.core.serialization import plain, restore
from trtkit.debugging.selftest.cases import CASES, SelfTest
from trtkit.debugging.selftest.results import CaseResult
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)


def run_self_test(options: BuilderOptions) -> tuple[CaseResult, ...]:
    """Run all cases in one process, since starting TensorRT is slow. After a crash, a new one goes on."""
    results: list[CaseResult] = []
    with scratch.temporary() as folder, progress.track("Testing", len(CASES)) as advance:
        while len(results) < len(CASES):
            for result in _until_a_crash(options, folder, list(CASES)[len(results) :]):
                log.info("%s: %s", result.name, result.outcome)
                results.append(result)
                advance(1)
    return tuple(results)


def _until_a_crash(options: BuilderOptions, folder: Path, names: Sequence[str]) -> Iterator[CaseResult]:
    command = [sys.executable, "-m", __name__, options.backend, str(options.device), *names]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    left, output = list(names), folder / "output.txt"
    with (
        output.open("wb") as noise,
        subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, stderr=noise) as process,
    ):
        try:
            for line in process.stdout or ():
                if line.startswith(b'{"name"'):  # a sitecustomize may print before `main` has begun
                    left.pop(0)
                    yield restore(CaseResult, json.loads(line))
        except BaseException:
            process.kill()
            raise
    if left:
        words = output.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        yield CaseResult(left[0], "failed", f"The process ended with status {process.returncode}. {words}".strip(), 0)


def main(backend: Any, device: str, *names: str) -> None:
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # TensorRT and plugins print too
    test = SelfTest(BuilderOptions(backend=backend, device=int(device)), Path.cwd())
    for name in names:
        print(json.dumps(plain(test.run(name))), file=results, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
