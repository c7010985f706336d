"""An ONNX file's inputs, outputs and metadata, read without onnx or its weights, since reusing an engine needs them."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from trtkit.core.shapes import Dims

# The numbers of onnx.proto's fields and types.
_GRAPH, _METADATA = 7, 14
_INITIALIZER, _INPUT, _OUTPUT = 5, 11, 12
_DIMS, _TENSOR_NAME = 1, 8
_UINT8, _INDICES = 2, (6, 7)


@dataclass(frozen=True)
class Port:
    """An input or output. A dynamic size is -1."""

    name: str
    element: int
    shape: Dims

    @property
    def takes_bytes(self) -> bool:
        return self.element == _UINT8

    @property
    def is_tokens(self) -> bool:
        return len(self.shape) == 2 and (self.element in _INDICES or self.name == "attention_mask")

    @property
    def picture_axes(self) -> slice | None:
        """The axes of the height and the width, if this can be a batch of pictures."""
        if len(self.shape) != 4 or self.element in _INDICES:
            return None
        if self.shape[1] not in (1, 3) and self.shape[3] in (1, 3):
            return slice(1, 3)
        return slice(2, 4) if self.shape[1] in (1, 3, -1) else None


@dataclass(frozen=True)
class Outline:
    """`weight_sizes` holds every size that an axis of a stored weight has."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    weight_sizes: frozenset[int] = frozenset()
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def picture(self) -> Port | None:
        return next((each for each in self.inputs if each.picture_axes), None)

    @property
    def picture_size(self) -> Dims:
        return self.picture.shape[self.picture.picture_axes or slice(0)] if self.picture else ()

    @property
    def takes_text(self) -> bool:
        return any(each.is_tokens and (not self.picture or each.name == "input_ids") for each in self.inputs)


def read_outline(path: Path) -> Outline:
    """Return the file's outline. That of anything but a whole ONNX file is empty, and its loader says what is wrong."""
    if not os.path.isfile(path):  # noqa: PTH113, which also takes a name that is too long
        return Outline()
    with (
        suppress(OSError, ValueError, IndexError),
        path.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        model = _Message(content, 0, len(content))
        weights = list(model.under(_GRAPH, _INITIALIZER))
        stored = {each.text(_TENSOR_NAME) for each in weights}
        return Outline(
            tuple(port for port in map(_port, model.under(_GRAPH, _INPUT)) if port.name not in stored),
            tuple(map(_port, model.under(_GRAPH, _OUTPUT))),
            frozenset(size for each in weights for size in each.numbers(_DIMS)),
            {each.text(1): each.text(2) for each in model.under(_METADATA)},
        )
    return Outline()


def _port(value: "_Message") -> Port:
    element = next((number for tensor in value.under(2, 1) for number in tensor.numbers(1)), 0)
    sizes = (next(axis.numbers(1), 0) for axis in value.under(2, 1, 2, 1))
    return Port(value.text(1), element, tuple(size if 0 < size < 1 << 63 else -1 for size in sizes))


@dataclass(frozen=True)
class _Message:
    """A part of a file in protobuf's wire format. protobuf's own parser would copy every weight to pass over it."""

    content: mmap.mmap
    start: int
    end: int

    def under(self, number: int, *deeper: int) -> Iterator["_Message"]:
        for value in self._values(number):
            if isinstance(value, _Message):
                yield from value.under(*deeper) if deeper else [value]

    def numbers(self, number: int) -> Iterator[int]:
        return (value for value in self._values(number) if isinstance(value, int))

    def text(self, number: int) -> str:
        return "".join(self.content[each.start : each.end].decode(errors="replace") for each in self.under(number))

    def _values(self, number: int) -> Iterator["int | _Message"]:
        place = self.start
        while place < self.end:
            key, place = self._varint(place)
            if key & 7 in (1, 5):  # of a fixed width
                place += 8 if key & 7 == 1 else 4
                continue
            value, start = self._varint(place)
            place = start + value if key & 7 == 2 else start
            if key & 7 not in (0, 2) or key < 8 or place > self.end:
                raise ValueError("not a protobuf message")
            if key >> 3 == number:
                yield _Message(self.content, start, place) if key & 7 else value

    def _varint(self, place: int) -> tuple[int, int]:
        value = 0
        for index in range(10):
            byte = self.content[place + index]
            value |= (byte & 127) << 7 * index
            if byte < 128:
                return value, place + index + 1
        raise ValueError("not a protobuf number")
