"""The doctor's findings."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from trtkit.debugging.diagnosis import Diagnosis, Finding
from trtkit.report.text import print_line, print_prose, print_wrapped, size


def show_diagnosis(console: Console, result: Diagnosis) -> None:
    machine = result.machine
    jetson = f", Jetson Linux {machine.jetson}" if machine.jetson else ""
    driver = " ".join(filter(None, (machine.driver, machine.cuda and f"for CUDA {machine.cuda}")))
    for line in (
        f"trtkit {result.trtkit} on Python {machine.python}, {machine.system} {machine.architecture}{jetson}",
        f"Packages: {', '.join(f'{name} {version}' for name, version in machine.packages.items())}",
        f"Driver: {driver or 'none'}",
        *(f"GPU {index}: {gpu}, {size(gpu.memory)}" for index, gpu in enumerate(result.gpus)),
    ):
        print_prose(console, line)
    _show_findings(console, "Tried here", result.findings, "bold red")
    if result.features:
        _show_findings(console, "Features of this TensorRT", result.features, "dim")
    if result.trials:
        console.print("\nTested on small models", style="bold")
    width = max((len(trial.name) for trial in result.trials), default=0)
    for trial in result.trials:
        outcome = (f"{trial.outcome:9}", {"works": "green", "failed": "bold red"}.get(trial.outcome, "dim"))
        label = Text.assemble(f"  {trial.name:{width}}  ", outcome, f"  {trial.seconds:5.1f} s  ")
        print_wrapped(console, label, trial.detail.split(" "))


def _show_findings(console: Console, title: str, findings: Sequence[Finding], failure_style: str) -> None:
    console.print(f"\n{title}", style="bold")
    for finding in findings:
        mark = ("yes", "green") if finding.works else ("no ", failure_style)
        detail = f": {finding.detail}" if finding.detail else ""
        print_wrapped(console, Text.assemble("  ", mark, "  "), f"{finding.name}{detail}".split(" "))
        for command in finding.commands:
            print_line(console, f"         {command}", "bold")
