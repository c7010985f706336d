"""Running trtkit on a pseudo-terminal, and reading the screen as a person would see it."""

import os
import sys

import pexpect
import pyte

ROWS = 400  # so that nothing scrolls away


class Terminal:
    """One command on a terminal. `frames` has the screen after each piece of output, and `raw` all that was sent."""

    def __init__(self, *arguments, columns=100):
        ignored = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE")
        environment = {name: value for name, value in os.environ.items() if name not in ignored} | {"TERM": "xterm"}
        self.screen, self.frames, self.raw = pyte.Screen(columns, ROWS), [], ""
        self._stream = pyte.Stream(self.screen)
        line = ["-m", "trtkit", *map(str, arguments)]
        self._child = pexpect.spawn(sys.executable, line, env=environment, dimensions=(ROWS, columns), encoding="utf-8")

    @property
    def text(self):
        rows = (self.screen.buffer[row] for row in range(max(self.screen.buffer, default=0) + 1))
        return "\n".join("".join(row[x].data for x in range(self.screen.columns)).rstrip() for row in rows).rstrip()

    def finish(self):
        """Read to the end, and return the exit code."""
        while self._read():
            pass
        self._child.close()
        return self._child.exitstatus

    def _read(self):
        try:
            piece = self._child.read_nonblocking(65536, timeout=240)
        except pexpect.EOF:
            return False
        self.raw += piece
        self._stream.feed(piece)
        self.frames.append(self.text)
        return True
