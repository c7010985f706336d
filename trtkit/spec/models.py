"""The ways to name a model. It imports nothing slow."""

import os
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike

# A Path has one slash after the colon, and on Windows that is a backslash.
_SCHEME = re.compile(r"\s*hf:[/\\]+", re.IGNORECASE)
_PART = r"\w[\w.-]*"
_NAME = re.compile(rf"({_PART}/{_PART})(?:@({_PART}))?(?:/(.+\.onnx))?", re.ASCII)


class _Proto(Protocol):
    def SerializeToString(self) -> bytes: ...


class _Module(Protocol):
    @property
    def state_dict(self) -> Any: ...


Model = PathLike | _Proto | _Module
"""A file, a folder, `hf://OWNER/NAME`, an `onnx.ModelProto`, a torch module or an exported program."""


@dataclass(frozen=True)
class HubName:
    """`hf://OWNER/NAME[@REVISION][/FILE.onnx]`, a model on the Hugging Face hub."""

    repository: str
    revision: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        return f"hf://{self.repository}" + (f"@{self.revision}" if self.revision else "")


def is_hub_name(model: PathLike) -> bool:
    return bool(_SCHEME.match(os.fspath(model)))


def hub_name(model: PathLike) -> HubName:
    text = _SCHEME.sub("", os.fspath(model), count=1).replace("\\", "/").strip().rstrip("/")
    if not (match := _NAME.fullmatch(text)):
        raise InputError(f"hf://{text} should look like hf://OWNER/NAME, with any @REVISION and /FILE.onnx after it.")
    return HubName(*match.groups())


def default_engine(model: Path) -> Path:
    """Return an engine's default path: beside a file, and for a folder or a hub name in the working directory."""
    if is_hub_name(model):
        name = hub_name(model)
        parts = PurePosixPath(name.file).with_suffix("").parts if name.file else ()
        return Path("-".join([name.repository.partition("/")[2], *(part for part in parts if part != "onnx")]) + ".trt")
    if os.path.isdir(model):  # noqa: PTH112
        return Path(f"{Path(os.path.abspath(model)).name or 'model'}.trt")  # noqa: PTH100  (a link keeps its name)
    return model.with_suffix(".trt")
