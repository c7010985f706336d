"""A torch module's example inputs, from the data, and its dynamic axes, from the shapes."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.names import listing, suggest
from trtkit.core.scripts import users_code
from trtkit.core.shapes import Dims, ShapeRange, Shapes, TensorSpec, as_texts, parse_shape, show
from trtkit.data.arrays import feeds
from trtkit.data.arrays.storage import DiskArray, Spool
from trtkit.data.dataset import open_dataset
from trtkit.data.samples import repeat_to
from trtkit.spec.data import Data, DataFiles, ImageFolder, RandomData, TextFile

Feed = dict[str, Array]
Axes = dict[str, dict[int, str]]
Ranges = dict[str, list[ShapeRange]]

_TOKENS = ("input_ids", "attention_mask", "token_type_ids")
_LABELS = ("labels", "label")  # which a transformers model takes too, to return its loss
_TRACED = 2  # the least size to trace a dynamic axis at, since torch takes 0 and 1 for fixed
_EXAMPLE_LENGTH = 16  # of a text, which is dynamic anyway
_CHECKED_VALUES = 1 << 21  # in one input, above which a check on the CPU takes fewer rows: 13 pictures of 224 x 224


def readings(module: Any, data: Data, shapes: Shapes) -> Iterator[tuple[list[Feed], Axes]]:
    """Yield each way to export a module, best first: a feed to trace, then those to check on, and the dynamic axes.

    An axis is dynamic if `shapes` gives it several sizes. With no shapes, the first item of the data is a batch of any
    size, or else has the only shape that the module takes, or else is one sample with no batch axis.
    """
    parameters = _parameters(module)
    required = [name for name, needed in parameters.items() if needed] or list(parameters)[:1]
    ranges: Ranges = {}
    for name, each in map(parse_shape, as_texts(shapes)):
        name = name or (required[0] if len(required) == 1 else name)
        if name not in parameters:
            raise InputError(f"The shape of '{name}' names no argument of forward. {suggest(name, parameters)}")
        ranges.setdefault(name, []).append(each)
    first = _first(module, data, list(parameters), required, ranges)
    if missing := [name for name in (*required, *ranges) if name not in first and (parameters[name] or name in ranges)]:
        raise InputError(f"The data has nothing for {listing(missing)}. Yield a dict by the arguments of forward.")
    first = {name: _with_rank(name, first[name], ranges) for name in parameters if name in first}
    if not first:
        raise InputError(f"The data has none of the arguments of forward, which are {listing(parameters)}.")

    if ranges:
        yield _examples(first, {name: [end for each in ranges[name] for end in astuple(each)] for name in ranges})
        return
    of_texts = isinstance(data, TextFile)
    if len(rows := {array.shape[:1] for array in first.values()}) == 1 and rows != {()}:
        yield _examples(first, _any_batch(first, of_texts))
    yield _examples(first, {})
    if not of_texts:
        first = {name: array[None] for name, array in first.items()}
        yield _examples(first, _any_batch(first, of_texts))


def _any_batch(first: Feed, of_texts: bool) -> dict[str, list[Dims]]:
    """Return three shapes for each input, which differ in the batch and in a text's length."""
    return {
        name: [(rows, _EXAMPLE_LENGTH + rows) if of_texts else (rows, *array.shape[1:]) for rows in (1, _TRACED, 3)]
        for name, array in first.items()
    }


def _examples(first: Feed, ends: dict[str, list[Dims]]) -> tuple[list[Feed], Axes]:
    """Return the feeds and the dynamic axes for `ends`, an input's least, optimal and largest shape in each profile."""
    leader = next(iter(ends), "")
    leading = first[leader].shape if leader else ()
    for name, array in first.items():
        if name not in ends:  # it follows the first input that has a shape, in the leading axes that they share
            shared = max(count for count in (0, 1, 2) if array.shape[:count] == leading[:count])
            ends[name] = [(*end[:shared], *array.shape[shared:]) for end in ends.get(leader, [(), (), ()])]
    count = max(map(len, ends.values()))
    sizes = {name: list(zip(*(each * count)[:count], strict=True)) for name, each in ends.items()}

    # Axes that have the same sizes throughout get one name, which says that they are equal.
    names: dict[tuple[int, Dims], str] = {}
    axes = {
        name: {
            axis: names.setdefault((axis, along), f"{name}_{axis}" if axis or names else "batch")
            for axis, along in enumerate(sizes[name])
            if len(set(along)) > 1
        }
        for name in first
    }
    traced = {
        name: tuple(max(along[1], _TRACED) if axis in axes[name] else along[1] for axis, along in enumerate(each))
        for name, each in sizes.items()
    }
    checked = [{name: tuple(along[end] for along in sizes[name]) for name in first} for end in range(count)]
    wanted: list[dict[str, Dims]] = []
    for feed in (_with_fewer_rows(end, axes) for end in (traced, *checked)):
        if feed not in wanted and all(map(math.prod, feed.values())):
            wanted.append(feed)
    # Cutting and repeating keep the values ones that the module takes.
    return [{name: repeat_to(array, each[name]).copy() for name, array in first.items()} for each in wanted], axes


