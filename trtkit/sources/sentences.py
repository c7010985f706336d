"""The steps that follow the encoder in a sentence-transformers model, as a torch module."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from trtkit.core.errors import InputError
from trtkit.core.serialization import read_json

# By the key that older files have for each, in the order in which sentence-transformers joins them.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "Sigmoid", "SiLU")
_LOWEST = -1e4  # below any hidden state, and finite in FP16


class SentenceEmbedder(torch.nn.Module):  # type: ignore[misc]
    """Pools the tokens' states in each of the `modes`, and applies the dense layers and the normalization."""

    def __init__(self, modes: list[str], steps: list[Any]) -> None:
        super().__init__()
        self.modes, self.steps = modes, torch.nn.Sequential(*steps)

    @classmethod
    def of(cls, folder: Path, source: str) -> "SentenceEmbedder | None":
        """Return what a folder's modules.json lists after the encoder, or None if that is nothing."""
        listed = read_json(folder / "modules.json")[1:] if (folder / "modules.json").is_file() else []
        modes, steps = [], []
        for index, module in enumerate(listed):
            library, _, kind = module["type"].rpartition(".")
            place, known = folder / module["path"], library.startswith("sentence_transformers.")
            if known and kind == "Pooling" and not index:
                modes = _modes(read_json(place / "config.json"))
            elif known and kind == "Dense" and index:
                steps += _dense(place, source)
            elif known and kind == "Normalize" and index:
                steps.append(_Normalize())
            else:
                raise InputError(
                    f"{source} has a step {module['type']}, which trtkit cannot export. Give an ONNX file."
                )
        return cls(modes, steps) if listed else None

    def forward(self, states: Any, mask: Any) -> Any:
        mask = mask.unsqueeze(-1).to(states.dtype)
        pooled = [_pool(mode, states, mask) for mode in self.modes]
        return self.steps(torch.cat(pooled, -1) if len(pooled) > 1 else pooled[0])


class _Normalize(torch.nn.Module):  # type: ignore[misc]
    def forward(self, vectors: Any) -> Any:
        return torch.nn.functional.normalize(vectors, dim=-1)


def _modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [mode for key, mode in _POOLINGS.items() if config.get(f"pooling_mode_{key}")]
    modes = [named] if isinstance(named, str) else list(named)
    if not modes or {*modes} - {*_POOLINGS.values()}:
        raise ValueError(f"its pooling is {named or 'not given'}")
    return modes


def _pool(mode: str, states: Any, mask: Any) -> Any:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, _LOWEST).amax(1)
    if mode == "weightedmean":
        mask = mask * torch.ones_like(mask).cumsum(1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    count = mask.sum(1).clamp(min=1)
    return (states * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


def _dense(folder: Path, source: str) -> list[Any]:
    config = read_json(folder / "config.json")
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in _ACTIVATIONS or not (folder / "model.safetensors").is_file():
        raise InputError(
            f"{folder.name} of {source} needs code or a pickle, which trtkit never runs. Give an ONNX file."
        )
    layer = torch.nn.Linear(config["in_features"], config["out_features"], config.get("bias", True))
    weights = load_file(folder / "model.safetensors")
    layer.load_state_dict({name.removeprefix("linear."): value for name, value in weights.items()})
    return [layer, getattr(torch.nn, activation)()]
