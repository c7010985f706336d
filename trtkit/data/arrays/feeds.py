"""Reads users' feeds, `{name: array}`, from files, scripts and iterables."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from trtkit.core import progress, sniff
from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.scripts import beside, run_script, users_code
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.arrays.storage import DiskArray, Spool, open_arrays
from trtkit.data.finding import ARRAY_SUFFIXES, RAW_SUFFIXES, find_arrays
from trtkit.data.samples import batch_inputs, dtype_of, is_float, known_shape
from trtkit.data.tensor_files.polygraphy_json import read_inputs

DiskFeed = DiskArray | Mapping[str, DiskArray | None]
"""None stands for an array that no input takes."""
Feeds = Iterator[tuple[str, DiskFeed]]
MAX_FEEDS = 200_000  # stops an endless iterable, and is four times ImageNet's validation set


def from_path(path: Path, spool: Spool, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> Feeds:
    """Yield each feed in a file, a folder or a script, with its label."""
    suffix = path.suffix.lower() if path.is_file() else ""
    if suffix == ".py":
        yield from _from_script(path, spool, inputs)
    elif suffix == ".json":
        yield from from_iterable(read_inputs(path), path.name, spool, inputs)
    elif len(inputs) > 1 and path.is_dir() and all(file.suffix.lower() in RAW_SUFFIXES for file in find_arrays(path)):
        yield from _raw_by_name(path, inputs, shapes)
    else:
        for file in find_arrays(path):
            label = file.name if file == path else file.relative_to(path).as_posix()
            kind = "numpy" if file.suffix.lower() in ARRAY_SUFFIXES else sniff.kind(file)
            if kind != "numpy" and file.suffix.lower() in RAW_SUFFIXES and kind not in ("lfs", "empty"):
                yield label, _open_raw(file, _only(inputs, file), inputs, shapes)
            elif kind in ("image", "lfs", "archive"):
                raise InputError(sniff.explain(file))
            elif kind == "torch":
                raise InputError(f"{file} is a pickle, which trtkit never opens. Save the arrays with numpy.savez.")
            else:
                yield label, open_arrays(file, spool, [spec.name for spec in inputs])


def _raw_by_name(folder: Path, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> Feeds:
    """Yield a feed for each folder. A file is named after its input, with any character in place of punctuation."""

    def key(name: str) -> str:
        return re.sub(r"[\W_]", "_", name.lower())

    found: dict[Path, dict[str, Path]] = {}
    for file in find_arrays(folder):
        found.setdefault(file.parent, {})[key(file.stem)] = file
    for parent, named in found.items():
        if missing := [spec.name for spec in inputs if key(spec.name) not in named]:
            raise InputError(f"{parent} has no file for the input '{missing[0]}'. Name it {key(missing[0])}.bin.")
        label = folder.name if parent == folder else parent.relative_to(folder).as_posix()
        yield label, {spec.name: _open_raw(named[key(spec.name)], spec, inputs, shapes) for spec in inputs}


def _only(inputs: Sequence[TensorSpec], path: Path) -> TensorSpec:
    if len(inputs) != 1:
        raise InputError(
            f"{path} holds bare values, and the model has {len(inputs)} inputs. Give a folder with a file NAME.bin "
            "for each, or write them all with numpy.savez."
        )
    return inputs[0]


def _open_raw(path: Path, spec: TensorSpec, inputs: Sequence[TensorSpec], shapes: Mapping[str, Dims]) -> DiskArray:
    """Open bare values, as numpy's `tofile` writes and trtexec reads them. The input gives their type and shape."""
    if spec._stored_as and spec.dtype == "float32":
        spec = replace(spec, dtype=spec._stored_as)
    dtype, shape = dtype_of(spec), known_shape(spec, shapes)
    sample = shape[1:] if spec.name in batch_inputs(inputs) else shape
    size, needed = path.stat().st_size, math.prod(sample) * dtype.itemsize
    if not needed or size % needed:
        raise InputError(
            f"{path} has {size:,} bytes, and each sample of '{spec.name}', {dtype} {show(sample)}, takes {needed:,}. "
            "Check the type and --shape, or save the array with numpy.save."
        )
    return DiskArray(path, 0, dtype, (size // needed, *sample))


def from_iterable(items: Any, origin: str, spool: Spool, inputs: Sequence[TensorSpec]) -> Feeds:
    """Yield each item of the user's iterable as a feed, with its label. A lone feed counts as a list of one."""
    items = [items] if isinstance(items, Mapping | np.ndarray) else items
    iterator, end, length = None, object(), None
    with suppress(Exception):  # a generator has none, and a DataLoader asks the user's data set
        length = len(items)
    with progress.track("Reading the data", length) as advance:
        for number in count():
            label = f"{origin} item {number}"
            with users_code(f"The data source failed at {label}"):
                iterator = iter(items) if iterator is None else iterator
                if (item := next(iterator, end)) is end:
                    return
            if number == MAX_FEEDS:
                raise InputError(
                    f"{origin} has over {MAX_FEEDS:,} items. If it never ends, cut it with itertools.islice."
                )
            yield label, _spooled(_without_labels(item, inputs), label, spool, [spec.name for spec in inputs])
            advance(1)


def _spooled(item: Any, label: str, spool: Spool, names: Sequence[str]) -> DiskFeed:
    if not isinstance(item, Mapping):
        return spool.keep(as_numbers(item, label))
    feed: dict[str, DiskArray | None] = dict.fromkeys(map(str, item))
    for name, value in item.items():
        if str(name) in names or list(feed) == ["arr_0"]:
            feed[str(name)] = spool.keep(as_numbers(value, f"'{name}' in {label}"))
    return feed


def _without_labels(item: Any, inputs: Sequence[TensorSpec]) -> Any:
    """Return the inputs in a DataLoader's list, which has the labels after them. A list of like arrays is a batch."""
    if not isinstance(item, list | tuple) or not item:
        return item
    if isinstance(item[0], Mapping):
        feeds = [each for each in item if isinstance(each, Mapping) and each.keys() == item[0].keys()]
        return item[0] if len(feeds) == 1 else item
    shapes = [getattr(each, "shape", None) for each in item]
    if len(inputs) > 1:
        fits = len(item) >= len(inputs) and None not in shapes[: len(inputs)]
        return {spec.name: each for spec, each in zip(inputs, item, strict=False)} if fits else item
    # Like tensors of torch's that each have a batch are a picture and its target.
    batched = hasattr(item[0], "detach") and len(shapes[0] or ()) == len(inputs[0].shape)
    return item[0] if shapes[0] and (batched or any(shape != shapes[0] for shape in shapes)) else item


def as_numbers(value: Any, label: str) -> Array:
    try:
        # torch refuses to convert a tensor that is on a GPU, has gradients or is in BF16.
        plain = value.detach().cpu() if hasattr(value, "detach") else value
        array = np.asarray(plain.float() if str(getattr(plain, "dtype", "")) == "torch.bfloat16" else plain)
    except (TypeError, ValueError, RuntimeError):
        array = None
    if array is None or not (array.dtype.kind in "biu" or is_float(array.dtype)):
        found = f"one of {value.dtype}" if isinstance(value, np.ndarray) else type(value).__name__
        raise InputError(f"Expected an array of numbers for {label}, not {found}. Yield {{input name: array}}.")
    return array


def _from_script(path: Path, spool: Spool, inputs: Sequence[TensorSpec]) -> Feeds:
    load_data = run_script(path, "trtkit_data", "The data script").get("load_data")
    with beside(path):
        with users_code(f"The data script {path} failed"):
            items = load_data() if callable(load_data) else None
        if items is None:
            raise InputError(f"{path} needs a function load_data() that yields {{input name: array}}.")
        yield from from_iterable(items, path.name, spool, inputs)
