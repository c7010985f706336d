"""`--help` in sections, for the commands that have many options."""

import click

_COMMON = (
    "--output", "--fp16", "--int8", "--images", "--data", "--preprocess", "--shape", "--max-drop", "--max-error",
    "--budget", "--force", "--json", "--help",
)  # fmt: skip
# An option that is not named here belongs with the one that is declared before it.
_SECTIONS = {
    "The model": ("--weights", "--freeze", "--shape", "--plugin", "--optimize", "--extra-output", "--input-type"),
    "Frames in, answers out": ("--frame",),
    "Precision": ("--int8", "--keep-float", "--plan"),
    "Calibration": ("--method", "--tensor-range"),
    "Data": ("--images",),
    "Preprocessing of pictures": ("--preprocess",),
    "Accuracy": ("--max-error", "--task", "--val-images", "--max-drop"),
    "TensorRT's builder": ("--backend", "--workspace", "--layer-detail"),
    "Where the engine runs": ("--version-compatible",),
    "Debugging": ("--debug-tensor", "--save-onnx"),
    "Several builds": ("--config",),
    "Output": ("--output", "--portable", "--markdown", "--html", "--json"),
}


class SectionedCommand(click.Command):
    """Lists the common options first, and then the others by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        starts = {flag: title for title, flags in _SECTIONS.items() for flag in flags}
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in _SECTIONS}
        common, title = {}, "Output"
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                flag = max(parameter.opts, key=len)
                title = starts.get(flag, title)
                if flag in _COMMON:
                    common[flag] = row
                else:
                    sections[title].append(row)
        first = [common[flag] for flag in _COMMON if flag in common]
        for title, rows in {"Common options": first, **sections}.items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)
