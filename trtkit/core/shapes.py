"""Tensor descriptions, `--shape` and optimization profiles."""

import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace

from trtkit.core.ends import Ends, Frames
from trtkit.core.errors import InputError
from trtkit.core.names import by_name, fits, suggest

log = logging.getLogger(__name__)

Dims = tuple[int, ...]
Shapes = Sequence[str] | Mapping[str, str | Sequence[int]]
"""`["input:1x3x224x224"]`, or `{"input": (1, 3, 224, 224)}`; the text forms also take `MIN..OPT..MAX`.
A name may be a glob."""

MAX_FRAME_SIDE = 8192  # which holds 8K video, and keeps a front end's arithmetic within INT32
MAX_ELEMENTS = 2**31 - 1  # TensorRT's own limit for most layers


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. `dtype` is a numpy or ml_dtypes name, and -1 stands for a dynamic dimension."""

    name: str
    dtype: str
    shape: Dims
    _symbols: tuple[str | None, ...] = field(default=(), compare=False, repr=False)
    _stored_as: str | None = field(default=None, compare=False, repr=False)  # the file's type, if it was widened
    _ends: Ends = field(default_factory=Ends, compare=False, repr=False)  # the model's, if this goes into its front end

    def symbol(self, axis: int) -> str | None:
        """Return the name that the model gives to a dynamic dimension."""
        return self._symbols[axis] if axis < len(self._symbols) else None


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


def opt_shapes(profile: Mapping[str, ShapeRange]) -> dict[str, Dims]:
    return {name: ranges.opt for name, ranges in profile.items()}


def across_profiles(spec: TensorSpec, profiles: Sequence[ShapeProfile]) -> TensorSpec:
    """Return the spec with -1 for each size that any profile varies. TensorRT may report the first's as static."""
    ends = [shape for profile in profiles for shape in (profile[spec.name].min, profile[spec.name].max)]
    sizes = zip(spec.shape, *ends, strict=True)
    return replace(spec, shape=tuple(axis[0] if len(set(axis)) == 1 else -1 for axis in sizes))


def show(shape: Sequence[int]) -> str:
    """Format a shape as `1x3x?x?`."""
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


def parse_shape(text: str) -> tuple[str, ShapeRange]:
    """Parse `NAME:1x3x224x224` or `NAME:MIN..OPT..MAX`. The name is empty if there is no colon."""
    name, _, ranges = text.strip().rpartition(":")
    parts = [_parse_dims(part, text) for part in ranges.split("..")]
    if len(parts) not in (1, 3):
        raise InputError(f"--shape '{text}' needs one shape, or three as MIN..OPT..MAX.")
    shapes = ShapeRange(*(parts * 3)[:3])
    if len(shapes.min) != len(shapes.max) or not shapes.holds(shapes.opt):
        raise InputError(f"--shape '{text}' needs MIN <= OPT <= MAX in every dimension, all of one rank.")
    if shapes.opt[0] == 0:
        raise _empty(text)
    if math.prod(shapes.max) > MAX_ELEMENTS:
        raise InputError(f"--shape '{text}' has more than the {MAX_ELEMENTS:,} elements that a tensor may hold.")
    return name.strip().strip("'\""), shapes


def parse_frames(text: str) -> Frames:
    """Parse `--frame`: `1080x1920` or `MIN..OPT..MAX`."""
    try:
        name, ranges = parse_shape(text)
        (low, left), (height, width), (high, right) = astuple(ranges)
    except (InputError, ValueError):
        name, low, left, high, right = "", 0, 0, 0, 0
    if name or not (min(low, left) > 0 and max(high, right) <= MAX_FRAME_SIDE):
        raise InputError(
            f"--frame '{text}' should be a height and a width of 1 to {MAX_FRAME_SIDE}, such as 1080x1920, "
            "or three in rising order, such as 240x320..1080x1920..2160x3840."
        )
    return (low, left), (height, width), (high, right)


def knowing(inputs: Sequence[TensorSpec], ends: Ends) -> list[TensorSpec]:
    """Return the inputs with the ends on that of the front end, so that the data knows what it takes."""
    return [replace(spec, _ends=ends) if ends.front and spec.name == ends.front.input else spec for spec in inputs]


def _empty(text: str) -> InputError:
    return InputError(f"--shape '{text}' is empty. Only a MIN, or a cache beside another input, may have a size of 0.")


def _parse_dims(part: str, text: str) -> Dims:
    sizes = [size.strip() for size in re.split("[xX,\N{MULTIPLICATION SIGN}]", part.strip().strip("()[]"))]
    if not all(re.fullmatch("[0-9]{1,18}", size) for size in sizes):
        raise InputError(f"--shape '{text}' should look like NAME:1x3x224x224 or NAME:MIN..OPT..MAX.")
    return tuple(map(int, sizes))


def as_texts(shapes: Shapes) -> list[str]:
    """Return shapes in the form that `--shape` takes."""
    if isinstance(shapes, Mapping):
        return [f"{name}:{dims if isinstance(dims, str) else show(dims)}" for name, dims in shapes.items()]
    return [shapes] if isinstance(shapes, str) else list(shapes)


