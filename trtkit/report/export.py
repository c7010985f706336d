"""What `export` prints."""

from rich.console import Console

from trtkit.deployment.api import Export
from trtkit.report.text import print_line


def show_export(console: Console, result: Export) -> None:
    for path in result.files:
        print_line(console, f"Wrote {path}", "bold")
    if result.built_for:
        print_line(console, f"The server needs {result.built_for}.")