def call_with(module: Any, inputs: dict[str, Any]) -> Any:
    """Call a module with its inputs by position, as far as they are its first arguments, and with the rest by name."""
    rest, leading = dict(inputs), []
    for name in _parameters(module):
        if name not in rest:
            break
        leading.append(rest.pop(name))
    return module(*leading, **rest)


def _parameters(module: Any) -> dict[str, bool]:
    """Return whether each argument of `forward` is required. One that takes only `*args` has the argument `input`."""
    found = inspect.signature(module.forward).parameters.values()
    named = [each for each in found if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    return {each.name: each.default is each.empty for each in named} or {"input": True}


def _first(module: Any, data: Data, parameters: Sequence[str], required: Sequence[str], ranges: Ranges) -> Feed:
    """Return the first item of the data, by the arguments of `forward`."""
    shapes = {name: each[0].opt for name, each in ranges.items()}
    names = [name for name in parameters if name in required or name in ranges]
    if isinstance(data, TextFile):
        names = [name for name in parameters if name in names or name in _TOKENS]
        shape = next(iter(shapes.values()), (1, _EXAMPLE_LENGTH))
        shapes = {name: shapes.get(name, shape) for name in names}
    elif isinstance(data, ImageFolder) and not shapes and hasattr(module, "pretrained_cfg"):  # timm's
        shapes = {names[0]: (1, *module.pretrained_cfg["input_size"])}
    if data is None or isinstance(data, ImageFolder | TextFile | RandomData):
        if missing := [name for name in names if name not in shapes]:
            raise InputError(f"A module does not say how large '{missing[0]}' is. Give it in `shapes`, or give arrays.")
        whole = isinstance(data, TextFile)
        specs = [TensorSpec(name, "int64" if whole or name in _TOKENS else "float32", shapes[name]) for name in names]
        limits = dict.fromkeys(set(names) & set(_TOKENS), 2) if not whole else {}
        return next(iter(open_dataset(data, specs, shapes, index_limits=limits).batches(1))).feed
    item: Any
    if isinstance(data, DataFiles):
        spool, specs = Spool(), [TensorSpec(name, "float32", shapes.get(name, ())) for name in parameters]
        wanted = specs if Path(data.path).suffix.lower() in (".npz", ".py") else [s for s in specs if s.name in names]
        found = next(feeds.from_path(Path(data.path), spool, wanted, shapes), ("", None))[1]
        item = {name: each.load() for name, each in found.items() if each} if isinstance(found, Mapping) else found
        item = item.load() if isinstance(item, DiskArray) else item
    elif isinstance(data, Mapping | np.ndarray) or hasattr(data, "detach"):  # a lone feed
        item = data
    else:
        with users_code("The data source failed at its first item"):
            item = next(iter(data), None)
    if isinstance(item, list | tuple) and item:  # a DataLoader's, with any labels last
        item = item[0] if isinstance(item[0], Mapping) else dict(zip(names, item, strict=False))
    if item is None:
        raise InputError("There are no samples in the data.")
    if not isinstance(item, Mapping) or list(item) == ["arr_0"]:
        item = {names[0]: item["arr_0"] if isinstance(item, Mapping) else item}
    taken = [name for name in parameters if name in item and (name in names or name not in _LABELS)]
    return {name: feeds.as_numbers(item[name], f"'{name}' in the data") for name in taken}


def _with_rank(name: str, array: Array, ranges: Ranges) -> Array:
    """Return an array with a batch axis, if it is one sample of the shape that was given for it."""
    for each in ranges.get(name, ()):
        array = array[None] if array.ndim + 1 == len(each.opt) else array
        if array.ndim != len(each.opt):
            raise InputError(f"The data for '{name}' is {show(array.shape)}, which does not fit its shape {each}.")
    if not array.size:
        raise InputError(f"The first item of the data has no values for '{name}'.")
    return array


def _with_fewer_rows(shapes: dict[str, Dims], axes: Axes) -> dict[str, Dims]:
    batched = [shape for name, shape in shapes.items() if 0 in axes[name]]
    most = max(_TRACED, _CHECKED_VALUES // max([1, *(math.prod(shape[1:]) for shape in batched)]))
    return {name: (min(shape[0], most), *shape[1:]) if 0 in axes[name] else shape for name, shape in shapes.items()}
