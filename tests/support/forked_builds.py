"""Builds that are killed or that race, each in a fork of this process, which spares it the imports.

`python -m tests.support.forked_builds kill FOLDER` builds in FOLDER.1, FOLDER.2 and so on, which are copies of FOLDER.
It kills the nth build at its nth moment, until one runs out of moments.
`race FOLDER` builds from images0 to images3 at once.
"""

import importlib
import itertools
import multiprocessing
import os
import pkgutil
import shutil
import signal
import sys
import time
from pathlib import Path

from filelock import FileLock

import trtkit.pipeline
from tests.support.progress import watching

OPTIONS = trtkit.BuilderOptions(backend="rtx", optimization_level=0, target_gpus=["8.9"])


def build(folder, images):
    return trtkit.build(
        folder / "model.onnx",
        precision=trtkit.Precision(int8=True, fp16=False, method="max", calib_cache=folder / "model.cache"),
        data=images and trtkit.ImageFolder(folder / images, trtkit.Preprocess("yolo")),
        check=trtkit.Check(check_on="simulation"),
        options=OPTIONS,
        save_onnx=folder / "saved.onnx",
    )


def surround(owner, name, before=lambda: None, after=lambda: None):
    """For the functions that write and lock files. It lasts as long as the fork."""
    real = getattr(owner, name)

    def surrounded(*arguments, **keywords):
        before()
        result = real(*arguments, **keywords)
        after()
        return result

    setattr(owner, name, surrounded)


def killed(folder, moment):
    moments = itertools.count(1)

    def tick():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    begun = set()

    def at_either_end(activity):
        if activity.finished or activity not in begun:
            begun.add(activity)
            tick()

    surround(os, "fsync", tick)
    surround(Path, "replace", tick, tick)
    with watching(at_either_end):
        build(folder, "other")


def racing(folder, index, start):
    """Unless the builds take turns, the last to write one file of a pair is the first to write the other."""
    real = Path.replace

    def replace(scratch, target):
        second_of_pair = target.suffix in (".json", ".cache")
        time.sleep(0.15 * (3 - index) if second_of_pair else 0.05 * index)
        return real(scratch, target)

    Path.replace = replace
    # They all look for the cache together, then reach its pair, and then the engine's.
    meetings = []
    surround(FileLock, "acquire", lambda: meetings.append(start.wait(120)))
    build(folder, f"images{index}")
    assert len(meetings) == 3


def import_everything():
    """trtkit imports its steps on first use, which each fork would do again."""
    for module in pkgutil.walk_packages(trtkit.pipeline.__path__, "trtkit.pipeline."):
        importlib.import_module(module.name)


def main(mode, folder):
    import_everything()
    forks = multiprocessing.get_context("fork")
    if mode == "race":
        start = forks.Barrier(4)
        racers = [forks.Process(target=racing, args=(folder, index, start)) for index in range(4)]
        for racer in racers:
            racer.start()
        for racer in racers:
            racer.join()
        return any(racer.exitcode for racer in racers)
    for moment in itertools.count(1):
        process = forks.Process(target=killed, args=(shutil.copytree(folder, Path(f"{folder}.{moment}")), moment))
        process.start()
        process.join()
        if process.exitcode != -signal.SIGKILL:
            return process.exitcode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
