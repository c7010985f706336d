"""What a model's own files say of its inputs and outputs."""

import re
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ModelInfo:
    """What a model's files say, before any option overrides it. `sources` names each field's file, from the model's.

    `preprocessing` holds the fields of a `Preprocess`, and `unusable` says why a file could not give a field.
    `picture_size` is the height and the width. `shapes` is the default profile, as `--shape` takes it, for sizes that
    the model leaves open. `ignored` says which files were passed over, and why.
    """

    preprocessing: dict[str, Any] | None = field(default=None, hash=False)
    picture_size: tuple[int, int] | None = None
    tokenizer: str | None = None
    max_tokens: int | None = None
    pooling: str | None = None
    shapes: tuple[str, ...] = ()
    task: str | None = None
    class_names: tuple[str, ...] = ()
    sources: dict[str, str] = field(default_factory=dict, hash=False)
    unusable: dict[str, str] = field(default_factory=dict, hash=False)
    ignored: tuple[str, ...] = ()

    @property
    def pooling_mode(self) -> str:
        """The pooling's short name, as for a vector of unit length."""
        return re.sub(" sqrt len| tokens?", "", self.pooling or "")
