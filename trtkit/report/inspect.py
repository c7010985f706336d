"""What `inspect` found."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from trtkit.core.model_info import ModelInfo
from trtkit.core.names import listing
from trtkit.core.shapes import show
from trtkit.debugging.inspection import CacheInspection, EngineContents, EngineInspection, ModelInspection, ModelTensor
from trtkit.report.build import show_record
from trtkit.report.text import print_prose, printable, size
from trtkit.runtime.backend import describe
from trtkit.spec.data import Preprocess, resolve


def show_inspection(console: Console, info: ModelInspection | EngineInspection | CacheInspection) -> None:
    if isinstance(info, ModelInspection):
        _show_model(console, info)
    elif isinstance(info, EngineInspection):
        _show_engine(console, info)
    else:
        print_prose(console, f"{info.path}: a calibration cache, {info.header}, with {len(info.ranges):,} tensors")
        rows = ((name, f"{limit:.6g}", f"{limit / 127:.6g}") for name, limit in info.ranges.items())
        _table(console, ("Tensor", "Range", "Scale"), rows)


def _table(console: Console, titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console.print()
    console.print(table)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items()) or "none"


def _model_row(role: str, tensor: ModelTensor) -> tuple[str, ...]:
    shape = "?" if tensor.shape is None else " x ".join(map(str, tensor.shape)) or "scalar"
    return role, tensor.name, tensor.dtype or "?", shape


def _show_model(console: Console, info: ModelInspection) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in info.opsets.items())
    print_prose(console, f"{info.path}: a model{f' from {info.producer}' if info.producer else ''}, opset {opsets}")
    rows = [_model_row("input", t) for t in info.inputs] + [_model_row("output", t) for t in info.outputs]
    _table(console, ("", "Name", "Type", "Shape"), rows)
    console.print()
    print_prose(console, f"Nodes: {_counts(info.operators)}")
    print_prose(console, f"Weights: {_counts(info.weights)}")
    print_prose(console, f"Computed tensors: {_counts(info.activations)}")
    print_prose(console, f"Quantized tensors: {_counts(info.quantized)}")
    _show_model_info(console, info.info)
    if info.not_parsed:
        print_prose(console, f"TensorRT's parser was not asked: {info.not_parsed}")
    elif not info.rejected:
        print_prose(console, f"{info.parser} parses it.")
    else:
        print_prose(console, f"{info.parser} rejects:", "bold")
        for problem in info.rejected:
            print_prose(console, f"  {problem}")


def _show_model_info(console: Console, info: ModelInfo) -> None:
    facts = {
        "preprocessing": ("Preprocessing", info.preprocessing and _preprocessing(Preprocess(**info.preprocessing))),
        "picture_size": ("Picture size", info.picture_size and show(info.picture_size)),
        "tokenizer": ("Tokenizer", info.tokenizer and Path(info.tokenizer).name),
        "max_tokens": ("Most tokens", info.max_tokens),
        "pooling": ("Pooling", info.pooling),
        "shapes": ("Default shapes", " ".join(info.shapes)),
        "task": ("Task", info.task),
        "class_names": ("Classes", listing(map(repr, info.class_names), 4)),
    }
    rows = [(title, str(text), info.sources[name]) for name, (title, text) in facts.items() if name in info.sources]
    if rows:
        _table(console, ("The model's own", "Value", "From"), rows)
        console.print()
    for sentence in info.ignored:
        print_prose(console, sentence)


def _preprocessing(stated: Preprocess) -> str:
    settings = resolve(stated)
    parts = [f"{settings.resize}" + (f" (central {settings.crop_fraction:.3g})" if settings.crop_fraction else "")]
    parts += [str(settings.interpolation), "BGR" if settings.bgr else "RGB", "0 to 1" if settings.scale else "0 to 255"]
    for name, values in (("mean", stated.mean), ("std", stated.std)):
        parts += [f"{name} {','.join(f'{value:g}' for value in values)}"] if values else []
    return ", ".join(parts)


def _show_engine(console: Console, info: EngineInspection) -> None:
    header = info.header
    maker = describe(header.backend, header.version or "8 or older") if header.backend else "an unknown TensorRT"
    print_prose(console, f"{info.path}: an engine of {size(info.size)}, whose header suggests {maker}")
    if info.record:
        show_record(console, info.record)
        _show_model_info(console, info.record.info or ModelInfo())
    else:
        why = "trtkit did not build it, or its .json file is missing or another build's"
        print_prose(console, f"It has no record: {why}.")
    if header.metadata is not None:
        print_prose(console, f"Metadata before the plan: {json.dumps(header.metadata, ensure_ascii=False)}")
    if info.contents:
        _show_contents(console, info.contents)
    else:
        print_prose(console, f"Bindings, profiles, layers and memory are not shown. {info.not_loaded}")


def _show_contents(console: Console, contents: EngineContents) -> None:
    rows = [
        (role, spec.name, spec.dtype, show(spec.shape), *(str(p.get(spec.name, "")) for p in contents.profiles))
        for role, specs in (("input", contents.inputs), ("output", contents.outputs))
        for spec in specs
    ]
    _table(console, ("", "Name", "Type", "Shape", *(f"Profile {i}" for i in range(len(contents.profiles)))), rows)
    layers = ((layer.name, layer.type or "", "; ".join(layer.outputs)) for layer in contents.layers)
    _table(console, ("Layer", "Type", "Output"), layers)
    console.print()
    memory = size(contents.context_memory)
    print_prose(console, f"{len(contents.layers):,} layers. Each execution context needs {memory}, beside the weights.")
