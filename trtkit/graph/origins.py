"""What the nodes and tensors of an optimized model stand for in the model that the user gave."""

import functools
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import onnx_ir as ir

from trtkit.core.serialization import plain, restore

KEY, VERSION = "trtkit.origins", 1
Item = TypeVar("Item")


@dataclass(frozen=True)
class Origins:
    """The user's names behind those that the optimizer made. Any other name stands for itself.

    `nodes` has the user's nodes behind each new one, and `tensors` the user's tensor whose values a new one rearranges.
    `channels` has, for a part of a split layer, the first output channel and the one after its last.
    """

    nodes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    tensors: dict[str, str] = field(default_factory=dict)
    channels: dict[str, tuple[int, int]] = field(default_factory=dict)

    def of_node(self, name: str) -> tuple[str, ...]:
        return self.nodes.get(name, (name,))

    def of_tensor(self, name: str) -> str:
        return self.tensors.get(name, name)

    def is_among(self, node: str, chosen: Collection[str]) -> bool:
        """Return whether any of the user's nodes behind a node is among the `chosen`."""
        return any(name in chosen for name in self.of_node(node))

    def by_original(self, by_node: Mapping[str, Item]) -> dict[str, Item]:
        """Return a mapping by node as one by the user's nodes behind each."""
        return {original: item for name, item in by_node.items() for original in self.of_node(name)}


def origins_of(model: ir.Model) -> Origins:
    """Read a model's origins from its metadata, which follows it through copies and into its file."""
    return _parse(model.metadata_props.get(KEY, ""))


@functools.lru_cache(8)
def _parse(text: str) -> Origins:
    try:
        stored = json.loads(text)
        return restore(Origins, stored) if stored["version"] <= VERSION else Origins()
    except (ValueError, TypeError, KeyError, RecursionError):
        return Origins()


def set_origins(model: ir.Model, origins: Origins) -> None:
    model.metadata_props.pop(KEY, None)
    if origins != Origins():
        model.metadata_props[KEY] = json.dumps({"version": VERSION, **plain(origins)})
