"""Options whose text may hold a path beside something else. In trtkit.toml, that path starts from the file's folder."""

import os
from pathlib import Path
from typing import Any, get_args

import click

from trtkit.core.errors import InputError
from trtkit.core.names import split_name
from trtkit.spec.data import Preset
from trtkit.spec.transforms import TransformFile


class WithPath(click.ParamType):  # type: ignore[type-arg]  # generic only in later releases of click
    """A value that may hold a path. `separator` goes between a key and its value, where trtkit.toml has a table."""

    separator = ":"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self.within(Path(), value) if isinstance(value, str) else value

    def within(self, folder: Path, text: str) -> object:
        raise NotImplementedError


class NamedFolder(WithPath):
    """`DIR` or `NAME=DIR`, as a name, which may be empty, and a path."""

    name, separator = "[NAME=]DIR", "="

    def within(self, folder: Path, text: str) -> tuple[str, Path]:
        name, _, path = text.partition("=")
        if os.path.exists(folder / text) or not path.strip():  # noqa: PTH110
            return "", folder / text
        # A shell leaves a tilde alone after the equals sign.
        return name.strip().strip("'\""), folder / os.path.expanduser(path.strip())  # noqa: PTH111


class NamedValue(WithPath):
    name = "NAME:VALUE"

    def within(self, folder: Path, text: str) -> str:
        name, value = split_name(text)
        if not (name and value.strip().lower().endswith(".npy")):
            return text
        return f"{name}:{folder / os.path.expanduser(value.strip())}"  # noqa: PTH111


class FileOrName(WithPath):
    name = "FILE|NAME"

    def within(self, folder: Path, text: str) -> Path | str:
        return folder / text if os.path.exists(folder / text) else text  # noqa: PTH110


class PresetOrFile(WithPath):
    choices = get_args(Preset)
    name = "|".join([*choices, "FILE.py[:NAME]"])

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str:
        return self.name

    def within(self, folder: Path, text: str) -> str | TransformFile:
        if file := TransformFile.parse(text):
            return TransformFile(folder / file.path, file.name)
        if text.strip().lower() not in self.choices:
            raise InputError(f"--preprocess '{text}' is not one of {', '.join(self.choices)}, or a FILE.py.")
        return text.strip().lower()
