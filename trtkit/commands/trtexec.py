"""trtexec's spellings of the options of `trtkit build`, and pointers for those that have none here."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import click

from trtkit.commands.build_arguments import PARAMETERS
from trtkit.commands.build_options import parse_size
from trtkit.core.errors import InputError

log = logging.getLogger(__name__)

_RENAMED = {
    "onnx": "model",
    "saveEngine": "output",
    "calib": "calib_cache",
    "timingCacheFile": "timing_cache",
    "builderOptimizationLevel": "optimization_level",
    "staticPlugins": "plugins",
}
_PROFILE = ("minShapes", "optShapes", "maxShapes")
_SHAPE = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*:\s*(\d+(?:\s*[xX,]\s*\d+)*|scalar)\s*(?:,\s*|$)""")

_POINTERS = {
    "loadEngine": "Time an engine with `trtkit profile ENGINE`, or look at it with `trtkit inspect ENGINE`",
    "warmUp duration iterations avgRuns streams infStreams threads useCudaGraph noCudaGraph useSpinWait "
    "noDataTransfers includeDataTransfers separateProfileRun dumpProfile exportProfile exportTimes sleepTime "
    "idleTime useProfile": "Leave it out, and time the engine with `trtkit profile ENGINE`",
    "dumpLayerInfo exportLayerInfo": "Leave it out, and list the layers with `trtkit inspect ENGINE`",
    "dumpOutput exportOutput saveDebugTensors saveAllDebugTensors": "Write tensors with `trtkit dump-tensors`",
    "loadInputs": "Give a model's only input as --data FILE.bin, and several by name in a .npz file",
    "markDebug": "Use --debug-tensor",
    "markUnfusedTensorsAsDebugTensors": "Use --debug-unfused",
    "layerPrecisions layerOutputTypes precisionConstraints": "Use --layer-precision GLOB:TYPE, which is always obeyed",
    "inputIOFormats outputIOFormats": "Use --io-type fp16 or --input-type uint8",
    "profile": "Repeat --shape NAME:MIN..OPT..MAX for each profile",
    "batch maxBatch": "Give the batch size in --shape",
    "minShapesCalib optShapesCalib maxShapesCalib calibProfile": "Leave it out: calibration follows --shape",
    "useDLACore": "Use --dla-core",
    "allowGPUFallback": "Use --gpu-fallback",
    "versionCompatible vc": "Use --version-compatible",
    "hardwareCompatibilityLevel": "Use --hardware-compatibility",
    "computeCapabilities": "Use --target-gpu",
    "profilingVerbosity nvtxMode": "Leave it out: layer detail is kept unless you pass --no-layer-detail",
    "plugins dynamicPlugins": "Use --plugin",
    "deploy model": "Give the .prototxt as the model, and the .caffemodel with --weights",
    "explicitBatch stronglyTyped buildOnly": "Leave it out: it is not needed here",
    "fp8 int4": "Quantize the model with another tool, and build that with no precision option",
    "sparsity refit weightless safe restricted consistency heuristic uff": "trtkit has nothing like it",
}


def _name(spelling: str) -> str:
    return f"trtexec_{spelling.lower()}"


def _option(spelling: str, **settings: Any) -> click.Option:
    return click.Option([f"--{spelling}", _name(spelling)], hidden=True, **settings)


OPTIONS = [
    *(_option(old, type=PARAMETERS[new].type, multiple=PARAMETERS[new].multiple) for old, new in _RENAMED.items()),
    *(_option(spelling, multiple=True) for spelling in (*_PROFILE, "shapes", "memPoolSize")),
    *(_option(spelling, is_flag=True) for spelling in ("best", "noTF32", "skipInference")),
]


class Command(click.Command):
    """A command that answers any other option of trtexec's with what to use."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            spelling = error.option_name.removeprefix("--")
            for spellings, advice in _POINTERS.items():
                if spelling in spellings.split():
                    raise InputError(f"--{spelling} is trtexec's, and not taken here. {advice}.") from None
            if re.fullmatch("[a-z]+[A-Z][A-Za-z0-9]*", spelling):
                raise InputError(
                    f"{error.format_message()} If it is trtexec's, trtkit has nothing like it: "
                    "docs/trtexec.md lists what carries over."
                ) from None
            raise


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """The values by parameter name, with those in trtexec's spelling put in ours."""
    ours = {name: value for name, value in given.items() if name in PARAMETERS}

    def put(spelling: str, name: str, value: Any) -> None:
        if PARAMETERS[name].multiple:
            ours[name] = (*ours.get(name, ()), *value)
        elif ours.setdefault(name, value) != value:
            other = "MODEL" if name == "model" else PARAMETERS[name].opts[-1]
            raise InputError(f"--{spelling} and {other} say different things. Keep one.")

    for spelling, name in _RENAMED.items():
        if _name(spelling) in given:
            put(spelling, name, given[_name(spelling)])
    if _name("best") in given:
        log.info("--best means --int8 --fp16 here.")
        put("best", "int8", True)
        put("best", "fp16", True)
    if _name("noTF32") in given:
        put("noTF32", "tf32", False)
    if _name("skipInference") in given:
        put("skipInference", "measure_latency", False)
    for pools in given.get(_name("memPoolSize"), ()):
        for pool in pools.split(","):
            put("memPoolSize", "workspace", _workspace(pool))
    tables = {spelling: _read_shapes(spelling, given.get(_name(spelling), ())) for spelling in (*_PROFILE, "shapes")}
    if shapes := _profile(tables):
        if "shapes" in ours:
            raise InputError("Shapes are given both with --shape and in trtexec's spelling. Keep one.")
        ours["shapes"] = shapes
    return ours


def _workspace(pool: str) -> int:
    name, _, size = pool.partition(":")
    if name.strip() != "workspace" or not size.strip():
        raise InputError(f"--memPoolSize takes only the workspace here, as in workspace:2048M, not '{pool}'.")
    return parse_size(size)


def _read_shapes(spelling: str, texts: Sequence[str]) -> dict[str, str]:
    """`a:1x3,'b:0':1x8` as dimensions by name."""
    shapes: dict[str, str] = {}
    for text in texts:
        position = 0
        while position < len(text) or not text:
            match = _SHAPE.match(text, position)
            if not match:
                raise InputError(f"--{spelling} '{text}' should look like a:1x3x224x224,b:1x8.")
            name, position = match[1].strip("'\""), match.end()
            if name in shapes:
                raise InputError(f"--{spelling} names '{name}' twice. For several profiles, repeat --shape.")
            shapes[name] = match[2]
    return {name: dims for name, dims in shapes.items() if dims != "scalar"}


def _profile(tables: dict[str, dict[str, str]]) -> tuple[str, ...]:
    """As in trtexec, an input has all of the minimum, optimum and maximum, or the optimum alone."""
    low, best, high = (tables[spelling] for spelling in _PROFILE)
    if tables["shapes"].keys() & best.keys():
        log.info("The engine is built for --optShapes. To time it at --shapes, use `trtkit profile --shape`.")
    for name in low | high:
        if missing := [f"--{spelling}" for spelling in _PROFILE if name not in tables[spelling]]:
            raise InputError(f"Input '{name}' has no {' or '.join(missing)}. Give all three, or --optShapes alone.")
    return tuple(
        f"{name}:{low[name]}..{dims}..{high[name]}" if name in low else f"{name}:{dims}"
        for name, dims in (tables["shapes"] | best).items()
    )
