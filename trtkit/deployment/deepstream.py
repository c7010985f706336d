"""The configuration of DeepStream's Gst-nvinfer for an engine, with the preprocessing that it was built with.

nvinfer gives a network `net-scale-factor * (pixel - offsets[channel])`. Its keys, and what it cannot do, were read in
nvdsinfer_context_impl.cpp and gst-nvinfer of github.com/NVIDIA/DeepStream.
"""

from collections.abc import Iterator, Sequence
from statistics import fmean

from trtkit.core.errors import InputError
from trtkit.core.shapes import TensorSpec, show
from trtkit.data.images import find_layout, normalization
from trtkit.data.sources import Preprocess, is_default, resolve
from trtkit.deployment.interface import Interface

# NvBufSurfTransform_Inter. The last three have these meanings on the GPU, and others on a Jetson's VIC.
_FILTERS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "area": 3, "lanczos": 4}
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\t": "\\t"})


def nvinfer_config(engine: str, interface: Interface, given: Preprocess, precision: str) -> tuple[str, list[str]]:
    """The file's text, and each way in which nvinfer's input will differ from trtkit's."""
    spec, settings = interface.inputs[0], resolve(given)
    if len(spec.shape) != 4:
        raise InputError(
            f"nvinfer needs a batch of pictures as the first input, and '{spec.name}' is {show(spec.shape)}."
        )
    shapes, in_bytes = interface.profiles[0][spec.name], spec.dtype == "uint8"
    planar = find_layout(spec.name, shapes.opt, None if in_bytes else given.layout) == "nchw"
    channels, height, width = shapes.opt[1:] if planar else (shapes.opt[3], *shapes.opt[1:3])
    multipliers, shifts = ([1.0] * channels, [0.0] * channels) if in_bytes else normalization(settings, channels)
    scale = fmean(multipliers)
    offsets = [0.0 - shift / multiplier for multiplier, shift in zip(multipliers, shifts, strict=True)]
    keys = {
        "gie-unique-id": 1,
        "model-engine-file": _text(engine),
        "network-mode": 1 if "INT8" in precision else 2 if "FP16" in precision else 0,
        "batch-size": shapes.max[0],
        "infer-dims": f"{channels};{height};{width}",
        "network-input-order": int(not planar),
        "model-color-format": 2 if channels == 1 else int(settings.bgr),
        "net-scale-factor": f"{scale:.10g}",
        "offsets": ";".join(f"{offset:.10g}" for offset in offsets),
        "maintain-aspect-ratio": int(settings.resize == "letterbox"),
        "symmetric-padding": int(settings.pad_position == "center"),
        "scaling-filter": _FILTERS[str(settings.interpolation)],
        **({} if spec.dtype == "float32" else {"input-tensor-from-meta": 1}),
        "output-blob-names": ";".join(_text(each.name).replace(";", "\\;") for each in interface.outputs),
        # No parser is assumed: the outputs are attached to each frame as they are.
        "network-type": 100,
        "output-tensor-meta": 1,
    }
    differences = [
        *_of_values(spec, multipliers, offsets, scale),
        *_of_geometry(settings),
        *_of_the_engine(interface),
        *["No preprocessing was named at the build, so this is the default, yolo's."] * is_default(given),
    ]
    lines = [*(f"# {ascii(line)[1:-1]}" for line in differences), "[property]", *(f"{key}={keys[key]}" for key in keys)]
    return "\n".join(lines) + "\n", differences


def _of_values(spec: TensorSpec, multipliers: Sequence[float], offsets: Sequence[float], scale: float) -> Iterator[str]:
    if spec.dtype != "float32":
        yield (
            f"nvinfer's own preprocessing writes only float32, and the input is {spec.dtype}. So it is set to take "
            "that tensor from a Gst-nvdspreprocess before it, which you must configure. Or serve the engine through "
            "Gst-nvinferserver, with --triton."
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
    if settings.resize == "crop":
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
    if len(interface.inputs) > 1:
        yield "nvinfer fills only the first input. The others need NvDsInferInitializeInputLayers in a custom-lib-path."
    if len(interface.profiles) > 1:
        yield "nvinfer uses only the engine's first profile."
    if interface.unbatched and any(-1 in spec.shape for spec in interface.outputs):
        yield f"nvinfer divides each output among the frames of a batch, but {interface.unbatched}."


def _text(value: str) -> str:
    """As a value in GLib's key files."""
    escaped = value.translate(_ESCAPES)
    return "\\s" + escaped[1:] if escaped.startswith(" ") else escaped
