import click

from trtkit.commands.build_options import choice
from trtkit.commands.output import Output, output_options
from trtkit.spec.options import BackendName


@click.command()
@click.option("--backend", type=choice(BackendName), default="auto", help="Which TensorRT to try.")
@click.option("--device", type=int, default=0, help="The GPU's index [0].")
@click.option("--test", is_flag=True, help="Also build and run a small model of each kind, in about two minutes.")
@output_options
def command(backend: BackendName, device: int, test: bool, out: Output) -> None:
    """Show what is installed, what works, and how to fix the rest."""
    from trtkit.debugging.diagnosis import doctor
    from trtkit.report.doctor import show_diagnosis

    out.show(doctor(backend=backend, device=device, test=test), show_diagnosis)
