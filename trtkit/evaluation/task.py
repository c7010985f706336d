"""What an output means, and the figures that judge it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from trtkit.core.arrays import Array
from trtkit.core.shapes import Dims


class Metric(ABC):
    """A figure that is added to batch by batch."""

    @abstractmethod
    def add(self, got: Array, want: Array) -> None:
        """Count one batch of an output, beside the float model's."""

    @property
    @abstractmethod
    def value(self) -> float | None:
        """None if there was nothing to judge."""


@dataclass
class Agreement(Metric):
    """The share of the float model's decisions that the other model makes too. Under `floor`, it has collapsed."""

    kind: ClassVar[str]
    floor: ClassVar[float]
    agreeing: int = 0
    judged: int = 0

    @property
    def value(self) -> float | None:
        return self.agreeing / self.judged if self.judged else None

    def loss(self, squared_error: float) -> float:
        """What calibration minimizes for this task, given the outputs' squared error."""
        return squared_error


class Task(ABC):
    """One meaning that an output can have."""

    @abstractmethod
    def fits(self, name: str, shape: Dims, values: Array) -> bool:
        """Whether an output looks like this task's. `shape` has -1 where its size varies."""

    @abstractmethod
    def agreement(self) -> Agreement:
        """A fresh metric that needs no labels."""
