"""The configuration of DeepStream's Gst-nvinfer for an engine, with the preprocessing that it was built with.

nvinfer gives a network `net-scale-factor * (pixel - offsets[channel])`. Its keys, and what it cannot do, were read in
src/utils/nvdsinfer and gst-nvinfer of github.com/NVIDIA/DeepStream.
"""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from trtkit.core.ends import DETECTIONS
from trtkit.core.errors import UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.images.folder import find_layout, normalization
from trtkit.deployment.interface import Interface
from trtkit.spec.data import Preprocess, is_default, resolve

MAX_BATCH = 1024  # NVDSINFER_MAX_BATCH_SIZE
# NvBufSurfTransform_Inter. The last three have these meanings on the GPU, and others on a Jetson's VIC.
_FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos": 4}
_ON_THE_GPU = 1  # NvBufSurfTransformCompute_GPU
_TYPES = ("float32", "float16", "int64", "int32", "int8", "uint8", "bool")
# It reads the four outputs by their order, with corners in pixels, and gives at most 201 boxes.
_PARSER = (
    "NvDsInferParseYoloV5CustomBatchedNMSTLT",
    "/opt/nvidia/deepstream/deepstream/lib/libnvds_infercustomparser.so",
)
_MOST_CLASSES = 1000  # where the model does not show their number, since the parser drops any beyond it
_OR_TRITON = "or export it with --triton for Gst-nvinferserver"
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def nvinfer_obstacles(interface: Interface) -> Iterator[str]:
    """Yield each reason why nvinfer could not run the engine, or would misread it, with its remedy."""
    for spec in (*interface.inputs, *interface.outputs):
        if spec.dtype not in _TYPES:
            yield f"nvinfer has no type for '{spec.name}', which is {spec.dtype}. Cast it in the model."
    profile = interface.profiles[0]
    if not (pictures := [name for name, shapes in profile.items() if len(shapes.opt) == 4]):
        given = listing([f"'{spec.name}' is {show(spec.shape)}" for spec in interface.inputs])
        yield f"nvinfer needs a batch of pictures, and {given}. Export the model with a batch axis, {_OR_TRITON}."
        return
    picture = max(pictures, key=lambda name: math.prod(profile[name].opt))
    if others := [name for name in profile if name != picture]:
        options = " ".join(f"--freeze {name}:VALUE" for name in others)
        yield f"nvinfer fills no input but the picture, '{picture}'. Build with {options}, {_OR_TRITON}."
        return
    least, independence = profile[picture].min[0], interface.independence
    remedy = f"Build with a --shape whose batch starts at 1, {_OR_TRITON}."
    if least > MAX_BATCH:
        yield f"nvinfer takes at most {MAX_BATCH} frames at once, and the engine needs {least}. {remedy}"
    elif least > 1 and not independence.proven:
        yield f"The engine takes {least} frames or more at once, which may mix, since {independence.reason}. {remedy}"
    elif not independence.proven:
        yield from _output_obstacles(interface)


def _output_obstacles(interface: Interface) -> Iterator[str]:
    """Yield why nvinfer would misread a frame's part of an output, which it sizes by the later axes at the optimum."""
    [(picture, shapes)] = interface.profiles[0].items()
    alone: Mapping[str, Dims] | None = {spec.name: spec.shape for spec in interface.outputs}
    usual = alone
    if any(-1 in spec.shape for spec in interface.outputs):
        single = (1, *shapes.opt[1:])
        alone = interface.output_shapes({picture: single})
        usual = alone if shapes.opt == single else interface.output_shapes({picture: shapes.opt})
    if alone is None or usual is None:
        raise UnsupportedError(
            "nvinfer needs outputs that start with the batch, and neither the engine nor its model runs here to show "
            "that. Export it on a machine where the engine loads."
        )
    for name, shape in alone.items():
        if -1 in shape:
            yield (
                f"nvinfer needs the size of '{name}' before the engine runs, and it may depend on the data. "
                f"Export the model with a fixed number of results, as TopK or EfficientNMS_TRT give, {_OR_TRITON}."
            )
        elif shape[:1] != (1,) or shape[1:] != usual[name][1:]:
            yield (
                f"nvinfer takes the first axis of '{name}' for the batch, but one frame gives {show(shape)}. "
                f"Export the model with the batch first in every output, {_OR_TRITON}."
            )


