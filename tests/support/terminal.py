"""Running trtkit on a pseudo-terminal, and reading the screen as a person would see it."""

import gc
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pexpect
import pyte

ROWS = 24
_ROOT = Path(__file__).parents[2]
_IGNORED = ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE", "PYTHONIOENCODING")


class _Screen(pyte.Screen):
    """Keeps the lines that scroll away, and counts those that the terminal itself has to fold."""

    def __init__(self, columns):
        self.scrolled, self.folds = [], 0
        super().__init__(columns, ROWS)

    def row(self, index):
        return "".join(self.buffer[index][x].data for x in range(self.columns)).rstrip()

    def index(self):
        if self.cursor.y == self.lines - 1:
            self.scrolled.append(self.row(0))
        super().index()

    def draw(self, data):
        self.folds += self.cursor.x + len(data) > self.columns
        super().draw(data)


class Terminal:
    """One command on a terminal. `raw` has all that was sent to it.

    With `gpu` it runs on the stand-in machine. `redirect` is a shell's, such as `> out.txt`.
    """

    def __init__(self, *arguments, columns=100, gpu=False, redirect="", **variables):
        environment = {name: value for name, value in os.environ.items() if name not in _IGNORED}
        path = os.pathsep.join(filter(None, (str(_ROOT), os.environ.get("PYTHONPATH"))))
        environment |= {"TERM": "xterm", "LC_ALL": "C.UTF-8", "PYTHONPATH": path, **variables}
        self.screen, self.raw = _Screen(columns), ""
        self._stream = pyte.Stream(self.screen)
        module = "tests.support.stand_in_command" if gpu else "trtkit"
        line = f"exec {shlex.join([sys.executable, '-m', module, *map(str, arguments)])} {redirect}"
        # pexpect runs Python after the fork, where collecting an onnxruntime session would wait for its lost threads.
        gc.disable()
        try:
            self._child = pexpect.spawn(
                "/bin/sh",
                ["-c", line],
                env=environment,
                dimensions=(ROWS, columns),
                encoding="utf-8",
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job has it ignored
            )
        finally:
            gc.enable()

    @property
    def lines(self):
        return self.text.split("\n")

    @property
    def text(self):
        return "\n".join([*self.screen.scrolled, *map(self.screen.row, range(ROWS))]).rstrip()

    def wait_for(self, pattern):
        """Read until the screen has a match of the regular expression."""
        while not re.search(pattern, self.text, re.MULTILINE):
            assert self._read(), f"{pattern} never showed:\n{self.text}"

    def type(self, keys):
        self._child.send(keys)

    def kill(self, number):
        self._child.kill(number)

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
        return True
