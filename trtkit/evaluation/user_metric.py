"""`--metric`: the user's own function, as a task that reads every output."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array, Arrays
from trtkit.core.errors import InputError
from trtkit.core.names import suggest
from trtkit.core.scripts import run_script, users_code
from trtkit.evaluation.boxes.geometry import Boxes
from trtkit.evaluation.metric import Metric, Total
from trtkit.evaluation.sample import Sample
from trtkit.evaluation.task import Output, Pair, Task
from trtkit.evaluation.tasks.segment import ClassMap
from trtkit.spec.tasks import TaskOptions, metric_file

_ARGUMENTS = ("reference", "label", "inputs", "name")
Answer = tuple[Sample, Arrays]


class _Watched(dict[str, Array]):
    """Outputs by name, which note in `read` those that are looked at."""

    def __init__(self, outputs: Arrays, read: set[str]) -> None:
        super().__init__(_copied(outputs))
        self._read = read

    def __getitem__(self, name: str) -> Array:
        self._read.add(name)
        return super().__getitem__(name)

    def __getattribute__(self, name: str) -> Any:
        if name in ("get", "items", "values", "pop", "copy"):  # each may reach any of them
            self._read.update(self)
        return super().__getattribute__(name)


class UserMetric(Metric):
    """The mean over the samples. `needs` has the arguments that the function cannot do without.

    `read` has the outputs that it has looked at.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self.read = function, set[str]()
        name = getattr(function, "__name__", "")
        self.name = name if name.isidentifier() else "metric"
        self.higher_is_better = bool(getattr(function, "higher_is_better", True))
        try:
            found = list(inspect.signature(function).parameters.values())
        except ValueError as error:
            raise InputError(f"The metric {self.name} does not say what it takes. Wrap it in a function.") from error
        if not found:
            raise InputError(f"The metric {self.name} takes nothing. Write it as def {self.name}(outputs, reference).")
        self._arguments, self.needs = {}, set()
        for place, parameter in enumerate(found[1:]):
            needed = parameter.default is parameter.empty and parameter.kind < parameter.VAR_KEYWORD
            needed &= parameter.kind != parameter.VAR_POSITIONAL
            argument = next((each for each in _ARGUMENTS if parameter.name in (each, f"{each}s")), None)
            if needed and argument is None and place:
                raise InputError(
                    f"The metric {self.name} takes '{parameter.name}'. {suggest(parameter.name, _ARGUMENTS)}"
                )
            if needed or argument:
                self._arguments[parameter.name] = argument or "reference"
                self.needs |= {argument or "reference"} if needed else set()

    def measure(self, got: Answer, want: tuple[Answer | None, Any]) -> dict[str, float]:
        (sample, outputs), (reference, label) = got, want
        inputs = {name: sample.part(array) for name, array in sample.feed.items()}
        known = {"reference": reference and reference[1], "label": _plain(label), "inputs": inputs, "name": sample.name}
        # It gets copies, so that a function which works in place cannot change the other figures.
        arguments = {name: _copied(known[argument]) for name, argument in self._arguments.items()}
        with users_code(f"The metric {self.name} failed on {sample.name}"):
            result = self._function(_Watched(outputs, self.read), **arguments)
        figures = result if isinstance(result, Mapping) else {self.name: result}
        try:
            return {str(name): float(np.asarray(value).item()) for name, value in figures.items() if value is not None}
        except (TypeError, ValueError):
            raise InputError(
                f"The metric {self.name} gave {repr(result)[:80]} for {sample.name}. "
                "Return a number, or numbers by name."
            ) from None

    def total(self, kept: Sequence[Mapping[str, float]]) -> Total:
        names = list(dict.fromkeys(name for each in kept for name in each)) or [self.name]
        values = {name: np.array([each.get(name, 0.0) for each in kept]) for name in names}
        given = {name: np.array([name in each for each in kept], bool) for name in names}

        def mean(name: str, counts: Array) -> float:
            used = given[name] & (counts > 0)
            return float(np.average(values[name][used], weights=counts[used])) if used.any() else math.nan

        return lambda counts: {name: mean(name, counts) for name in names}

    def judged(self, kept: Sequence[Mapping[str, float]]) -> int:
        return sum(map(bool, kept))


class UserTask(Task):
    """The user's metric as a task. It scores the model and the reference alike, as a metric with labels does."""

    kind = "metric"
    ragged = True
    with_labels: UserMetric

    def __init__(self, metric: UserMetric, outputs: Sequence[str]) -> None:
        self.outputs, self.with_labels, self.description = tuple(outputs), metric, metric.name

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> None:
        """Find nothing, since no output looks like this."""

    def read(self, outputs: Arrays, sample: Sample) -> Answer:
        return sample, {name: sample.part(outputs[name]) for name in self.outputs}


def load_metric(options: TaskOptions) -> Callable[..., Any] | None:
    """Return the user's function. A file is run to get it."""
    path, name = metric_file(options)
    return _load(path, name) if path else options.metric if callable(options.metric) else None


def _copied(value: Any) -> Any:
    return {name: array.copy() for name, array in value.items()} if isinstance(value, dict) else value


def _plain(label: Any) -> Any:
    """Return a class or score as a number, findings as a list, boxes as rows of class and corners, a mask as pixels."""
    if isinstance(label, Boxes):
        return np.column_stack([label.classes, label.corners])
    if isinstance(label, Pair | float):
        return label.score if isinstance(label, Pair) else label
    if isinstance(label, frozenset):
        return sorted(label)
    return label.pixels.copy() if isinstance(label, ClassMap) else label and label[0]


def _load(path: Path, name: str | None) -> Callable[..., Any]:
    if path.suffix.lower() != ".py" or not path.is_file():
        raise InputError(f"--metric {path} is no Python file. Give FILE.py, or FILE.py:FUNCTION.")
    defined = run_script(path, "trtkit_metric", "The metric's file")
    own = [key for key, value in defined.items() if getattr(value, "__module__", None) == "trtkit_metric"]
    own = [key for key in own if inspect.isfunction(defined[key]) and not key.startswith("_")]
    name = name or (own[0] if len(own) == 1 and "metric" not in defined else "metric")
    if not callable(defined.get(name)):
        raise InputError(f"{path} has no function {name}. {suggest(name, own)} Name one as FILE.py:FUNCTION.")
    function: Callable[..., Any] = defined[name]
    return function
