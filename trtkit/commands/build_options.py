"""The option groups of commands that build or load an engine. Each hands the command one typed value."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args

import click

from trtkit.commands.named_paths import NamedValue
from trtkit.core import files
from trtkit.core.errors import InputError
from trtkit.core.names import split_name
from trtkit.core.values import parse_values
from trtkit.data.tables import Table
from trtkit.spec.options import REDUCED, BackendName, BuilderOptions, Check, Method, Precision

Callback = Callable[..., Any]
Decorator = Callable[[Callback], Callback]


class _File(click.Path):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if isinstance(value, str) and value.endswith(("/", os.sep)):  # which a Path would forget
            self.fail(f"'{value}' names a folder. Add the file's name.", param, ctx)
        return super().convert(value, param, ctx)


PATH = click.Path(path_type=Path)  # which may be a folder, or for a model a hub name
FILE = _File(path_type=Path, dir_okay=False)


def parse_size(text: str) -> int:
    """Return the bytes in `512M` or `2GiB`. A bare number is MiB, as in trtexec."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([KMG])(?:I?B)?|(B))?", text.strip().upper())
    if not match:
        raise InputError(f"'{text}' is not a size. Write it like 512M or 2G.")
    return int(float(match[1]) * 1024 ** "BKMG".index(match[2] or match[3] or "M"))


def parse_pair(text: str, where: str, form: str) -> tuple[str, str]:
    name, value = split_name(text)
    if not name.strip() or not value.strip():
        raise InputError(f"{where}: '{text}' should look like {form}.")
    return name.strip(), value.strip()


def parse_range(text: str, where: str) -> tuple[str, float]:
    name, value = parse_pair(text, where, "NAME:MAX")
    try:
        return name, float(value)
    except ValueError:
        raise InputError(f"{where}: the range '{value}' should be one number, such as 6.5.") from None


def read_ranges(path: Path) -> dict[str, float]:
    """Read lines of `NAME: MAX`; empty lines and those that start with `#` are skipped."""
    lines = Table(path, comment="#").lines
    ranges = dict(parse_range(line, f"{path}, line {number}") for number, line in lines.items())
    files.protect(path)
    if not ranges:
        raise InputError(f"{path} holds no ranges. Write a line of NAME: MAX for each tensor.")
    return ranges


def option_group(keyword: str, make: Callable[..., object], options: Sequence[Any]) -> Decorator:
    """Add click options, and pass `make(**those that were given)` as `keyword`."""

    def decorate(function: Callback) -> Callback:
        names: list[str] = []

        @functools.wraps(function)
        def command(**arguments: Any) -> Any:
            values = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in values.items() if value not in (None, ())}
            return function(**{keyword: make(**given)}, **arguments)

        for option in reversed(options):
            option(command)
            names.append(command.__click_params__[-1].name)  # type: ignore[attr-defined]
        return command

    return decorate


def choice(literal: object) -> click.Choice[str]:
    return click.Choice(get_args(literal), case_sensitive=False)


def _choice(kind: type, name: str) -> click.Choice[str]:
    return choice(kind.__annotations__[name])


def _flag(*names: str, help: str) -> Any:
    return click.option(*names, is_flag=True, default=None, help=help)


def _precision(
    layer_precision: Sequence[str] = (),
    tensor_range: Sequence[str] = (),
    range_file: Path | None = None,
    int8_by_default: bool = False,
    **rest: Any,
) -> Precision:
    kinds: dict[str, Any] = {}
    for glob, kind in (parse_pair(text, "--layer-precision", "GLOB:fp32") for text in layer_precision):
        kinds.pop(glob, None)  # the later of two globs wins, so a repeated one moves to the end
        kinds[glob] = kind.lower()
    ranges = read_ranges(range_file) if range_file else {}
    ranges |= dict(parse_range(text, "--tensor-range") for text in tensor_range)
    if int8_by_default and not {*REDUCED} & {*filter(rest.get, rest), *kinds.values()}:
        rest["int8"] = True
    return Precision(layer_precision=kinds, tensor_ranges=ranges, **rest)


_PRECISION = [
    _flag("--int8", help="Run convolutions and matrix products in INT8."),
    _flag("--fp8", help="Run them in FP8, and attention too. Needs Ada or later."),
    _flag("--int4", help="Store the weights of matrix products in INT4. Needs Ampere or later."),
    click.option("--fp16/--no-fp16", default=None, help="Run in FP16 where values fit [in a quantized build: on]."),
    _flag("--bf16", help="Run in BF16."),
    _flag("--sparsity", help="Let TensorRT use weights that already have the 2:4 pattern."),
    click.option("--method", type=choice(Method), help="How ranges are chosen [auto]."),
    click.option("--percentile", type=float, help="For --method percentile [99.99]."),
    click.option("--calibrator", type=_choice(Precision, "calibrator"), help="trtkit's, or TensorRT's [explicit]."),
    click.option("--calibrate-on", type=_choice(Precision, "calibrate_on"), help="Where to calibrate [auto]."),
    click.option("--calib-cache", type=FILE, help="Read the calibration from this file, or write it there."),
    click.option("--keep-float", multiple=True, metavar="GLOB", help="Keep these nodes unquantized."),
    click.option("--keep-fp32", multiple=True, metavar="GLOB", help="Keep these nodes in FP32."),
    click.option("--layer-precision", multiple=True, metavar="GLOB:TYPE", help="int8, fp8, int4, fp16, bf16 or fp32."),
    click.option("--tensor-range", multiple=True, metavar="NAME:MAX", help="Set a tensor's INT8 or FP8 range."),
    click.option("--tensor-ranges", "range_file", type=FILE, help="A file with a line of NAME: MAX per tensor."),
    click.option("--input-type", type=_choice(Precision, "input_type"), help="uint8 takes NHWC bytes [model]."),
    click.option("--io-type", type=_choice(Precision, "io_type"), help="fp16 for float inputs and outputs [model]."),
]
precision_options = option_group("precision", _precision, _PRECISION)
quantize_precision_options = option_group("precision", functools.partial(_precision, int8_by_default=True), _PRECISION)

