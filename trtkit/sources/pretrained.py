"""Exporting the folder of a transformers, sentence-transformers or timm model, with no code or pickle from it."""

import importlib
import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from trtkit.core import files
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.serialization import read_json
from trtkit.sources.sentences import SentenceEmbedder
from trtkit.sources.store import GRAPH
from trtkit.sources.torch_export import Axes, Call, Feed, export_module

_BATCHES = (2, 1, 3)  # the first is traced, where a size of 1 would be taken for fixed. All are checked
_LENGTHS = (12, 1, 20)
_WAVE_LENGTHS = (8000, 1600, 12345)
_SAFE = (".safetensors", ".safetensors.index.json")
# A model with a head also returns its body's states, and a detector its earlier stages. Nobody deploys it for those.
_BESIDE_A_HEAD = re.compile(r"_states?$|^(intermediate|enc|init|initial|auxiliary)_")
_BY_HAND = "Export it with Optimum, and give the ONNX file."


def export_pretrained(folder: Path, target: Path, source: str) -> None:
    """Write the model in `folder` into `target` as ONNX. The batch is dynamic, as is the length of text or sound."""
    config = read_json(folder / "config.json")
    try:
        if "architecture" in config and "model_type" not in config:
            _export_timm(folder, config, target, source)
        else:
            _export_transformers(folder, config, target, source)
    except SafetensorError as error:
        raise InputError(f"The weights of {source} are damaged: {error}. Download them again.") from error


def _library(name: str, source: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise UnsupportedError(f"Exporting {source} needs {name}. Run `pip install 'trtkit[hub]'`.") from error


def _export_timm(folder: Path, config: Mapping[str, Any], target: Path, source: str) -> None:
    # The weights are loaded here, since timm would turn to a pickle or to an address in the configuration.
    model = _library("timm", source).create_model(f"local-dir:{folder.absolute()}", pretrained=False)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    output = "logits" if model.num_classes else "embedding"
    feeds, axes = _pictures(tuple(model.pretrained_cfg["input_size"]))
    export_module(model, feeds, axes, lambda inner, feed: {output: inner(*feed.values())}, target / GRAPH, source)
    # timm keeps ImageNet's names itself, and a model's tag says that it was trained on them.
    data, tag = _library("timm.data", source), model.pretrained_cfg.get("tag") or ""
    if "label_names" not in config and re.search(r"in\d+k", tag) and (subset := data.infer_imagenet_subset(model)):
        names = data.ImageNetInfo(subset).label_descriptions()
        files.write(target / "config.json", json.dumps({**config, "label_names": names}))


def _export_transformers(folder: Path, config: Mapping[str, Any], target: Path, source: str) -> None:
    library = _library("transformers", source)
    verbosity, bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        model, missing = _load(library, folder, config, source)
        takes = inspect.signature(model.forward).parameters
        kinds = [name for name in ("input_ids", "pixel_values") if name in takes]
        kinds += ["input_values"] * hasattr(model.config, "conv_stride")  # other models give that name to a spectrogram
        if kinds != [model.main_input_name] or "decoder_input_ids" in takes:
            raise InputError(
                f"{source} is a {type(model).__name__}, which is no model of one text, picture or waveform. {_BY_HAND}"
            )
        if kinds == ["pixel_values"]:
            feeds, axes = _pictures((getattr(model.config, "num_channels", 3), *_size(folder, model.config, source)))
        elif kinds == ["input_values"]:
            feeds, axes = _waveforms()
        else:
            typed = "token_type_ids" in takes and getattr(model.config, "type_vocab_size", 0) > 1
            feeds, axes = _texts(model.config.vocab_size, "attention_mask" in takes, typed)
            _write_tokenizer(library, folder, target)
        fixed = {"use_cache": False} if "use_cache" in takes else {}
        if embedder := SentenceEmbedder.of(folder, source):
            model.sentence = embedder

        def call(inner: Any, feed: dict[str, Any]) -> Any:
            # A sentence model pools the body's states, whatever head its configuration still names.
            result = (inner.base_model if embedder else inner)(**feed, **fixed, return_dict=True)
            if embedder:
                return {"sentence_embedding": inner.sentence(result.last_hidden_state, feed["attention_mask"])}
            heads = {name: value for name, value in result.items() if not _BESIDE_A_HEAD.search(name)}
            return heads if "logits" in result else dict(result)

        if missing and _reads(missing, model, call, feeds[0]):
            raise InputError(f"{source} has no weights for {missing[0]}, which would be random. Save the model again.")
        export_module(model, feeds, axes, call, target / GRAPH, source)
    finally:
        library.logging.set_verbosity(verbosity)
        if bars:
            library.logging.enable_progress_bar()


def _reads(weights: Sequence[str], model: Any, call: Call, feed: Feed) -> bool:
    """Return whether an output depends on these weights, which become NaN. Some serve only in training."""
    state = model.state_dict()
    with torch.no_grad():
        for name in weights:
            if state[name].is_floating_point():
                state[name].fill_(np.nan)
        outputs = call(model, {name: torch.tensor(array) for name, array in feed.items()})
    return any(torch.is_tensor(each) and each.isnan().any() for each in outputs.values())


def _load(library: Any, folder: Path, config: Mapping[str, Any], source: str) -> tuple[Any, list[str]]:
    """Return the model, and the weights that its files lack."""
    name = next(iter(config.get("architectures") or ()), "AutoModel")
    kind = getattr(library, name, None)
    known = isinstance(kind, type) and (name == "AutoModel" or issubclass(kind, library.PreTrainedModel))
    # A model with code of its own may borrow the name of a class that computes something else.
    if any(key.startswith("AutoModel") for key in config.get("auto_map", ())) and not (
        known and getattr(getattr(kind, "config_class", None), "model_type", None) == config.get("model_type")
    ):
        raise InputError(
            f"{source} needs code from its own repository, which trtkit never runs. If you trust it, load the model "
            "yourself and pass the module to trtkit.build."
        )
    if not known:
        raise InputError(f"{source} is a {name}, which transformers {library.__version__} lacks. {_BY_HAND}")
    if config.get("quantization_config"):
        raise InputError(f"{source} is already quantized, for another runtime. Give the float model.")
    if not str(config.get("transformers_weights", _SAFE[0])).endswith(_SAFE):
        raise InputError(f"{source} names weights that are not safetensors. trtkit never opens a pickle.")
    # Eager attention also keeps the configuration from naming a kernel to download.
    model, found = getattr(library, name).from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, local_files_only=True, attn_implementation="eager",
        output_loading_info=True,
    )  # fmt: skip
    missing = sorted(found["missing_keys"])
    if missing and all(key.startswith("pooler.") for key in missing):
        model.pooler, missing = None, []  # as an encoder that was saved without one
    return model.float(), missing


