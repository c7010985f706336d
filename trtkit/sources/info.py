"""Filling in, from a model's `ModelInfo`, what the user has not given. It imports nothing slow."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trtkit.core.ends import Ends, ends_in
from trtkit.core.errors import InputError
from trtkit.core.model_info import ModelInfo
from trtkit.core.record import Record, read_record
from trtkit.core.shapes import Shapes
from trtkit.sources.info_files import read_info
from trtkit.sources.outline import read_outline
from trtkit.spec.build import BuildSpec, built_with
from trtkit.spec.data import (
    Data,
    FoundImages,
    ImageFolder,
    Preprocess,
    RandomData,
    SyntheticData,
    TextFile,
    is_default,
    lacks_preprocessing,
)

log = logging.getLogger(__name__)


def informed(spec: BuildSpec) -> BuildSpec:
    """Return the spec with the preprocessing, tokenizer, shapes and task that the model's files give and it lacks."""
    if spec.info is not None:
        return spec
    info = _announced(read_info(spec.model))
    if spec.front_option and not isinstance(spec.data, ImageFolder):
        _require_usable(info)
    if info.shapes and not spec.shapes:
        log.info("The shapes are %s, by %s. Use --shape for others.", " ".join(info.shapes), info.sources["shapes"])
    data, validation = with_info(spec.data, info), with_info(spec.validation, info)
    task = replace(spec.task, _info=info)
    return replace(spec, data=data, validation=validation, shapes=spec.shapes or info.shapes, task=task, info=info)


def informed_run(paths: Sequence[Path], data: Data, shapes: Shapes) -> tuple[Data, Shapes, ModelInfo]:
    """Return the data and shapes for running models or engines. An engine's record goes before any model's files."""
    if record := next(filter(None, map(read_record, paths)), None):
        return _as_built(data, record), shapes, _decoded(record.info or ModelInfo(), record.ends)
    infos = [read_info(path) for path in paths]
    info = _announced(max(infos, key=lambda each: (len(each.sources), bool(each.unusable))))
    # Texts and arrays have sizes of their own.
    open_size = info.shapes and not shapes and isinstance(data, ImageFolder | RandomData | None)
    outlines = list(map(read_outline, paths))
    if open_size and len({each.inputs for each in outlines}) == 1:
        shapes = info.shapes
    return with_info(data, info), shapes, _decoded(info, max((ends_in(each.metadata) for each in outlines), key=bool))


def _decoded(info: ModelInfo, ends: Ends) -> ModelInfo:
    """Return the info with the task of a back end."""
    return replace(info, task=ends.back.task) if ends.back else info


def _as_built(data: Data, record: Record) -> Data:
    """Fill in the tokenizer or the preprocessing of an engine's build."""
    info, built = record.info or ModelInfo(), built_with(record).data
    if isinstance(data, TextFile) and (tokenizer := getattr(built, "tokenizer", None)):
        return replace(data, tokenizer=data.tokenizer or tokenizer)
    if lacks_preprocessing(data):
        if isinstance(built, FoundImages):
            return FoundImages.of(data, built.conventions, built.evidence)
        if isinstance(own := getattr(built, "preprocess", None), Preprocess) and not is_default(own):
            return replace(data, preprocess=replace(own, _source="the engine's record"))
    return data if isinstance(data, ImageFolder) and not info.preprocessing else with_info(data, info)


def _announced(info: ModelInfo) -> ModelInfo:
    for sentence in info.ignored:
        log.info("%s", sentence)
    return info


def _require_usable(info: ModelInfo) -> None:
    if reason := info.unusable.get("preprocessing"):
        raise InputError(f"{reason} Correct it, or give --images with --preprocess.")


def with_info(data: Data, info: ModelInfo) -> Data:
    """Give texts the model's tokenizer, and pictures its preprocessing, as far as the user has given none."""
    data = replace(data, _most_tokens=info.max_tokens) if isinstance(data, TextFile) else data
    if isinstance(data, TextFile) and data.tokenizer is None:
        if info.tokenizer is None:
            raise InputError("Text needs --tokenizer, since the model has none with it.")
        log.info("The tokenizer is the model's %s.", info.sources["tokenizer"])
        return replace(data, tokenizer=info.tokenizer)
    if not (isinstance(data, ImageFolder | SyntheticData) and isinstance(given := data.preprocess, Preprocess)):
        return data
    if given.preset or given._source or (isinstance(data, SyntheticData) and is_default(given)):
        return data
    if not (given.resize and given.mean and given.std):
        _require_usable(info)
    if not info.preprocessing:
        return data
    stated = dict(info.preprocessing)
    if given.resize not in (None, stated["resize"]):
        stated |= {"crop_fraction": None, "crop_rounding": None}
    if given.scale is False:
        stated |= {} if stated["scale"] is False else {"mean": None, "std": None}
    elif stated["scale"] is False and (given.scale or given.mean or given.std):  # the user's are for 0-to-1 values
        stated |= {name: stated[name] and [each / 255 for each in stated[name]] for name in ("mean", "std")}
        stated["scale"] = True
    own = {name: value for name, value in vars(given).items() if value is not None}
    source = info.sources["preprocessing"] + (" and your options" if own else "")
    return replace(data, preprocess=Preprocess(**stated | own, _source=source))