check_options = option_group(
    "check",
    Check,
    [
        click.option(
            "--max-drop", type=float, help="Gate: the most that a task's main metric may lose. 0.01 is one point."
        ),
        click.option("--max-error", type=float, help="Gate: the largest relative L2 error of any output."),
        click.option("--min-agreement", type=float, help="Gate: the least share of top-1 classes or boxes that agree."),
        click.option("--gate/--no-gate", default=None, help="With none of those, lose about a point at most [on]."),
        click.option("--min-int8-share", type=float, help="Fail if less work stays quantized [0; 0.5 for your gate]."),
        click.option(
            "--check-samples", type=int, help="The most samples that judge [up to 192; 1000 for --max-drop or --val-*]."
        ),
        click.option("--check-on", type=_choice(Check, "check_on"), help="engine demands a check on the GPU [auto]."),
        click.option("--mask", metavar="INPUT", help="Leave out the output positions where this input is 0."),
    ],
)

shape_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="NAME:SHAPE",
    help="1x3x224x224 or MIN..OPT..MAX. NAME may be a glob. Repeat it for more profiles.",
)
weights_option = click.option("--weights", type=FILE, help="A Caffe model's weights [the .caffemodel beside it].")

_RUNTIME = [
    click.option("--backend", type=choice(BackendName), help="Which TensorRT to use [auto]."),
    click.option("--device", type=int, help="The GPU's index [0]."),
    click.option("--plugin", "plugins", type=FILE, multiple=True, help="A plugin library or Python file."),
]

_FREEZE = click.option(
    "--freeze", type=NamedValue(), multiple=True, help="Make an input a constant: numbers or a .npy file. Repeatable."
)

_QUANTIZER = [
    *_RUNTIME,
    _FREEZE,
    click.option("--optimize/--no-optimize", default=None, help="Rewrite the graph for speed first [on]."),
    click.option("--frame", metavar="HxW", help="Take uint8 frames of this size or MIN..OPT..MAX, and resize them."),
    click.option("--frame-order", type=click.Choice(["rgb", "bgr"], False), help="The order of their channels [rgb]."),
    _flag("--decode", help="End in answers: boxes after NMS, the best classes, or a unit embedding."),
    click.option("--confidence", type=float, help="The least score of a decoded box [0.25]."),
    click.option("--overlap", type=float, help="The IoU over which NMS drops the weaker box [0.7]."),
    click.option("--max-detections", type=int, metavar="N", help="The most boxes [300], or classes [5]."),
]


def _builder(freeze: Sequence[str] = (), **rest: Any) -> BuilderOptions:
    return BuilderOptions(freeze=parse_values(freeze, "--freeze"), **rest)


runtime_options = option_group("options", _builder, _RUNTIME)
model_options = option_group("options", _builder, [*_RUNTIME, _FREEZE])
quantizer_options = option_group("options", _builder, _QUANTIZER)

builder_options = option_group(
    "options",
    _builder,
    [
        *_QUANTIZER,
        click.option("--workspace", type=parse_size, metavar="SIZE", help="The builder's scratch memory, such as 2G."),
        click.option("--optimization-level", type=int, help="0 builds quickest, 5 searches longest [3]."),
        click.option("--max-aux-streams", type=int, metavar="N", help="Let branches run on this many more streams."),
        click.option("--tf32/--no-tf32", default=None, help="Let FP32 layers use TF32 [on]."),
        click.option("--timing-cache", type=FILE, help="Keep kernel timings here, not in your cache folder."),
        _flag("--version-compatible", help="Let later TensorRTs load the engine."),
        click.option(
            "--hardware-compatibility",
            type=_choice(BuilderOptions, "hardware_compatibility"),
            help="Let other GPUs run the engine [none].",
        ),
        click.option("--target-gpu", "target_gpus", multiple=True, metavar="CC", help="RTX: build for 8.9, say."),
        click.option("--dla-core", type=int, help="Run on this DLA core."),
        _flag("--gpu-fallback", help="Run on the GPU the layers that DLA cannot."),
        click.option(
            "--extra-output", "extra_outputs", multiple=True, metavar="GLOB", help="Output these tensors too."
        ),
        click.option("--debug-tensor", "debug_tensors", multiple=True, metavar="GLOB", help="Mark for dump-tensors."),
        _flag("--debug-unfused", help="Mark for dump-tensors every tensor that survives fusion."),
        click.option("--layer-detail/--no-layer-detail", default=None, help="Keep the detail that profile shows [on]."),
        click.option("--measure-latency/--no-measure-latency", default=None, help="Time the engine briefly [on]."),
    ],
)
