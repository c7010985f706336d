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


def implement(base: type, methods: Mapping[str, Callable[..., Any]]) -> Any:
    """An instance of a new subclass of `base`, whose methods are the given functions. Keep it alive while in use."""

    def method(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda _, *arguments: function(*arguments)

    return type(f"Trtkit{base.__name__}", (base,), {name: method(function) for name, function in methods.items()})()
