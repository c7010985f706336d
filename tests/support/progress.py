"""Acting in the middle of trtkit's work, through its progress reports."""

import logging
from contextlib import contextmanager


@contextmanager
def watching(report):
    """Calls `report` with the `Activity` as each begins, advances and ends."""
    logger, handler = logging.getLogger("trtkit.progress"), logging.Handler()
    handler.emit = lambda record: report(record.activity)
    level = logger.level
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
