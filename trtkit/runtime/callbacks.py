"""Giving plain Python objects a TensorRT base class, without letting exceptions vanish inside TensorRT."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trtkit.core import signals


class Guard:
    """Stores the first exception that a callback raises, to be raised once TensorRT returns.

    TensorRT swallows exceptions: in a calibrator one looks like the end of the data, in a listener like success.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def wrap(self, function: Callable[..., Any], on_failure: Any = None) -> Callable[..., Any]:
        """Return a callback that stores its exception, and from then on only returns `on_failure`."""

        def guarded(*arguments: Any) -> Any:
            if self.error is not None:
                return on_failure
            try:
                return function(*arguments)
            except BaseException as error:
                self.error = error
                return on_failure

        return guarded

    def check(self) -> None:
        """Raise the stored exception, if there is one, and forget it."""
        error, self.error = self.error, None
        if error is not None:
            raise error

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surround a long call into TensorRT. A stop signal is stored too, or the logger's callback would lose it."""

        def store(error: BaseException) -> None:
            self.error = error

        try:
            with signals.diverted(store):
                yield
        finally:
            self.check()


def implement(bases: type | tuple[type, ...], methods: Mapping[str, Callable[..., Any]]) -> Any:
    """Return an instance of a new subclass of `bases`, with these functions as methods. Keep it alive while in use."""
    bases = bases if isinstance(bases, tuple) else (bases,)

    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda _, *arguments: function(*arguments)

    def initialize(self: Any) -> None:
        for base in bases:
            base.__init__(self)  # type: ignore[misc]

    members = {name: method(function) for name, function in methods.items()}
    return type(f"Trtkit{bases[0].__name__}", bases, {"__init__": initialize, **members})()
