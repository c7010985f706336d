"""The `trtkit` command: the group of commands, and the one place where errors become messages and exit codes."""

import logging
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from typing import NoReturn

import click

from trtkit import __version__
from trtkit.commands.output import Output
from trtkit.commands.streams import take_over_streams
from trtkit.core import files, scratch
from trtkit.core.errors import GateError, TrtkitError
from trtkit.core.messages import escape_record
from trtkit.core.signals import GRACE_SECONDS, StopRequests

CLOSED_PIPE = 141  # what a shell reports of a tool that SIGPIPE has ended

# Each is a module of trtkit.commands that defines `command`.
COMMANDS = (
    "build",
    "tune",
    "quantize",
    "run",
    "evaluate",
    "profile",
    "export",
    "dump-tensors",
    "compare",
    "inspect",
    "doctor",
)


class _Commands(Mapping[str, click.Command]):
    """The commands by name. Each is imported on first use, so that one does not wait for the others."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in COMMANDS:
            raise KeyError(name)
        command: click.Command = import_module(f"trtkit.commands.{name.replace('-', '_')}").command
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(COMMANDS)

    def __len__(self) -> int:
        return len(COMMANDS)


@click.group(
    commands=_Commands(),
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": str.strip,
    },
)
@click.version_option(__version__, prog_name="trtkit")
def group() -> None:
    """Build checked TensorRT engines, then profile and debug them.

    \b
    Exit codes: 0 done, 1 the work failed, 2 bad usage or input, 3 a gate was missed,
    4 this machine lacks what is needed, 128 and up stopped by a signal or a closed pipe.
    """


@files.protecting()
def run(arguments: Sequence[str], stops: StopRequests | None = None) -> int:
    """Run a command line and return its exit code. `stops` has the signals, if this process listens for them."""
    stops = stops or StopRequests()
    # Read before click parses, so that a usage error is JSON too.
    command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    with Output(command, as_json="--json" in arguments) as output:
        stops.give_up = lambda: _give_up(output, stops)
        try:
            with stops.interruptible():
                group.main(list(arguments), "trtkit", standalone_mode=False, obj=output)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return 2
        except (Exception, KeyboardInterrupt) as error:
            if stops.received or isinstance(error, click.Abort | KeyboardInterrupt):
                return output.fail(stops.exit_code, stops.message, output.so_far)
            return output.fail(*_explain(error, command), error.result if isinstance(error, GateError) else None)
    return 0


def _explain(error: BaseException, command: str | None) -> tuple[int, str]:
    if isinstance(error, click.ClickException):
        return 2, f"{error.format_message()} See `trtkit {f'{command} ' if command else ''}--help`."
    if isinstance(error, TrtkitError):
        return error.exit_code, str(error)
    if isinstance(error, MemoryError):
        return 1, "Out of memory. Use a smaller --shape."
    return 1, f"Unexpected {type(error).__name__}: {error}. --verbose shows where."


def _give_up(output: Output, stops: StopRequests) -> None:
    """End the process from another thread, while the main one is stuck."""
    # Even this may be stuck, on a pipe that is open and never read.
    threading.Timer(GRACE_SECONDS, os._exit, [stops.exit_code]).start()
    try:
        scratch.remove_all()
        if not output.finished:
            output.__exit__()
            output.fail(stops.exit_code, stops.message)
    finally:
        os._exit(stops.exit_code)


def main(stops: StopRequests) -> NoReturn:
    """Run this process's command line and exit. `trtkit.__main__` is already listening, with `stops`."""
    results = take_over_streams()
    if logging.lastResort:  # which prints the warnings of other libraries
        logging.lastResort.addFilter(escape_record)
    logging.getLogger("trtkit").propagate = False  # or a script that calls `basicConfig` would print each record again
    code = run(sys.argv[1:], stops)
    sys.stdout.flush()
    if isinstance(results.error, BrokenPipeError):
        code = code or CLOSED_PIPE
    elif results.error:
        click.echo(f"Error: Cannot write to standard output: {results.error.strerror}.", err=True)
        code = code or 1
    sys.exit(code)
