"""Choosing the samples of a build that has no data: which inputs take pictures, and under which conventions."""

import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.names import fits_any
from trtkit.core.shapes import Dims, ShapeProfile, TensorSpec, opt_shapes
from trtkit.data.batching import open_data
from trtkit.data.dataset import Batch
from trtkit.data.noise import DEFAULT_SAMPLES, given_ranges
from trtkit.data.samples import fixed_batch
from trtkit.data.synthetic.samples import NO_PICTURES, picture_layout
from trtkit.data.text.tokenizer import Tokenizer
from trtkit.evaluation.conventions import conventions_by_model
from trtkit.execution.input_values import layers_after
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, operand
from trtkit.graph.indices import index_limits
from trtkit.pipeline.preprocessing import stored_convention
from trtkit.plugins.equivalents import substitute
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import (
    Data,
    FoundSynthetic,
    ImageFolder,
    Layout,
    Preprocess,
    RandomData,
    SyntheticData,
    TextFile,
    as_options,
    is_default,
)

log = logging.getLogger(__name__)

_PICTURE = re.compile("image|img|pixel|picture|photo|frame|gr[ae]y|rgb|bgr", re.IGNORECASE)
_NO_PICTURE = re.compile("mel|spec|audio|fbank|stft|mfcc|latent|noise|feat|embed|point|flow|depth|state", re.IGNORECASE)
_STANDARD_GREY = Preprocess("imagenet", mean=(0.449,), std=(0.226,))  # the means of ImageNet's three channels


def source_of_samples(spec: BuildSpec, workload: Workload) -> Data:
    """Return the user's data, or else synthetic samples that suit the model.

    Plain noise stays where it is asked for, for a timing run, and where no range or check depends on it.
    """
    given, precision = workload.source, spec.precision
    if not (given is None or isinstance(given, RandomData)):
        return given
    stored = spec.plan or (precision.calib_cache and Path(precision.calib_cache).exists())
    unreduced = precision.label == "FP32" and precision.io_type == "model" and not workload.half_nodes
    noise_only = type(given) is RandomData and not given.ranges
    timed = precision.calibrator == "native" or (noise_only and {*precision.quantized} - {"int4"})
    if stored or timed or (unreduced and not spec.check.gated and spec.check.check_on != "engine"):
        return RandomData(given.samples, given.seed, given.ranges, given.feed) if timed and given else given
    data = FoundSynthetic(**vars(given or SyntheticData()))
    if not noise_only:
        data = replace(data, tokenizer=data.tokenizer or _tokenizer(spec, workload))
    if front := workload.ends.front:
        data = replace(data, pictures={front.input: "nhwc"})
    elif not noise_only:
        stated = workload.found.conventions if workload.found else _stated(spec)
        data = _with_pictures(data, workload.runnable(workload.model), workload.profiles[0], stated)
    if not front and _gives_nan(workload, data) and not _gives_nan(workload, replace(data, positive=True)):
        data = replace(data, positive=True)
    if data.others and data.evidence and precision.quantized:
        log.info("Nothing says how pictures are prepared. For tighter ranges, give %s.", _choices(data))
    # As many samples calibrate, select and test. A check takes each once under every convention.
    parts, each = (3, DEFAULT_SAMPLES) if precision.quantized else (1, DEFAULT_SAMPLES / len(data.conventions))
    step = fixed_batch(input_specs(workload.model)) or 1
    return replace(data, samples=data.samples or parts * math.ceil(each / step) * step)


def for_front_end(spec: BuildSpec, model: ir.Model, profile: ShapeProfile, data: Data) -> Data:
    """Return the data with the one convention that a front end builds in, if there are no pictures to tell it."""
    untold = data is None or (isinstance(data, SyntheticData) and is_default(data.preprocess))
    if not spec.front_option or isinstance(data, ImageFolder) or (isinstance(data, RandomData) and not untold):
        return data
    found = FoundSynthetic(**vars(data if isinstance(data, SyntheticData) else SyntheticData()))
    if stated := (untold and stored_convention(spec)) or _stated(spec):
        return replace(found, preprocess=stated[0]) if untold else data
    found = _with_pictures(found, substitute(model, spec.options.plugins), profile, ()) if untold else found
    if found.others or not found.evidence:
        raise InputError(
            f"{spec.front_option} builds the preprocessing in, and nothing says which this model takes. With --images "
            f"or with no data, give its picture options, such as {_choices(found)}."
        )
    return found


