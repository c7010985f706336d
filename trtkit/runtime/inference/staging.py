"""Copying large arrays to and from pinned memory on several threads, since one cannot keep up with the bus."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trtkit.core.threads import thread_count

PIECE_BYTES = 2 << 20  # large enough that handing a piece to a thread costs little beside its copy
MOST_THREADS = 8  # a copy is bound by memory, so the other cores are left to the application


class Copier:
    def __init__(self) -> None:
        self._threads = min(thread_count(), MOST_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, thread_name_prefix="trtkit-copy")  # they start on first use

    def copy(self, target: NDArray[Any], source: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Fill `target`, and yield its pieces in order as they are done, so that each can be sent on meanwhile."""
        if target.nbytes < 2 * PIECE_BYTES:
            np.copyto(target, source, casting="unsafe")
            yield target
            return
        if source.flags.c_contiguous and target.flags.c_contiguous:
            target, source = target.reshape(-1), source.reshape(-1)
        # Whole rounds of the threads, so that none is left to work alone at the end.
        count = target.nbytes // PIECE_BYTES
        count = min(len(target), count - count % self._threads or count)
        step = -(-len(target) // count)
        pieces = [(target[start : start + step], source[start : start + step]) for start in range(0, len(target), step)]
        try:
            copies = [self._pool.submit(np.copyto, *piece, casting="unsafe") for piece in pieces[1:]]
        except RuntimeError:  # Python starts no more work once the main thread has ended
            pieces, copies = [(target, source)], []
        try:
            np.copyto(*pieces[0], casting="unsafe")
            yield pieces[0][0]
            for (piece, _), copy in zip(pieces[1:], copies, strict=True):
                copy.result()
                yield piece
        except BaseException:
            wait(copies)  # the pinned memory may be freed next
            raise

    def close(self) -> None:
        self._pool.shutdown(wait=False)
