"""Keeping users' text harmless in errors and in the log."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class Lines(str):
    """Several messages as one, each on a line of its own."""

    def __new__(cls, messages: Iterable[object] | str) -> "Lines":
        parts = messages.split("\n") if isinstance(messages, str) else messages  # a copy passes the joined text
        return super().__new__(cls, "\n".join(printable(str(part)) for part in parts))


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return text if isinstance(text, Lines) else _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_record(record: logging.LogRecord) -> bool:
    """Make a log record's message printable. As a logging filter, it lets every record through."""
    message = record.getMessage()
    if (escaped := printable(message)) != message:
        record.msg, record.args = escaped, ()
    return True


@contextmanager
def without_repeats(logger: logging.Logger) -> Iterator[None]:
    """Let each of a logger's messages through only once."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) in said:
            return False
        said.add(message)
        return True

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


class _Escaper(logging.Handler):
    """Escapes trtkit's records before the application's handlers get them.

    It is a handler because a logger's filters do not see the records of its children.
    """

    def emit(self, record: logging.LogRecord) -> None:
        escape_record(record)
        # Python prints warnings by itself only where there is no handler at all, and this one should not count.
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger and all(handler is self for handler in logger.handlers):
            logger = logger.parent if logger.propagate else None
        if logger is None and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


logging.getLogger("trtkit").addHandler(_Escaper())