def _gives_nan(workload: Workload, data: FoundSynthetic) -> bool:
    """Return whether noise of unknown scale makes an output NaN, as negative numbers do under a logarithm."""
    model = workload.model
    if not any(node.op_type in ("Log", "Pow", "Sqrt") for node in model.graph.all_nodes()):
        return False
    with suppress(TrtkitError):
        if (samples := open_data(data, input_specs(model), workload.profiles[0], model)).unscaled:
            outputs = workload.runner(model, workload.checked).run(next(samples.batches(1)).feed)
            return any(np.isnan(array).any() for array in outputs.values())
    return False


def _choices(data: FoundSynthetic) -> str:
    return "; or ".join(map(as_options, data.conventions)) if data.evidence else "--preprocess imagenet"


def _tokenizer(spec: BuildSpec, workload: Workload) -> str | None:
    """Return the tokenizer of the validation texts or of the model's files, if there is one and it loads."""
    own = spec.validation.tokenizer if isinstance(spec.validation, TextFile) else spec.info and spec.info.tokenizer
    if own and "input_ids" in index_limits(workload.model):
        with suppress(InputError, UnsupportedError):
            Tokenizer(own)
            return str(own)
    return None


def _with_pictures(
    data: FoundSynthetic, model: ir.Model, profile: ShapeProfile, stated: Sequence[Preprocess]
) -> FoundSynthetic:
    """Add the inputs that take pictures, with the user's preprocessing, the `stated` one, or else what is found."""
    inputs, shapes = input_specs(model), opt_shapes(profile)
    told, free = not is_default(data.preprocess), [each for each in inputs if not fits_any(each.name, data.feed)]
    ranges = given_ranges(data, [each.name for each in free])
    layout = data.preprocess.layout or (stated[0].layout if stated else None)
    layouts: dict[str, Layout] = {}
    for each in free:
        found = picture_layout(each, shapes[each.name], layout)
        if found and _takes_pictures(model, each, told or bool(stated)):
            layouts[each.name] = found
    # Bytes and a range say what the values are. One channel beside a colour picture is a depth or a mask.
    unknown = [each.name for each in free if each.name in layouts.keys() - ranges and each.dtype != "uint8"]
    colour = [name for name in unknown if _channels(shapes[name], layouts[name]) == 3]
    bounded = {name: each for name, each in layouts.items() if name not in unknown}
    if told and not layouts:
        raise InputError(NO_PICTURES)
    data = replace(data, pictures=bounded | {name: layouts[name] for name in colour or unknown})
    if told or not unknown:
        return data
    if stated:
        return replace(data, preprocess=stated[0], others=tuple(stated[1:]))

    def first(convention: Preprocess) -> Batch:
        return next(open_data(replace(data, preprocess=convention), inputs, shapes, model).batches(1))

    evidence = conventions_by_model(model, colour or unknown, first, layout)
    # One channel may as well be a spectrogram or a scan, with values of any size.
    if evidence is None or not (colour or evidence.certain or all(map(_PICTURE.search, unknown))):
        return replace(data, pictures=bounded)
    left = [replace(each, layout=layout) for each in evidence.conventions]
    if not colour and any(each.std for each in left):
        left.append(_STANDARD_GREY)
    return replace(data, preprocess=left[0], others=tuple(left[1:]), evidence=evidence.text, certain=evidence.certain)


def _stated(spec: BuildSpec) -> tuple[Preprocess, ...]:
    """Return the preprocessing of the validation pictures or of the model's files, if either has one."""
    own = spec.validation.preprocess if isinstance(spec.validation, ImageFolder) else None
    if isinstance(own, Preprocess) and not is_default(own):
        return (own,)
    if spec.info and spec.info.preprocessing:
        return (Preprocess(**spec.info.preprocessing, _source=spec.info.sources["preprocessing"]),)
    return ()


def _takes_pictures(model: ir.Model, spec: TensorSpec, stated: bool) -> bool:
    """Return whether an input of a picture's shape is one, by its name or by a convolution over two axes."""
    if stated or spec.dtype == "uint8" or _PICTURE.search(spec.name):
        return stated or not _NO_PICTURE.search(spec.name)
    weights = (operand(node, 1) for node in layers_after(model, [spec.name]) if node.op_type == "Conv")
    planar = any(each is not None and each.shape is not None and len(each.shape) == 4 for each in weights)
    return planar and not _NO_PICTURE.search(spec.name)


def _channels(shape: Dims, layout: Layout) -> int:
    return shape[-3 if layout == "nchw" else -1]