def nvinfer_config(
    path: PathLike, interface: Interface, given: Preprocess, names: Sequence[str], labels: str
) -> tuple[str, str, list[str]]:
    """Return the text of `path`, that of `labels`, and each way in which nvinfer will differ from trtkit."""
    assert interface.record  # which is where the preprocessing comes from
    precision = interface.record.precision
    library = _relative(interface.plugins[0], path) if interface.plugins else None
    [spec], settings = interface.inputs, resolve(given)
    shapes, in_bytes = interface.profiles[0][spec.name], spec.dtype == "uint8"
    planar = find_layout(spec.name, shapes.opt, None if in_bytes else given.layout) == "nchw"
    channels, height, width = shapes.opt[1:] if planar else (shapes.opt[3], *shapes.opt[1:3])
    multipliers, shifts = ([1.0] * channels, [0.0] * channels) if in_bytes else normalization(settings, channels)
    scale = fmean(multipliers)
    offsets = [0.0 - shift / multiplier for multiplier, shift in zip(multipliers, shifts, strict=True)]
    scaling, core = _FILTERS[str(settings.interpolation)], interface.dla_core
    keys: dict[str, object] = {
        "gie-unique-id": 1,
        "model-engine-file": _text(_relative(interface.path, path)),
        **({"custom-lib-path": _text(library)} if library else {}),
        **({} if core is None else {"enable-dla": 1, "use-dla-core": core}),
        "network-mode": 1 if "INT8" in precision else 2 if "FP16" in precision else 0,
        "batch-size": min(shapes.max[0], MAX_BATCH) if interface.independence.proven else 1,
        "infer-dims": f"{channels};{height};{width}",
        "network-input-order": int(not planar),
        "model-color-format": 2 if channels == 1 else int(bool(settings.bgr)),
        "net-scale-factor": f"{scale:.10g}",
        "offsets": ";".join(f"{offset:.10g}" for offset in offsets),
        "maintain-aspect-ratio": int(settings.resize == "letterbox"),
        "symmetric-padding": int(settings.pad_position == "center"),
        "scaling-filter": scaling,
        **({"scaling-compute-hw": _ON_THE_GPU} if scaling > _FILTERS["bilinear"] else {}),
        **({} if spec.dtype == "float32" else {"input-tensor-from-meta": 1}),
        "output-blob-names": ";".join(_text(each.name).replace(";", "\\;") for each in interface.outputs),
        "output-tensor-meta": 1,
    }
    parsing, listed = _parsing(interface, library, [" ".join(name.replace(";", ",").split()) or "?" for name in names])
    keys |= parsing | ({"labelfile-path": _text(labels)} if listed else {})
    differences = [
        *_of_values(spec, multipliers, offsets, scale),
        *_of_geometry(settings),
        *_of_the_engine(interface),
        *[_why_unparsed(interface, library)] * (keys["network-type"] == 100 and bool(interface.ends.back)),
        *["No preprocessing was named at the build, so this is the default, yolo's."] * is_default(given),
    ]
    lines = [*(f"# {ascii(line)[1:-1]}" for line in differences), "[property]", *(f"{key}={keys[key]}" for key in keys)]
    if keys["network-type"] == 0 and interface.ends.back:
        lines += ["", "[class-attrs-all]", f"pre-cluster-threshold={interface.ends.back.confidence or 0:g}"]
    return "\n".join(lines) + "\n", listed, differences


def _parsing(interface: Interface, library: str | None, names: Sequence[str]) -> tuple[dict[str, object], str]:
    """Return the keys by which nvinfer reads the outputs, and the label file. Type 100 only attaches them."""
    back, outputs = interface.ends.back, interface.outputs
    if back and tuple(spec.name for spec in outputs) == DETECTIONS and not library:
        keys = {"network-type": 0, "parse-bbox-func-name": _PARSER[0], "custom-lib-path": _PARSER[1]}
        classes = back.classes or len(names) or _MOST_CLASSES
        listed = "".join(f"{name}\n" for name in names or range(classes))
        return keys | {"num-detected-classes": classes, "cluster-mode": 4}, listed  # 4 is none, as NMS is done
    if interface.class_scores(len(names)) and [spec.dtype for spec in outputs] == ["float32"]:
        return {"network-type": 1, "classifier-threshold": 0}, ";".join(names) + "\n"
    return {"network-type": 100}, ""


def _why_unparsed(interface: Interface, library: str | None) -> str:
    outputs = listing(spec.name for spec in interface.outputs)
    reason = "it loads one library, the plugin's" if library else f"none of DeepStream's parsers reads {outputs}"
    return f"nvinfer only attaches the outputs to each frame, since {reason}."


def _of_values(spec: TensorSpec, multipliers: Sequence[float], offsets: Sequence[float], scale: float) -> Iterator[str]:
    if spec.dtype != "float32":
        yield (
            f"nvinfer's own preprocessing writes only float32, and the input is {spec.dtype}. So it is set to take "
            "that tensor from a Gst-nvdspreprocess before it, which you must configure. Or serve the engine through "
            "Gst-nvinferserver, with --triton. nvinfer needs neither without --frame, --input-type and --io-type."
        )
    if len(set(multipliers)) > 1:
        pairs = zip(multipliers, offsets, strict=True)
        error = max(abs(scale - multiplier) * max(abs(offset), abs(255 - offset)) for multiplier, offset in pairs)
        yield (
            "nvinfer has one scale, and cannot express a deviation for each channel. With the mean of the scales, a "
            f"value is off by at most {error:.3g}, or {error / scale:.2g} of 255 grey levels. Building with "
            "--input-type uint8 puts the exact normalisation into the engine, for Gst-nvinferserver or "
            "Gst-nvdspreprocess."
        )


def _of_geometry(settings: Preprocess) -> Iterator[str]:
    if settings.resize == "crop" or (settings.crop_fraction or 1) < 1:
        yield (
            "nvinfer cannot crop the centre, so it stretches the whole picture. "
            "`trtkit evaluate --resize stretch` measures what that costs."
        )
    if settings.pad_value:
        yield (
            f"nvinfer pads with black, and the engine was built with {settings.pad_value}. "
            "`trtkit evaluate --pad-value 0` measures what that costs."
        )


def _of_the_engine(interface: Interface) -> Iterator[str]:
    [shapes] = interface.profiles[0].values()
    if len(interface.profiles) > 1:
        yield "nvinfer uses only the engine's first profile."
    if shapes.max[0] > 1 and not interface.independence.proven:
        yield f"nvinfer is set to take one frame at a time, since {interface.independence.reason}."


def _relative(path: PathLike, config: PathLike) -> str:
    """Return a path as nvinfer reads it, relative to its configuration, so that the two can move together."""
    return Path(os.path.relpath(Path(path).resolve(), Path(config).resolve().parent)).as_posix()


def _text(value: str) -> str:
    """Escape a value for GLib's key files."""
    escaped = value.translate(_ESCAPES)
    return "\\s" + escaped[1:] if escaped.startswith(" ") else escaped
