"""The builds of a trtkit.toml, each under its name."""

from collections.abc import Mapping

from rich.console import Console

from trtkit.builder import BuildResult
from trtkit.report.build import show_build


def show_builds(console: Console, results: Mapping[str, BuildResult]) -> None:
    for index, (name, result) in enumerate(results.items()):
        if index:
            console.print()
        console.print(f"[{name}]", style="bold")
        show_build(console, result)
