"""The time and memory of a command, and the table that results are printed in. It needs Linux."""

import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

TRTKIT = [sys.executable, "-m", "trtkit"]
Row = dict[str, float | str]

# A child starts with its parent's peak memory, so the command is started by a process that holds next to none.
_LAUNCHER = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:], stdout=sys.stderr)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss, used.ru_utime + used.ru_stime)
sys.exit(code != 0)
"""


def run_command(command: Sequence[str | Path], log: Path) -> Row:
    print("Running", *command, file=sys.stderr, flush=True)
    started = time.perf_counter()
    with log.open("wb") as file:
        arguments = [sys.executable, "-c", _LAUNCHER, *map(str, command)]
        done = subprocess.run(arguments, stdout=subprocess.PIPE, stderr=file, check=False)
    seconds, (kilobytes, cpu) = time.perf_counter() - started, map(float, done.stdout.split() or (0, 0))
    row: Row = {"seconds": seconds, "CPU seconds": cpu, "peak GB": kilobytes * 1024 / 1e9}
    return row | {"failed": f"see {log}"} if done.returncode else row


def print_table(title: str, rows: Mapping[str, Row]) -> None:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    print(f"\n| {title} | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for name, row in rows.items():
        cells = (f"{cell:.6g}" if isinstance(cell := row.get(column, ""), float) else str(cell) for column in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
