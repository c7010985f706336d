"""Reading a `ModelInfo` from Ultralytics' metadata, or the files of transformers, sentence-transformers and timm."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.model_info import ModelInfo
from trtkit.core.serialization import plain
from trtkit.core.shapes import ShapeRange, show
from trtkit.runtime.inference.header import MAX_PREFIX, split_header
from trtkit.sources.info_pictures import from_timm, from_transformers
from trtkit.sources.outline import Outline, read_outline
from trtkit.spec.data import TOKENIZER_FILES, Preprocess

# The default profile for text. Sentences and short passages fit the first, and BERT and its like end at the second.
USUAL_TOKENS, MOST_TOKENS = 128, 512
SECONDS = 0.1, 5, 30  # the default profile for a waveform: a syllable, a sentence, and a piece of a long recording

Names = PathLike | Sequence[str] | None

_CONFIG, _PROCESSOR, _YAML = "config.json", "preprocessor_config.json", "metadata.yaml"
_ULTRALYTICS = {"classify": "classify", "detect": "detect", "segment": "instances", "pose": "pose", "obb": "rotated"}
_HEADS = {
    "For(Image|Sequence|Audio)Classification": "classify",
    "For(TokenClassification|CTC)": "sequence",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
}
# These number their positions from 2, so the table has two more rows than a text may have tokens.
_POSITIONS_FROM_TWO = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer", "data2vec-text", "esm")
_WIDTHS = ("hidden_sizes", "num_features", "hidden_size", "d_model", "dim", "n_embd")
_MALFORMED = (InputError, KeyError, TypeError, ValueError, AttributeError, ArithmeticError, IndexError, RecursionError)


def read_info(model: Path) -> ModelInfo:
    """Return what an ONNX file's metadata says, or else the files beside it or above its folder `onnx`."""
    outline = read_outline(model)
    reader = _Reader(model, outline)
    if not outline.inputs:
        with suppress(InputError):  # which loading the file explains
            is_engine = sniff.kind(model) == "engine"
            if is_engine and (header := split_header(files.read_bytes(model, MAX_PREFIX), "")[0].metadata):
                reader.ultralytics(header, "the engine's metadata")
        return reader.info
    if outline.picture and outline.metadata.get("task") in _ULTRALYTICS and "names" in outline.metadata:
        reader.ultralytics(outline.metadata, "the model's metadata")
    elif outline.picture and (path := reader.find(_YAML)) and not reader.find(_CONFIG):
        reader.ultralytics(None, path)
    if not reader.info.task:
        reader.folder()
    reader.default_shapes()
    return reader.info


def read_names(given: Names) -> tuple[str, ...]:
    """Return the classes' names: those given, or those in a file with one on each line, or in Ultralytics' YAML."""
    if not isinstance(given, str | os.PathLike):
        return tuple(map(str, given or ()))
    text = files.read_text(given)
    with suppress(*_MALFORMED):
        if Path(given).suffix.lower() not in (".yaml", ".yml", ".json"):
            names = tuple(line.strip() for line in text.splitlines() if line.strip())
        else:
            names = _names(stated["names"] if "names" in (stated := _parse_yaml(text)) else stated)
        if names:
            return names
    raise InputError(f"{given} names no classes. Give a name on each line, or Ultralytics' YAML with `names`.")


