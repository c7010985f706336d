"""What a plugin's author writes: a plain dataclass, which needs no TensorRT."""

import dataclasses
import json
import typing
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from trtkit.core.errors import InputError
from trtkit.core.shapes import Dims
from trtkit.runtime.cuda.device import current_device

if TYPE_CHECKING:
    import onnx

FORMAT, VERSION = "trtkit.plugin", 1


@dataclass(frozen=True)
class PluginTensor:
    """A contiguous tensor in device memory. An `int8` value times `scale` is the real value."""

    pointer: int
    shape: Dims
    dtype: str
    scale: float = 1.0


class Plugin(ABC):
    """The base of Python plugins. Subclass it as a frozen dataclass, named after the op, with its attributes as fields.

    A field is an `int` (int32), a `float` (float32) or a tuple of either. All inputs and outputs have the same type,
    one of `dtypes`.
    """

    plugin_version: ClassVar[str] = "1"
    plugin_namespace: ClassVar[str] = ""
    dtypes: ClassVar[tuple[str, ...]] = ("float32",)
    num_outputs: ClassVar[int] = 1

    @abstractmethod
    def output_shapes(self, inputs: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        """Return a shape for each output. A dynamic size is a symbol that supports `+`, `-`, `*` and `//`."""

    @abstractmethod
    def launch(self, inputs: Sequence[PluginTensor], outputs: Sequence[PluginTensor], stream: int) -> None:
        """Put the work on the CUDA stream, and return without waiting for it."""

    def equivalent(self, inputs: Sequence[str], outputs: Sequence[str]) -> "Sequence[onnx.NodeProto]":
        """Return standard nodes that compute the same, so that calibration and checks can run on the CPU."""
        return []

    @staticmethod
    def run_kernel(
        ptx: str, name: str, blocks: int, threads: int, arguments: Sequence[np.generic], stream: int
    ) -> None:
        """Start a kernel of a PTX module in the current context. A pointer argument is an `np.uint64`."""
        current_device().launch(ptx, name, blocks, threads, arguments, stream)


@dataclass(frozen=True)
class Field:
    """One field of a plugin. `length` is None for a tuple of any length."""

    name: str
    element: type
    length: int | None
    scalar: bool
    required: bool


def fields_of(kind: type[Plugin]) -> list[Field]:
    """Return a plugin class's fields, and fail on one whose type an engine cannot store."""
    hints = {
        name: hint for name, hint in typing.get_type_hints(kind).items() if typing.get_origin(hint) is not ClassVar
    }
    declared: dict[str, dataclasses.Field[Any]] = {}
    if dataclasses.is_dataclass(kind):
        declared = {field.name: field for field in dataclasses.fields(kind)}
    fields = []
    for name, hint in hints.items():
        if name not in declared:
            raise InputError(f"The plugin {kind.__name__} has the field '{name}'. Decorate it with @dataclass.")
        parts = typing.get_args(hint) if typing.get_origin(hint) is tuple else (hint,)
        if set(parts) - {...} not in ({int}, {float}):
            raise InputError(f"The field '{name}' of {kind.__name__} must be an int, a float or a tuple of either.")
        required = declared[name].default is declared[name].default_factory is dataclasses.MISSING
        fields.append(Field(name, parts[0], None if ... in parts else len(parts), hint is parts[0], required))
    return fields


def create(kind: type[Plugin], attributes: Mapping[str, Any]) -> Plugin:
    """Create a plugin from a node's attributes, ignoring those that it has no field for."""
    values = {}
    for field in fields_of(kind):
        subject = f"The field '{field.name}' of {kind.__name__}"
        if field.name not in attributes:
            if field.required:
                raise InputError(f"{subject} is missing. Add it to the node's attributes.")
            continue
        array = np.ravel(attributes[field.name])
        if field.length not in (None, array.size):
            raise InputError(f"{subject} has {array.size} values, where it needs {field.length}.")
        whole = field.element is int
        if array.size and array.dtype.kind not in ("iu" if whole else "iuf"):
            raise InputError(f"{subject} must hold {'integers' if whole else 'numbers'}, not {array.tolist()}.")
        if whole and (array.astype(np.int32) != array).any():
            raise InputError(f"{subject} must fit int32, which {array.tolist()} does not.")
        items = tuple(map(field.element, array))
        values[field.name] = items[0] if field.scalar else items
    try:
        return kind(**values)
    except ValueError as error:
        raise InputError(f"{kind.__name__} refuses its fields: {error}") from error


def save(plugin: Plugin) -> bytes:
    """Return the state that an engine stores."""
    fields = {field.name: getattr(plugin, field.name) for field in fields_of(type(plugin))}
    state = {"format": FORMAT, "version": VERSION, "plugin_version": plugin.plugin_version, "fields": fields}
    return json.dumps(state).encode()


def restore(kind: type[Plugin], data: bytes) -> Plugin:
    """Create a plugin from the state that `save` gave, and fail if that is damaged or of another version."""
    subject = f"The engine's state for the plugin {kind.__name__}"
    try:
        state = json.loads(data)
        if (state["format"], state["version"]) != (FORMAT, VERSION):
            raise InputError(f"{subject} is from another version of trtkit. Build the engine again.")
        version, fields = state["plugin_version"], dict(state["fields"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{subject} is cut short or damaged. Build the engine again.") from error
    if version != kind.plugin_version or fields.keys() != {field.name for field in fields_of(kind)}:
        raise InputError(f"{subject} is from another version of the plugin. Build the engine again.")
    return create(kind, fields)
