"""The `trtkit` command: the group of commands, and the one place where errors become messages and exit codes."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import click

from trtkit import __version__
from trtkit.commands.output import Output
from trtkit.core.errors import GateError, TrtkitError

# Each is a module of trtkit.commands that defines `command`.
COMMANDS = (
    "build",
    "quantize",
    "evaluate",
    "profile",
    "dump-tensors",
    "compare",
    "inspect",
    "doctor",
)


@click.group(
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 110,
        "token_normalize_func": str.strip,
    }
)
@click.version_option(__version__, prog_name="trtkit")
def group() -> None:
    """Build checked TensorRT engines, then profile and debug them.

    \b
    Exit codes: 0 done, 1 the work failed, 2 bad usage or input, 3 a gate was missed,
    4 this machine lacks what is needed, 130 interrupted.
    """


for _name in COMMANDS:
    group.add_command(import_module(f"trtkit.commands.{_name.replace('-', '_')}").command, _name)


def run(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit code."""
    # Read before click parses, so that a usage error is JSON too.
    command = arguments[0] if arguments and arguments[0] in COMMANDS else None
    with Output(command, as_json="--json" in arguments) as output:
        try:
            group.main(list(arguments), "trtkit", standalone_mode=False, obj=output)
        except click.exceptions.NoArgsIsHelpError as error:
            error.show()
            return 2
        except click.ClickException as error:
            return output.fail(2, f"{error.format_message()} See `trtkit {f'{command} ' if command else ''}--help`.")
        except (click.Abort, KeyboardInterrupt):
            return output.fail(130, "Interrupted.")
        except TrtkitError as error:
            return output.fail(error.exit_code, str(error), error.result if isinstance(error, GateError) else None)
        except MemoryError:
            return output.fail(1, "Out of memory. Use a smaller --shape.")
        except Exception as error:
            return output.fail(1, f"Unexpected {type(error).__name__}: {error}. --verbose shows where.")
    return 0


def main() -> NoReturn:
    # TensorRT, plugins and data scripts print to descriptor 1. Only results may reach standard output.
    results = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = results
    sys.exit(run(sys.argv[1:]))
