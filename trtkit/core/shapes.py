"""Tensor descriptions, `--shape` and optimization profiles."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

from trtkit.core.errors import InputError
from trtkit.core.names import suggest

log = logging.getLogger(__name__)

Dims = tuple[int, ...]
Shapes = Sequence[str] | Mapping[str, str | Sequence[int]]
"""`["input:1x3x224x224"]`, or `{"input": (1, 3, 224, 224)}`; the text forms also take `MIN..OPT..MAX`."""

MAX_ELEMENTS = 2**31 - 1  # TensorRT's own limit for most layers


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is a numpy or ml_dtypes name, and -1 stands for a dynamic dimension."""

    name: str
    dtype: str
    shape: Dims


@dataclass(frozen=True)
class ShapeRange:
    min: Dims
    opt: Dims
    max: Dims

    def __str__(self) -> str:
        return "..".join(map(show, (self.opt,) if self.min == self.max else (self.min, self.opt, self.max)))

    def holds(self, shape: Dims) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max, strict=True)
        )


ShapeProfile = dict[str, ShapeRange]
"""One optimization profile: a range for every input, static ones included."""


def show(shape: Sequence[int]) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


def parse_shape(text: str) -> tuple[str, ShapeRange]:
    """`NAME:1x3x224x224` or `NAME:MIN..OPT..MAX`. The name is empty if there is no colon."""
    name, _, ranges = text.strip().rpartition(":")
    parts = [_parse_dims(part, text) for part in ranges.split("..")]
    if len(parts) not in (1, 3):
        raise InputError(f"--shape '{text}' needs one shape, or three as MIN..OPT..MAX.")
    shapes = ShapeRange(*(parts * 3)[:3])
    if len(shapes.min) != len(shapes.max) or not shapes.holds(shapes.opt):
        raise InputError(f"--shape '{text}' needs MIN <= OPT <= MAX in every dimension, all of one rank.")
    if 0 in shapes.opt:
        raise InputError(f"--shape '{text}' is empty. Only the MIN of MIN..OPT..MAX may have a size of 0.")
    if math.prod(shapes.max) > MAX_ELEMENTS:
        raise InputError(f"--shape '{text}' has more than the {MAX_ELEMENTS:,} elements that a tensor may hold.")
    return name.strip().strip("'\""), shapes


def _parse_dims(part: str, text: str) -> Dims:
    sizes = [size.strip() for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", part.strip().strip("()[]"))]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"--shape '{text}' should look like NAME:1x3x224x224 or NAME:MIN..OPT..MAX.")
    return tuple(map(int, sizes))


def as_texts(shapes: Shapes) -> list[str]:
    if isinstance(shapes, Mapping):
        return [f"{name}:{dims if isinstance(dims, str) else show(dims)}" for name, dims in shapes.items()]
    return [shapes] if isinstance(shapes, str) else list(shapes)


def resolve_profiles(inputs: Sequence[TensorSpec], shapes: Shapes) -> list[ShapeProfile]:
    """The nth shape given for an input belongs to the nth profile; an input given once is the same in all."""
    given = given_shapes(inputs, shapes)
    count = max(map(len, given.values()), default=1)
    for name, ranges in given.items():
        if len(ranges) not in (1, count):
            raise InputError(f"'{name}' has {len(ranges)} shapes for {count} profiles. Give it one, or one for each.")
    leader = next((spec.name for spec in inputs if spec.name in given and spec.shape[:1] == (-1,)), None)
    for spec in inputs:
        if spec.name not in given:
            given[spec.name] = _default_ranges(spec, leader, given)
    return [{spec.name: (given[spec.name] * count)[index] for spec in inputs} for index in range(count)]


def given_shapes(inputs: Sequence[TensorSpec], shapes: Shapes) -> dict[str, list[ShapeRange]]:
    """The user's shapes by input, each checked against what the input allows."""
    specs = {spec.name: spec for spec in inputs}
    given: dict[str, list[ShapeRange]] = {}
    for text in as_texts(shapes):
        name, ranges = parse_shape(text)
        if not name and len(inputs) == 1:
            name = inputs[0].name
        if name not in specs:
            raise InputError(f"--shape '{text}' names no input of the model. {suggest(name, specs)}")
        declared = specs[name].shape
        if len(declared) != len(ranges.opt) or any(
            size >= 0 and not size == low == high
            for size, low, high in zip(declared, ranges.min, ranges.max, strict=True)
        ):
            raise InputError(
                f"--shape '{text}' does not fit '{name}', which is {show(declared)}. "
                "Only dynamic dimensions can change: export the model with dynamic axes to change others."
            )
        given.setdefault(name, []).append(ranges)
    return given


def _default_ranges(spec: TensorSpec, leader: str | None, given: Mapping[str, list[ShapeRange]]) -> list[ShapeRange]:
    if -1 in spec.shape[1:]:
        example = "x".join("N" if size < 0 else str(size) for size in spec.shape)
        raise InputError(
            f"Input '{spec.name}' is {show(spec.shape)}. Give its size with --shape {spec.name}:{example}, "
            "or a range as MIN..OPT..MAX."
        )
    if -1 in spec.shape and leader is not None:
        log.info("Input '%s' has a dynamic batch, set to that of '%s'. Use --shape for another.", spec.name, leader)
        return [ShapeRange(*((end[0], *spec.shape[1:]) for end in astuple(ranges))) for ranges in given[leader]]
    if -1 in spec.shape:
        log.info("Input '%s' has a dynamic batch, set to 1. Use --shape for another size or a range.", spec.name)
    shape = tuple(1 if size < 0 else size for size in spec.shape)
    return [ShapeRange(shape, shape, shape)]