class _Reader:
    """Gathers `info`. Files that the graph contradicts are another model's, and give nothing."""

    def __init__(self, model: Path, outline: Outline) -> None:
        self.info, self._outline = ModelInfo(), outline
        in_onnx = Path(os.path.abspath(model)).parent.name.lower() == "onnx"  # noqa: PTH100, links must not be followed
        self._folders = [model.parent, *[Path(os.path.normpath(model.parent / os.pardir))] * in_onnx]

    def find(self, name: str) -> Path | None:
        return next(filter(os.path.isfile, (folder / name for folder in self._folders)), None)

    def _set(self, source: object, **values: Any) -> None:
        values = {name: value for name, value in values.items() if value}
        if isinstance(source, Path):
            source = Path(os.path.relpath(source, self._folders[0])).as_posix()
        self.info = replace(self.info, **values, sources=self.info.sources | dict.fromkeys(values, str(source)))

    def _ignore(self, sentence: str) -> None:
        self.info = replace(self.info, ignored=(*self.info.ignored, sentence))

    @contextmanager
    def _reading(self, source: object, *needed_for: str) -> Iterator[None]:
        """Note a file that cannot be used. That is an error only once a field that it is `needed_for` is used."""
        try:
            yield
        except _MALFORMED as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            self._ignore(sentence := f"{source} cannot be used: {reason}.")
            self.info = replace(self.info, unusable=self.info.unusable | dict.fromkeys(needed_for, sentence))

    def _json(self, name: str) -> dict[str, Any]:
        if not (path := self.find(name)):
            return {}
        needed_for = ["preprocessing"] * (name == _PROCESSOR)
        with self._reading(path, *needed_for):
            text = files.read_text(path)
            needed_for += ["preprocessing"] * ("pretrained_cfg" in text) + ["class_names"] * ("id2label" in text)
            with self._reading(path, *needed_for):
                try:
                    content = json.loads(text)
                except ValueError as error:
                    raise ValueError(f"it is not valid JSON ({error})") from error
                if not isinstance(content, dict):
                    raise ValueError("it holds no JSON object")
                return content
        return {}

    def ultralytics(self, metadata: Mapping[str, Any] | None, source: str | Path) -> None:
        """Read the model's own metadata, whose values are Python's text, or with None the YAML file `source`."""
        with self._reading(source):
            stated = metadata or _parse_yaml(files.read_text(source))
            if not isinstance(stated, Mapping) or str(stated.get("task")) not in _ULTRALYTICS:
                return
            names, size = (_literal(stated.get(key)) for key in ("names", "imgsz"))
            size = size and tuple(map(int, size if isinstance(size, list | tuple) else (size, size)))
            if not metadata and size and not self._takes(size):
                self._ignore(f"{source} is taken for another model's: its pictures are {show(size)}.")
                return
            settings = Preprocess(resize="letterbox")
            if stated["task"] == "classify":
                settings = Preprocess(resize="crop", crop_fraction=1, crop_rounding="even")
            elif "rtdetr" in re.sub(r"\W", "", str(stated.get("description", "")).lower()):
                settings = Preprocess(resize="stretch")
            task = _ULTRALYTICS[stated["task"]]
            self._set(source, preprocessing=plain(settings), picture_size=size, task=task, class_names=_names(names))

    def folder(self) -> None:
        config, path, outline = self._json(_CONFIG), self.find(_CONFIG), self._outline
        if "architecture" in config and "input_size" in config:  # as timm once wrote it
            config = {"pretrained_cfg": config, **config}
        if not config.keys() & {"model_type", "architectures", "id2label", "pretrained_cfg"}:
            config = {}
        confirmed = False
        with self._reading(path):
            width = next((config[key] for key in _WIDTHS if config.get(key)), None)
            width = width and int(width[-1] if isinstance(width, list) else width)
            confirmed = width in outline.weight_sizes
            if reason := self._contradiction(config, width, confirmed):
                self._ignore(f"{path} and the files with it are taken for another model's: {reason}.")
                return
            if self._has_classes(_class_count(config)):
                self._set(path, task=_task(config), class_names=_names(_stated_names(config)))
        if outline.picture:
            self._pictures(config, confirmed)
        if outline.takes_text:
            self._text(config)

    def _contradiction(self, config: Mapping[str, Any], width: int | None, confirmed: bool) -> str | None:
        outline, tokens, count = self._outline, int(config.get("vocab_size") or 0), _class_count(config)
        if config.keys() & {"pretrained_cfg", "image_size", "num_channels"} and not (outline.picture or tokens):
            return "this one takes no pictures"
        if outline.weight_sizes and width and not confirmed:
            return f"no weight here has its width of {width}"
        if outline.weight_sizes and tokens and outline.takes_text and tokens not in outline.weight_sizes:
            return f"no weight here has its {tokens} tokens"
        # A backbone that was exported without its head is still the same model.
        if not (confirmed or self._has_classes(count)):
            return f"no output here has its {count} classes"
        return None

    def _has_classes(self, count: int) -> bool:
        """Return whether an output can hold that many classes, or one more for the background."""
        shapes = [each.shape for each in self._outline.outputs]
        sizes = {size for shape in shapes for size in (shape[1:2] + shape[-1:] if shape else (-1,))}
        open_ended = any(not shape or (shape[-1] < 0 and len(shape) < 4) for shape in shapes)
        return not count or open_ended or bool(sizes & {count, count + 1})

    def _takes(self, size: tuple[int, ...]) -> bool:
        return all(own in (-1, side) for own, side in zip(self._outline.picture_size, size, strict=True))

    def _pictures(self, config: Mapping[str, Any], confirmed: bool) -> None:
        timm = config.get("pretrained_cfg")
        stated, path = timm or self._json(_PROCESSOR), self.find(_CONFIG if timm else _PROCESSOR)
        if not (timm or stated.keys() & {"size", "image_mean", "do_resize", "do_rescale", "image_processor_type"}):
            return
        with self._reading(path, "preprocessing"):
            settings, size = from_timm(timm) if timm else from_transformers(stated, config.get("model_type", ""))
            if size and not self._takes(size):
                if not (confirmed or "pixel_values" in (each.name for each in self._outline.inputs)):
                    sizes = f"its pictures are {show(size)}, and this one's {show(self._outline.picture_size)}"
                    self.info = ModelInfo(ignored=(f"{path} is taken for another model's: {sizes}.",))
                    return
                size = None  # it was exported at another size
            if self._outline.picture and self._outline.picture.takes_bytes:  # it does its own normalizing
                settings = replace(settings, mean=None, std=None, scale=True, bgr=False)
            self._set(path, preprocessing=plain(settings), picture_size=size)

    def _text(self, config: Mapping[str, Any]) -> None:
        if tokenizer := next(filter(None, map(self.find, TOKENIZER_FILES)), None):
            self._set(tokenizer, tokenizer=os.path.abspath(tokenizer))  # noqa: PTH100, a link's target has no suffix
        sentences, tokens = "sentence_bert_config.json", "tokenizer_config.json"
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        if isinstance(positions, int) and config.get("model_type") in _POSITIONS_FROM_TWO:
            positions -= 2
        limits = [
            (self._json(sentences).get("max_seq_length"), sentences),
            (self._json(tokens).get("model_max_length"), tokens),
            (positions, _CONFIG),
        ]
        # A tokenizer with no limit states 1e30.
        if known := [(limit, name) for limit, name in limits if isinstance(limit, int) and 0 < limit < 1 << 31]:
            limit, name = min(known)
            self._set(self.find(name), max_tokens=limit)
        pooling = self._json(name := "1_Pooling/config.json")
        modes = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if on is True and "_mode_" in key]
        if mode := " and ".join(modes) or pooling.get("pooling_mode"):
            self._set(self.find(name), pooling=str(mode).replace("_", " "), task="embed")

    def default_shapes(self) -> None:
        """Give the inputs a size where more than their batch is open."""
        info, shapes = self.info, []
        source: Path | str | None = None
        for port in self._outline.inputs:
            if -1 not in port.shape[1:]:
                continue
            batch = max(port.shape[0], 1)
            if info.picture_size and (axes := port.picture_axes):
                sizes = [batch, 3, 3, 3]
                sizes[axes] = info.picture_size
                shape = [own if own > 0 else size for own, size in zip(port.shape, sizes, strict=True)]
                shapes.append(f"{port.name}:{show(shape)}")
                source = info.sources["picture_size"]
            elif port.is_tokens and (source := info.sources.get("max_tokens") or info.sources.get("tokenizer")):
                most = min(info.max_tokens or MOST_TOKENS, MOST_TOKENS)
                shapes.append(f"{port.name}:{ShapeRange((batch, 1), (batch, min(USUAL_TOKENS, most)), (batch, most))}")
            elif port.name == "input_values" and len(port.shape) == 2 and (rate := self._sampling_rate()):
                shapes.append(f"{port.name}:{ShapeRange(*((batch, round(rate * each)) for each in SECONDS))}")
                source = self.find(_PROCESSOR)
        self._set(source, shapes=tuple(shapes))

    def _sampling_rate(self) -> float | None:
        rate = self._json(_PROCESSOR).get("sampling_rate")
        return rate if isinstance(rate, int | float) and 10 <= rate < 1e7 else None


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # which leaves all as text: a class may be named `no`
    except yaml.YAMLError as error:
        raise ValueError("it is not valid YAML") from error


