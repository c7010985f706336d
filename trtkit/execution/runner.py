"""The one way to run a model, whatever computes it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from trtkit.core.arrays import Array, Arrays
from trtkit.core.threads import map_ahead

Emit = Callable[[str, Array], None]
"""Takes a tensor with its name."""
Self = TypeVar("Self", bound="Runner")


class Runner(ABC):
    """Named inputs to the named tensors in `outputs`. `workers` threads may call `run` at once.

    `ran_on` is `simulation` or `engine`.
    """

    outputs: Sequence[str]
    workers: int = 1
    ran_on: str = "simulation"

    @abstractmethod
    def run(self, feed: Arrays) -> dict[str, Array]: ...

    def run_all(self, feeds: Iterable[Arrays]) -> Iterator[dict[str, Array]]:
        """Run each feed, and yield the results in order."""
        return map_ahead(self.run, feeds, self.workers)

    def stream(self, feed: Arrays, emit: Emit) -> None:
        """Run a feed, and hand over each tensor, which is then forgotten."""
        results = self.run(feed)
        for name in list(results):
            emit(name, results.pop(name))

    def close(self) -> None:  # noqa: B027  (most runners hold nothing that must be freed)
        """Free what the runner holds on a GPU."""

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Renamed(Runner):
    """A runner under another's names. `outputs` maps each of those to its own, and a `lone_input` takes any name."""

    def __init__(self, runner: Runner, outputs: Mapping[str, str], lone_input: str | None = None) -> None:
        self._runner, self._names, self._lone_input = runner, outputs, lone_input
        self.outputs, self.workers, self.ran_on = list(outputs), runner.workers, runner.ran_on

    def run(self, feed: Arrays) -> dict[str, Array]:
        results = self._runner.run({self._lone_input: next(iter(feed.values()))} if self._lone_input else feed)
        return {name: results[own] for name, own in self._names.items()}