def _size(folder: Path, config: Any, source: str) -> tuple[int, int]:
    """Return the height and width that the model's processor gives."""
    file = folder / "preprocessor_config.json"
    processor = read_json(file) if file.is_file() else {}
    crop = processor.get("crop_size") if processor.get("do_center_crop", True) else None
    size = crop or processor.get("size") or getattr(config, "image_size", None)
    if isinstance(size, Mapping):
        size = (size["height"], size["width"]) if "height" in size else size.get("shortest_edge")
    if not size:
        raise InputError(f"No file of {source} gives the size of its pictures. {_BY_HAND}")
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _pictures(shape: tuple[int, ...]) -> tuple[list[Feed], Axes]:
    random = np.random.default_rng(0)
    feeds: list[Feed] = [{"pixel_values": random.standard_normal((rows, *shape), np.float32)} for rows in _BATCHES[:2]]
    return feeds, {"pixel_values": {0: "batch"}}


def _waveforms() -> tuple[list[Feed], Axes]:
    random, shapes = np.random.default_rng(0), zip(_BATCHES, _WAVE_LENGTHS, strict=True)
    feeds: list[Feed] = [{"input_values": random.standard_normal(shape, np.float32)} for shape in shapes]
    return feeds, {"input_values": {0: "batch", 1: "samples"}}


def _texts(words: int, masked: bool, typed: bool) -> tuple[list[Feed], Axes]:
    random = np.random.default_rng(0)
    feeds: list[Feed] = []
    for shape in zip(_BATCHES, _LENGTHS, strict=True):
        feed = {"input_ids": random.integers(words, size=shape)}
        if masked:  # each row has more padding than the one before
            lengths = shape[1] - 2 * np.arange(shape[0])
            feed["attention_mask"] = (np.arange(shape[1]) < lengths[:, None]).astype(np.int64)
        if typed:
            feed["token_type_ids"] = random.integers(2, size=shape)
        feeds.append(feed)
    return feeds, {name: {0: "batch", 1: "sequence"} for name in feeds[0]}


def _write_tokenizer(library: Any, folder: Path, target: Path) -> None:
    """Write a tokenizer.json for a model that has only an older tokenizer's files."""
    older = any((folder / name).is_file() for name in ("vocab.txt", "vocab.json")) or any(folder.glob("*.model"))
    if older and not (folder / "tokenizer.json").is_file():
        with suppress(ValueError, TypeError, AttributeError, ImportError, OSError):  # --tokenizer can still give one
            tokenizer = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
            tokenizer.backend_tokenizer.save(str(target / "tokenizer.json"))