def _literal(value: Any) -> Any:
    import ast

    try:
        return ast.literal_eval(value) if isinstance(value, str) else value
    except SyntaxError as error:
        raise ValueError(f"{value[:40]!r} is no list") from error


def _stated_names(config: Mapping[str, Any]) -> Any:
    return config.get("id2label") or config.get("label_names")


def _class_count(config: Mapping[str, Any]) -> int:
    if "pretrained_cfg" in config and "num_classes" in config:
        return int(config["num_classes"])
    names = _stated_names(config) or ()
    return max(map(int, names)) + 1 if isinstance(names, dict) else len(names)


def _names(stated: Any) -> tuple[str, ...]:
    """Return the classes' names in their order, unless they are transformers' placeholders."""
    by_number = {int(key): name for key, name in stated.items()} if isinstance(stated, dict) else None
    names = [by_number.get(index, index) for index in range(len(by_number))] if by_number else stated or ()
    return () if all(re.fullmatch(r"LABEL_\d+", str(name)) for name in names) else tuple(map(str, names))


def _task(config: Mapping[str, Any]) -> str | None:
    if "pretrained_cfg" in config:
        return "classify" if _class_count(config) > 1 else None
    architectures = " ".join(config.get("architectures") or ())
    task = next((task for head, task in _HEADS.items() if re.search(head, architectures)), None)
    if task != "classify":
        return task
    if config.get("problem_type") == "multi_label_classification":
        return "multilabel"
    return None if _class_count(config) == 1 or config.get("problem_type") == "regression" else task
