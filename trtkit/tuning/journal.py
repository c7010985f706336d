"""`ENGINE.tuning`, the folder from which a later run goes on: trials, engines and calibrations."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.core import files, scratch
from trtkit.core.errors import InputError
from trtkit.core.serialization import digest_of, plain, read_json, restore, to_json
from trtkit.pipeline.storage.tuned_plan import migrated_pass_id
from trtkit.runtime.building.compile import NetworkTensors
from trtkit.search.fastest import Choice, Trial

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.tuning", 2
_OWN_FILE = re.compile(r"[0-9a-f]{16}\.(engine|tuned)")


@dataclass
class _Contents:
    """The trials. `digests` has the hash of each engine and tuned plan that may be used again."""

    key: str | None
    trials: list[Trial] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)
    tensors: dict[str, NetworkTensors] = field(default_factory=dict)


def journal_folder(engine: Path) -> Path:
    return files.sidecar(engine, ".tuning")


def index_path(folder: Path) -> Path:
    return folder / "trials.json"


class Journal:
    """The stored trials. `key` is a hash of all that they depend on: with another, or None, they are dropped."""

    def __init__(self, folder: Path, key: str | None, afresh: bool = False) -> None:
        self.folder, self._index = folder, index_path(folder)
        old = self._read()
        self._contents = old if old and key and old.key == key and not afresh else _Contents(key)
        if old and old is not self._contents and key and not afresh:
            log.info("Starting afresh: the model, the data, the options or the GPU have changed since the last run.")
        digests = self._contents.digests
        for path in folder.iterdir() if folder.is_dir() else ():
            if _OWN_FILE.fullmatch(path.name) and digests.get(path.name) != files.digest(path):
                scratch.remove(path)
        # What was built on a calibration cannot be written out without it.
        whole = [trial for trial in self.trials if self.plan(trial.choice.base).is_file() or trial.outcome != "met"]
        self._contents.trials = [each for each in whole if each.outcome != "met" or self._engine(each.choice).is_file()]
        if self.trials:
            log.info("Going on from the %d candidates in %s. --force starts afresh.", len(self.trials), folder)

    def _read(self) -> _Contents | None:
        if not os.path.exists(self._index):  # noqa: PTH110
            return None
        with suppress(InputError, ValueError, KeyError, TypeError):
            stored = read_json(self._index)
            if stored["format"] == FORMAT and stored["version"] <= VERSION:
                return restore(_Contents, stored) if stored["version"] > 1 else self._migrated(stored)
        raise InputError(
            f"{self._index} is damaged, another program's, or from a later trtkit. Move it away, or choose another -o."
        )

    def _migrated(self, stored: dict[str, Any]) -> _Contents:
        """Read version 1, which called a change's saving its hope, and had passes by name, in its files' names too."""
        before = restore(_Contents, stored).trials
        for trial in stored["trials"]:
            for change in (*trial["choice"]["changes"], *trial["proposals"]):
                change["saving"] = change["hope"]
                if change["kind"] == "skip":
                    change["names"] = list(map(migrated_pass_id, change["names"]))
        contents = restore(_Contents, stored)
        for then, now in zip(before, contents.trials, strict=True):
            old, new = self._engine(then.choice), self._engine(now.choice)
            if old != new and old.name in contents.digests:
                contents.digests[new.name] = contents.digests.pop(old.name)
                contents.tensors[new.name] = contents.tensors.pop(old.name)
                with suppress(OSError):  # an earlier run may have renamed it, and stopped before it wrote the index
                    old.replace(new)
        return contents

    @property
    def trials(self) -> list[Trial]:
        return self._contents.trials

    def trial(self, choice: Choice) -> Trial | None:
        return next((trial for trial in self.trials if trial.choice == choice), None)

    def store_engine(self, choice: Choice, engine: bytes, tensors: NetworkTensors) -> None:
        files.write(path := self._engine(choice), engine)
        self._contents.tensors[path.name] = tensors
        self.register(path)

    def engine(self, choice: Choice) -> bytes:
        return files.read_bytes(self._engine(choice))

    def tensors(self, choice: Choice) -> NetworkTensors:
        return self._contents.tensors[self._engine(choice).name]

    def _engine(self, choice: Choice) -> Path:
        return self._path([choice.base, [[each.kind, each.names] for each in choice.changes]], ".engine")

    def plan(self, base: str) -> Path:
        return self._path(base, ".tuned")

    def _path(self, identity: object, suffix: str) -> Path:
        return self.folder / (digest_of(identity)[:16] + suffix)

    def register(self, path: Path) -> None:
        """Note the hash of a file in the folder, so that a later run may use it."""
        self._contents.digests[path.name] = files.digest(path)
        self._write()

    def add(self, trial: Trial) -> None:
        """Store a trial. A failure is left out, to be tried again: its cause may have been other work on the GPU."""
        if trial.outcome != "failed":
            self.trials.append(trial)
            self._write()

    def _write(self) -> None:
        files.write(self._index, to_json({"format": FORMAT, "version": VERSION, **plain(self._contents)}))
