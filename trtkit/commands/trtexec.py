"""trtexec's spellings of the options of `trtkit build`, and pointers for those that have none here."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import takewhile
from typing import Any

import click

from trtkit.commands.build_arguments import PARAMETERS
from trtkit.commands.build_options import parse_size
from trtkit.commands.help import SectionedCommand
from trtkit.core.errors import InputError
from trtkit.core.messages import Lines
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import RandomData

log = logging.getLogger(__name__)

_RENAMED = {
    "onnx": "model",
    "saveEngine": "output",
    "calib": "calib_cache",
    "timingCacheFile": "timing_cache",
    "builderOptimizationLevel": "optimization_level",
    "maxAuxStreams": "max_aux_streams",
    "staticPlugins": "plugins",
}
_PROFILE = ("minShapes", "optShapes", "maxShapes")
_SHAPE = re.compile(r"""\s*('[^']*'|"[^"]*"|[^,]+?)\s*:\s*(\d+(?:\s*[xX,]\s*\d+)*|scalar)\s*(?:,\s*|$)""")

_FORMATS = ("inputIOFormats", "outputIOFormats")
_KEPT_TYPES = ("int32", "int64", "bool", "uint8")

# These are dropped with a note, since the engine computes the same without them.
_WITHOUT_EFFECT = {
    "explicitBatch": "the batch is always explicit",
    "stronglyTyped": "trtkit chooses the typing that suits this TensorRT",
    "buildOnly": "only --no-measure-latency leaves out the brief timing",
    "precisionConstraints": "precisions are always obeyed",
    "tacticSources": "TensorRT picks among all the kernels that it has",
    "profilingVerbosity nvtxMode": "layer detail is kept unless you pass --no-layer-detail",
    "warmUp duration iterations avgRuns percentiles streams infStreams threads useCudaGraph noCudaGraph useSpinWait "
    "noDataTransfers includeDataTransfers useManagedMemory exposeDMA separateProfileRun sleepTime idleTime "
    "useProfile": "it is about timing, for which there is `trtkit profile ENGINE`",
}
_DROPPED = "trtkit.dropped_options"
_POINTERS = {
    "loadEngine": "Time an engine with `trtkit profile ENGINE`, or look at it with `trtkit inspect ENGINE`",
    "dumpProfile exportProfile exportTimes": "Leave it out, and time the engine with `trtkit profile ENGINE`",
    "dumpLayerInfo exportLayerInfo": "Leave it out, and list the layers with `trtkit inspect ENGINE`",
    "dumpOutput exportOutput saveDebugTensors saveAllDebugTensors": "Write tensors with `trtkit dump-tensors`",
    "loadInputs": "Give a model's only input as --data FILE.bin, and several as a folder with a NAME.bin for each",
    "markDebug": "Use --debug-tensor",
    "markUnfusedTensorsAsDebugTensors": "Use --debug-unfused",
    "layerPrecisions layerOutputTypes": "Use --layer-precision GLOB:TYPE, which is always obeyed",
    "profile": "Repeat --shape NAME:MIN..OPT..MAX for each profile",
    "batch maxBatch": "Give the batch size in --shape",
    "minShapesCalib optShapesCalib maxShapesCalib calibProfile": "Leave it out: calibration follows --shape",
    "useDLACore": "Use --dla-core",
    "allowGPUFallback": "Use --gpu-fallback",
    "versionCompatible vc": "Use --version-compatible",
    "hardwareCompatibilityLevel": "Use --hardware-compatibility",
    "computeCapabilities": "Use --target-gpu",
    "plugins dynamicPlugins": "Use --plugin",
    "deploy model": "Give the .prototxt as the model, and the .caffemodel with --weights",
    "refit weightless safe restricted consistency heuristic uff": "trtkit has nothing like it",
}


def _name(spelling: str) -> str:
    return f"trtexec_{spelling.lower()}"


def _option(spelling: str, **settings: Any) -> click.Option:
    return click.Option([f"--{spelling}", _name(spelling)], hidden=True, **settings)


OPTIONS = [
    *(_option(old, type=PARAMETERS[new].type, multiple=PARAMETERS[new].multiple) for old, new in _RENAMED.items()),
    *(_option(spelling, multiple=True) for spelling in (*_PROFILE, *_FORMATS, "shapes", "memPoolSize")),
    *(_option(spelling, is_flag=True) for spelling in ("best", "noTF32", "skipInference")),
]


