"""Lines of text as samples: token ids, with their mask, types and positions."""

import re
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path

import numpy as np

from trtkit.core.arrays import Array
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import listing
from trtkit.core.shapes import Dims, TensorSpec, show
from trtkit.data.samples import ModelInputs, is_mask
from trtkit.data.text.pairs import Pairs
from trtkit.data.text.reading import read_texts
from trtkit.data.text.tokenizer import Tokenizer
from trtkit.spec.data import TextFile

DEFAULT_LENGTH = 512  # where neither the model nor --shape gives one: the most that BERT and its like take


class Lines:
    """Texts as samples. Each is padded to the model's usual length or, if longer, padded or cut to its largest.

    With `paired`, samples 2N and 2N + 1 are the two texts of a pair.
    """

    def __init__(self, data: TextFile, model: ModelInputs, pairs: Pairs) -> None:
        inputs, index_limits = model.specs, model.index_limits
        self._roles = _roles(inputs)
        self.mask = next((name for name, role in self._roles.items() if role == "mask"), None)
        self._ranks = {spec.name: len(spec.shape) for spec in inputs}
        self._file = Path(data.path).name
        table = read_texts(Path(data.path))
        apart = pairs is Pairs.APART or (pairs is Pairs.APART_IF_SCORED and table.labels.width > 0)
        self.paired = apart and len(next(iter(table.rows.values()))) > 1
        self._numbers = [number for number in table.rows for _ in range(1 + self.paired)]
        self._texts: list[str | tuple[str, ...]] = []
        for row in table.rows.values():
            self._texts += row if self.paired or len(row) == 1 else [tuple(row)]
        if data.tokenizer is None:
            raise InputError("Text needs --tokenizer.")
        self._tokenizer = Tokenizer(data.tokenizer)
        ids = next(spec for spec in inputs if self._roles[spec.name] == "ids")
        encoded = list(map(self._tokenizer.encode, self._texts))
        highest = max(max(each.ids, default=0) for each in encoded)
        if highest >= index_limits.get(ids.name, highest + 1) > 1:
            raise InputError(
                f"--tokenizer {data.tokenizer} gives the id {highest}, and the model has only "
                f"{index_limits[ids.name]} tokens. Use the model's own tokenizer."
            )
        counts = [len(each) for each in encoded]
        usual = model.shapes.get(ids.name, ids.shape)[-1]
        usual = min(max(counts), data._most_tokens or DEFAULT_LENGTH, DEFAULT_LENGTH) if usual < 0 else usual
        most = max(usual, model.largest.get(ids.name, (0,))[-1])
        self._lengths = [usual if count <= usual else most for count in counts]
        self._cut = sum(count > most for count in counts)

    def __len__(self) -> int:
        return len(self._texts)

    def label(self, index: int) -> str:
        return f"{self._file}, line {self._numbers[index]}" + (f", text {index % 2 + 1}" if self.paired else "")

    def shapes(self, index: int) -> Mapping[str, Dims]:
        return {name: (1, self._lengths[index])[-rank:] for name, rank in self._ranks.items()}

    def kind(self, index: int) -> Hashable | None:
        return self._lengths[index] if min(self._ranks.values()) > 1 else None

    def fill(self, index: int, name: str, out: Array) -> None:
        length = out.shape[-1]
        encoded = self._tokenizer.encode(self._texts[index], length)
        role = self._roles[name]
        by_role = {"ids": encoded.ids, "mask": encoded.attention_mask, "types": encoded.type_ids}
        values = by_role.get(role, range(length))
        out[...] = self._tokenizer.padding_id if role == "ids" else 0
        out[..., : len(values)] = np.array(values[:length])
        if role == "padding":
            out[...] = np.arange(length) >= len(encoded)

    def describe(self, path: PathLike) -> str:
        kind = "pairs of texts" if isinstance(self._texts[0], tuple) else "texts"
        if self.paired:
            origin = f"texts from {path}: {len(self) // 2} pairs, read apart and"
        else:
            origin = f"lines from {path}: {kind}"
        lengths = " or ".join(map(str, sorted(set(self._lengths))))
        return f"{origin} padded to {lengths} tokens" + (f", {self._cut} of them cut" if self._cut else "")


def roles_of(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Return what each input of a text model takes, by its name."""
    roles = {}
    for spec in inputs:
        name = spec.name.lower()
        if len(spec.shape) not in (1, 2):
            continue
        if is_mask(name):
            roles[spec.name] = "padding" if "pad" in name else "mask"
        elif "int" in spec.dtype:
            roles[spec.name] = "types" if re.search("type|segment", name) else "places" if "position" in name else "ids"
    return roles


def _roles(inputs: Sequence[TensorSpec]) -> dict[str, str]:
    """Return the roles, if one input takes the ids and none is left without data."""
    roles = roles_of(inputs)
    candidates = [name for name, role in roles.items() if role == "ids"]
    ids = "input_ids" if "input_ids" in candidates else candidates[0] if len(candidates) == 1 else None
    if ids is None:
        found = listing(f"{spec.name} ({spec.dtype} {show(spec.shape)})" for spec in inputs)
        raise InputError(
            f"--text needs one integer input for the token ids, and the model has {found}. Name them input_ids, "
            "attention_mask and token_type_ids, give the others a value with --feed, or use --data."
        )
    if unfilled := [spec.name for spec in inputs if spec.name != ids and roles.get(spec.name, "ids") == "ids"]:
        options = " and ".join(f"--feed {name}:VALUE" for name in unfilled)
        raise InputError(f"--text leaves inputs without data. Add {options}.")
    return roles
