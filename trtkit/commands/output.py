"""Where a command's results, warnings and errors go."""

import functools
import logging
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from typing import TYPE_CHECKING, Any, TypeVar, cast

import click

from trtkit.core.errors import GateError
from trtkit.core.messages import printable
from trtkit.core.serialization import to_json

if TYPE_CHECKING:
    from rich.console import Console

Result = TypeVar("Result")
JSON_VERSION = 1
MARKDOWN_HELP = "Write a summary for a CI job. $GITHUB_STEP_SUMMARY is added to, and any other file replaced."


class Output(AbstractContextManager["Output"]):
    """Results go to standard output, as text or as one JSON object; all else goes to standard error."""

    def __init__(self, command: str | None, as_json: bool) -> None:
        self.command, self.as_json = command, as_json
        self.verbose = False
        self.finished = False
        self.so_far: object = None  # the result of a command that is interrupted
        self.stdout = sys.stdout
        self._log: Any = None
        self._json_turn = threading.Lock()

    def __exit__(self, *_: object) -> None:
        if self._log:
            self._log.detach()
        self.finished = True

    def start(self, verbose: bool, quiet: bool, tensorrt_log: str | None) -> None:
        from trtkit.report.log import LogDisplay

        self.verbose = verbose
        # TensorRT's errors are quoted in ours when they matter, and some that it logs are harmless.
        threshold = tensorrt_log or ("info" if verbose else "critical")
        self._log = LogDisplay(logging.WARNING if quiet else logging.INFO, getattr(logging, threshold.upper()))

    def show(self, result: Result, render: "Callable[[Console, Result], None]") -> None:
        self._end_progress()
        if self.as_json:
            self._print_json(0, None, result)
        else:
            from trtkit.report.text import console

            render(console(self.stdout), result)

    def show_gated(
        self, run: Callable[[], Result], render: "Callable[[Console, Result], None]", save: Callable[[Result], None]
    ) -> None:
        """Save and show what `run` measures, also when it misses a gate, which is when the reports matter most."""
        try:
            result = run()
        except GateError as error:
            save(result := cast(Result, error.result))
            if not self.as_json:  # in JSON, the result goes out with the error
                self.show(result, render)
            raise
        save(result)
        self.show(result, render)

    def fail(self, code: int, message: str, result: object = None) -> int:
        self._end_progress()
        if self.verbose and (error := sys.exc_info()[1]):
            _print_traceback(error)
        click.echo(f"Error: {printable(message)}", err=True)
        if self.as_json:
            self._print_json(code, message, result)
        return code

    def _end_progress(self) -> None:
        if self._log:
            self._log.end_progress()

    def _print_json(self, code: int, error: str | None, result: object) -> None:
        envelope = {
            "format": "trtkit.result",
            "version": JSON_VERSION,
            "command": self.command,
            "ok": code == 0,
            "exit_code": code,
            "error": error,
            "warnings": self._log.warnings if self._log else [],
            "result": result,
        }
        text = to_json(envelope)
        if self._json_turn.acquire(blocking=False):  # a signal may come when the result is already out
            click.echo(text, self.stdout, nl=False)


def _print_traceback(error: BaseException) -> None:
    """Print Python's own traceback, except that the text of each exception stays on one line."""
    for part in traceback.format_exception(error):
        ours = part.startswith(("  ", "\n", "Traceback"))
        for line in part.removesuffix("\n").split("\n") if ours else [part.removesuffix("\n")]:
            click.echo(printable(line), err=True)


def output_options(function: Callable[..., None]) -> Callable[..., None]:
    """Add the options that every command has, and hand the command an `Output` as `out`."""

    @click.option("--json", "as_json", is_flag=True, help="Print one JSON object, on failure too.")
    @click.option("-q", "--quiet", is_flag=True, help="Show no progress and no notes.")
    @click.option("-v", "--verbose", is_flag=True, help="Show TensorRT's log, and a traceback on errors.")
    @click.option(
        "--tensorrt-log",
        type=click.Choice(["error", "warning", "info", "debug"]),
        help="Show TensorRT's log from this severity.",
    )
    @functools.wraps(function)
    def command(as_json: bool, quiet: bool, verbose: bool, tensorrt_log: str | None, **arguments: Any) -> None:
        out: Output = click.get_current_context().obj
        out.start(verbose, quiet, tensorrt_log)
        with redirect_stdout(sys.stderr):  # for users' scripts that print
            function(out=out, **arguments)

    return command
