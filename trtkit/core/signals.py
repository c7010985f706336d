"""Stopping in good order on Ctrl-C, SIGTERM or SIGHUP. The command imports this first, so it imports nothing slow."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

STOP_SIGNALS = tuple(getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name))
GRACE_SECONDS = 5.0  # to clean up in: half of the 10 after which `docker stop` kills a process
_ECHO_SECONDS = 0.5  # signals that follow the first this soon are copies of it, and no second request


class StopRequests:
    """Turns the first stop signal into a KeyboardInterrupt, so that every `finally` runs.

    `received` is that signal. It is the only sure sign, since libraries turn the exception into others or drop it.
    """

    def __init__(self) -> None:
        self.received: int | None = None
        self.give_up: Callable[[], object] = lambda: os._exit(self.exit_code)
        self._raising = False

    @property
    def exit_code(self) -> int:
        return 128 + (self.received or signal.SIGINT)

    @property
    def message(self) -> str:
        by_user = self.received in (None, signal.SIGINT)
        return "Interrupted." if by_user else f"Stopped by {signal.Signals(self.exit_code - 128).name}."

    def listen(self) -> None:
        """Take over the process's signals. Until `interruptible`, they are only noted.

        Python runs no handler during a long call into TensorRT or onnxruntime. So another thread calls `give_up`
        if the process outlasts the grace period, or gets a second signal.
        """
        # A signal that the parent ignores, as nohup does, stays ignored.
        taken = [number for number in STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]
        for number in taken:
            signal.signal(number, self)
        report = sys.unraisablehook
        # The exception may land in a finalizer, where Python would print it and carry on.
        sys.unraisablehook = lambda lost: None if self.received else report(lost)
        reader, self._writer = socket.socketpair()
        self._writer.setblocking(False)
        signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
        threading.Thread(target=self._watch, args=(reader,), name="trtkit-signals", daemon=True).start()

        def restore() -> None:
            signal.set_wakeup_fd(-1)
            for number in taken:
                signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

        # The workers of a data script are ended with SIGTERM, which is no request to us.
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=restore)

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        self._raising = True
        try:
            if self.received:
                raise KeyboardInterrupt
            yield
        finally:
            self._raising = False

    def __call__(self, number: int, _: object) -> None:
        self.received = self.received or number
        if self._raising:
            self._raising = False  # a second exception would cut the cleaning up short
            raise KeyboardInterrupt

    def _watch(self, reader: socket.socket) -> None:
        def next_stop() -> int:
            while (number := reader.recv(1)[0]) not in STOP_SIGNALS:
                pass
            return number

        first = next_stop()
        self.received = self.received or first
        # `timeout` signals both its child and its process group, and Ctrl-C may reach us through a wrapper too.
        time.sleep(_ECHO_SECONDS)
        reader.setblocking(False)
        with suppress(BlockingIOError):
            reader.recv(4096)
        reader.settimeout(GRACE_SECONDS - _ECHO_SECONDS)
        with suppress(TimeoutError):
            next_stop()
        self.give_up()


@contextmanager
def diverted(store: Callable[[BaseException], None]) -> Iterator[None]:
    """Hand `store` the KeyboardInterrupt of a stop signal, instead of raising it. An application's handlers stay."""
    handlers: dict[int, Any] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    handlers = {
        number: handler
        for number, handler in handlers.items()
        if handler is signal.default_int_handler or isinstance(handler, StopRequests)
    }

    def divert(number: int, frame: object) -> None:
        try:
            handlers[number](number, frame)
        except KeyboardInterrupt as error:
            store(error)

    for number in handlers:
        signal.signal(number, divert)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
