"""`--input-type uint8`: moves the normalisation of pictures from the data into the model."""

from dataclasses import replace

import onnx_ir as ir

from trtkit.core.errors import InputError
from trtkit.core.model_info import ModelInfo
from trtkit.core.shapes import show
from trtkit.data.images.folder import find_layout, normalization
from trtkit.graph.byte_input import take_bytes
from trtkit.graph.edit import input_specs
from trtkit.spec.data import Data, ImageFolder, Preprocess, RandomData, is_default, resolve


def accept_bytes(model: ir.Model, data: Data, info: ModelInfo | None = None) -> str:
    """Make the model take uint8 NHWC RGB, normalised as `data` says, or without pictures as `info` does.

    Returns the new name of the float picture.
    """
    if not (data is None or isinstance(data, ImageFolder | RandomData)):
        raise InputError("--input-type uint8 takes its normalisation from the picture options. Use it with --images.")
    stated = Preprocess(**(info and info.preprocessing) or {})
    settings = data.preprocess if isinstance(data, ImageFolder) else stated
    if not isinstance(settings, Preprocess):
        raise InputError(
            "--input-type uint8 takes its normalisation from the picture options, and not from a function."
        )
    specs = [spec for spec in input_specs(model) if data is None or spec.name not in data.feed]
    if len(specs) != 1 or len(specs[0].shape) not in (3, 4) or "float" not in specs[0].dtype:
        found = ", ".join(f"'{spec.name}' ({spec.dtype} {show(spec.shape)})" for spec in specs)
        raise InputError(f"--input-type uint8 needs a model whose one input is a float picture, not {found}.")
    (spec,) = specs
    planar = find_layout(spec.name, spec.shape, settings.layout) == "nchw"
    multiplier, offset = normalization(settings, spec.shape[-3 if planar else -1])
    return take_bytes(
        model,
        spec.name,
        multiplier=multiplier,
        offset=offset,
        channels_first=planar,
        reverse_channels=bool(settings.bgr),
    )


def as_bytes(data: Data) -> Data:
    """Return the same data for the model that `accept_bytes` made: only resized, in RGB order."""
    if not isinstance(data, ImageFolder) or not isinstance(data.preprocess, Preprocess):
        return data
    settings = data.preprocess
    if settings.preset == "yolox":  # which would put blue first again
        settings = replace(resolve(settings), preset="yolo")
    elif not is_default(settings):  # the user has chosen, though little of that is left here
        settings = replace(settings, preset=settings.preset or "yolo")
    return replace(data, preprocess=replace(settings, mean=None, std=None, bgr=None, layout="nhwc"))
