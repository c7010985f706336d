"""What the user says about a model's outputs. It imports nothing slow."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.model_info import ModelInfo
from trtkit.core.names import suggest

KINDS = (
    "classify",
    "detect",
    "pose",
    "instances",
    "rotated",
    "segment",
    "embed",
    "sequence",
    "image",
    "multilabel",
    "rank",
    "span",
    "signal",
    "tensor",
)


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """What a model's outputs mean, and what they are scored against.

    `tasks` holds `KIND` or `OUTPUT:KIND` texts, or maps outputs to kinds; other outputs have their task detected.
    `metric` is a function, or `FILE.py[:FUNCTION]`.
    """

    tasks: Sequence[str] | Mapping[str, str] = ()
    labels: PathLike | None = None
    metric: PathLike | Callable[..., Any] | None = None
    _info: ModelInfo = field(default=ModelInfo(), compare=False, repr=False)  # for the model's own task and classes

    def __post_init__(self) -> None:
        given = self.tasks
        if isinstance(given, Mapping):
            given = [f"{output}:{kind}" for output, kind in given.items()]
        kinds: dict[str, str] = {}
        for output, kind in map(_parse_task, [given] if isinstance(given, str) else given):
            if kinds.setdefault(output, kind) != kind:
                raise InputError(f"--task is both {kinds[output]} and {kind}. Give each output one, as OUTPUT:KIND.")
        object.__setattr__(self, "tasks", tuple(f"{name}:{kind}" if name else kind for name, kind in kinds.items()))
        if not isinstance(self.labels, str | os.PathLike | None):
            raise InputError(f"labels must be a path, not {type(self.labels).__name__}. Save classes as a .npy file.")
        if not (isinstance(self.metric, str | os.PathLike | None) or callable(self.metric)):
            raise InputError(f"metric must be a function or FILE.py[:FUNCTION], not {self.metric!r}.")


def require_task_options(task: object) -> None:
    if not isinstance(task, TaskOptions):
        raise InputError(f"task must be a TaskOptions, such as TaskOptions(tasks='detect'), not {task!r}.")


def given_kinds(options: TaskOptions) -> dict[str, str]:
    """Return the kinds by output. One that was given with no output is under the empty name."""
    return dict(map(_parse_task, options.tasks))


def metric_file(options: TaskOptions) -> tuple[Path | None, str | None]:
    """Return the file of `--metric`, and the function if it names one."""
    if not isinstance(options.metric, str | os.PathLike):
        return None, None
    text = os.fspath(options.metric)
    match = re.fullmatch(r"(.*\.py)\s*::?\s*(\w+)\s*", text, re.IGNORECASE)
    return (Path(match[1]), match[2]) if match else (Path(text), None)


def task_settings(options: TaskOptions) -> dict[str, Any]:
    """Return the fields as JSON values, with absolute paths. Of a function only the name can be kept, as `<NAME>`."""
    path, function = metric_file(options)
    metric = path and str(path.resolve()) + (f":{function}" if function else "")
    if callable(options.metric):
        metric = f"<{getattr(options.metric, '__name__', 'function')}>"
    labels = None if options.labels is None else str(Path(options.labels).resolve())
    return {"tasks": list(options.tasks), "labels": labels, "metric": metric}


def _parse_task(text: str) -> tuple[str, str]:
    output, _, kind = text.rpartition(":")
    kind = kind.strip().lower()
    if kind not in KINDS:
        raise InputError(f"--task '{text}' names no task. {suggest(kind, KINDS)}")
    return output.strip().strip("'\""), kind