def resolve_profiles(inputs: Sequence[TensorSpec], shapes: Shapes) -> list[ShapeProfile]:
    """Return the optimization profiles. An input's nth shape is for the nth profile, and an only one is for all."""
    given = given_shapes(inputs, shapes)
    count = max(map(len, given.values()), default=1)
    for name, ranges in given.items():
        if len(ranges) not in (1, count):
            raise InputError(f"'{name}' has {len(ranges)} shapes for {count} profiles. Give it one, or one for each.")
    profiles = [{name: (ranges * count)[index] for name, ranges in given.items()} for index in range(count)]
    leader = next((spec.name for spec in inputs if spec.name in given and spec.shape[:1] == (-1,)), None)
    batch_names = {spec.symbol(0) for spec in inputs} - {None}
    for spec in inputs:
        if spec.name in given:
            continue
        for profile in profiles:
            sizes = _tied_sizes(spec, named_sizes(inputs, profile))
            open_axes = [axis for axis, size in enumerate(sizes) if size is None]
            if any(axis and spec.symbol(axis) not in batch_names for axis in open_axes):
                raise _needs_shape(spec, sizes)
            batch = _sizes_along(profile[leader], 0) if leader else (1, 1, 1)
            profile[spec.name] = _ranges([size or batch for size in sizes])
        if open_axes and leader:
            log.info("Input '%s' has a dynamic batch, set to that of '%s'. Use --shape for another.", spec.name, leader)
        elif open_axes:
            log.info("Input '%s' has a dynamic batch, set to 1. Use --shape for another size or a range.", spec.name)
    return [{spec.name: profile[spec.name] for spec in inputs} for profile in profiles]


def named_sizes(inputs: Sequence[TensorSpec], profile: ShapeProfile) -> dict[str, set[Dims]]:
    """Return the minimum, optimum and maximum of each named dimension. More than one set is a contradiction."""
    found: dict[str, set[Dims]] = {}
    for spec in inputs:
        for axis in range(len(spec.shape)):
            if spec.name in profile and (symbol := spec.symbol(axis)):
                found.setdefault(symbol, set()).add(_sizes_along(profile[spec.name], axis))
    return found


def tied_ranges(inputs: Sequence[TensorSpec], profile: ShapeProfile) -> ShapeProfile:
    """Extend a profile to every input whose dynamic dimensions all have names that it gives sizes to."""
    named = named_sizes(inputs, profile)
    sizes = {spec.name: _tied_sizes(spec, named) for spec in inputs if -1 in spec.shape}
    return {name: _ranges(list(filter(None, each))) for name, each in sizes.items() if all(each)} | profile


def _tied_sizes(spec: TensorSpec, named: Mapping[str, set[Dims]]) -> list[Dims | None]:
    known = {name: next(iter(sizes)) for name, sizes in named.items() if len(sizes) == 1}
    return [(size,) * 3 if size >= 0 else known.get(spec.symbol(axis) or "") for axis, size in enumerate(spec.shape)]


def _sizes_along(ranges: ShapeRange, axis: int) -> Dims:
    return tuple(end[axis] for end in astuple(ranges))


def _ranges(by_axis: Sequence[Dims]) -> ShapeRange:
    return ShapeRange(*(tuple(sizes[end] for sizes in by_axis) for end in range(3)))


def _needs_shape(spec: TensorSpec, sizes: Sequence[Dims | None]) -> InputError:
    example = "x".join("N" if size is None else str(size[1]) for size in sizes)
    return InputError(
        f"Input '{spec.name}' is {show(spec.shape)}. Give its size with --shape {spec.name}:{example}, "
        "or a range as MIN..OPT..MAX."
    )


def given_shapes(inputs: Sequence[TensorSpec], shapes: Shapes) -> dict[str, list[ShapeRange]]:
    """Return the user's shapes by input, each checked against what the input allows."""
    specs = {spec.name: spec for spec in inputs}
    by_glob: dict[str, list[str]] = {}
    for text in as_texts(shapes):
        glob = parse_shape(text)[0] or (inputs[0].name if len(inputs) == 1 else "")
        if not any(fits(name, glob) for name in specs):
            raise InputError(f"--shape '{text}' names no input of the model. {suggest(glob, specs)}")
        by_glob.setdefault(glob, []).append(text)
    texts = by_name(by_glob, specs)
    given = {name: [_fitting(text, specs[name]) for text in each] for name, each in texts.items()}
    empty = {name: text for name, each in texts.items() for text in each if 0 in parse_shape(text)[1].opt}
    if empty and len(empty) == len(specs):
        raise _empty(min(empty.values()))
    return given


def _fitting(text: str, spec: TensorSpec) -> ShapeRange:
    ranges = parse_shape(text)[1]
    if len(spec.shape) != len(ranges.opt) or any(
        size >= 0 and not size == low == high
        for size, low, high in zip(spec.shape, ranges.min, ranges.max, strict=True)
    ):
        raise InputError(
            f"--shape '{text}' does not fit '{spec.name}', which is {show(spec.shape)}. "
            "Only dynamic dimensions can change: export the model with dynamic axes to change others."
        )
    return ranges