class Command(SectionedCommand):
    """A command that drops those of trtexec's options which change nothing, and explains all others at once."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = _with_our_sparsity(args)
        ours = [name for each in self.get_params(ctx) for name in (*each.opts, *each.secondary_opts)]
        options = takewhile(lambda argument: argument != "--", args)
        spelled = {each: each.partition("=")[0].strip() for each in options if each.startswith("--")}
        foreign = {argument: option for argument, option in spelled.items() if option not in ours}
        refused = [option for option in dict.fromkeys(foreign.values()) if not _about(option, _WITHOUT_EFFECT)]
        if len(refused) > 1 or any(_about(option, _POINTERS) or option != option.lower() for option in refused):
            raise InputError(Lines([_explain(option, ours) for option in refused]))
        ctx.meta[_DROPPED] = list(dict.fromkeys(foreign.values()))  # noted once the options have set up the log
        return super().parse_args(ctx, [each for each in args if each not in foreign or foreign[each] in refused])


def _with_our_sparsity(args: list[str]) -> list[str]:
    """Turn trtexec's --sparsity, which takes a mode, into our switch."""
    end, translated = args.index("--") if "--" in args else len(args), []
    for argument in args[:end]:
        option, _, mode = argument.partition("=")
        if option != "--sparsity" or option == argument:
            translated.append(argument)
        elif mode.strip().lower() == "enable":
            translated.append(option)
        elif mode.strip().lower() == "force":
            raise InputError(
                "--sparsity=force zeroes half of the weights, which gives wrong answers. "
                "Prune and fine-tune the model to the 2:4 pattern first, and use --sparsity."
            )
        elif mode.strip().lower() != "disable":
            raise InputError(f"--sparsity takes enable or disable, or no value, not '{mode}'.")
    return translated + args[end:]


def note_dropped(context: click.Context) -> None:
    for option in context.meta.get(_DROPPED, ()):
        log.info("%s changes nothing here: %s.", option, _about(option, _WITHOUT_EFFECT))


def _about(option: str, table: Mapping[str, str]) -> str | None:
    return next((text for spellings, text in table.items() if option.removeprefix("--") in spellings.split()), None)


def _explain(option: str, ours: Sequence[str]) -> str:
    if advice := _about(option, _POINTERS):
        return f"{option} is trtexec's, and not taken here. {advice}."
    if near := get_close_matches(option, ours, n=1, cutoff=0.8 if option.islower() else 0.9):
        return f"No such option '{option}'. Did you mean '{near[0]}'?"
    return (
        f"No such option '{option}'. If it is trtexec's, trtkit has nothing like it: "
        "docs/trtexec.md lists what carries over."
    )


def translate(given: dict[str, Any]) -> dict[str, Any]:
    """Return the values by parameter name, with those in trtexec's spelling put in ours."""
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
    if formats := {each: ",".join(given[_name(each)]) for each in _FORMATS if _name(each) in given}:
        put(next(iter(formats)), "io_type", _io_type(formats))
    tables = {spelling: _read_shapes(spelling, given.get(_name(spelling), ())) for spelling in (*_PROFILE, "shapes")}
    if shapes := _profile(tables):
        if "shapes" in ours:
            raise InputError("Shapes are given both with --shape and in trtexec's spelling. Keep one.")
        ours["shapes"] = shapes
    return ours


def for_timing(spec: BuildSpec, values: Mapping[str, Any]) -> BuildSpec:
    """Return the spec with noise for its data, if trtexec would take these values for a timing run."""
    spelled = values[_name("onnx")] or values[_name("best")]
    ranged = {*spec.precision.quantized} - {"int4"}
    told = spec.data or spec.validation or spec.precision.calib_cache or spec.precision.tensor_ranges
    return replace(spec, data=RandomData()) if spelled and ranged and not (told or spec.check.gated) else spec


def _io_type(formats: Mapping[str, str]) -> str:
    """Read the type from lists such as `fp16:chw,int32:chw`, by option."""
    types = set()
    for spelling, text in formats.items():
        for entry in text.lower().replace(" ", "").split(","):
            kind, _, layout = entry.rpartition(":")
            if layout != "chw" or (kind := kind.rpartition(":")[2]) not in ("fp32", "fp16", *_KEPT_TYPES):
                raise InputError(
                    f"--{spelling} '{entry}' is not taken here: inputs and outputs are linear, as fp32:chw or "
                    "fp16:chw. For pictures as channels-last bytes, use --input-type uint8."
                )
            types.add(kind)
    named = " and ".join(f"--{spelling}" for spelling in formats)
    if {"fp16", "fp32"} <= types:
        raise InputError(f"FP16 and FP32 are mixed in {named}, and --io-type sets all float inputs and outputs alike.")
    if "fp16" not in types:
        log.info("Nothing is changed by %s here: inputs and outputs keep the model's types.", named)
    elif len(formats) == 1:
        log.warning("%s means --io-type fp16 here, which makes the float inputs and the outputs FP16 alike.", named)
    return "fp16" if "fp16" in types else "model"


def _workspace(pool: str) -> int:
    name, _, size = pool.partition(":")
    if name.strip() != "workspace" or not size.strip():
        raise InputError(f"--memPoolSize takes only the workspace here, as in workspace:2048M, not '{pool}'.")
    return parse_size(size)


def _read_shapes(spelling: str, texts: Sequence[str]) -> dict[str, str]:
    """Read `a:1x3,'b:0':1x8` as dimensions by name."""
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
    """Return the profile's shapes.

    As in trtexec, an input has all of the minimum, optimum and maximum, or the optimum alone.
    """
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
