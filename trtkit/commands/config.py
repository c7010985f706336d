"""trtkit.toml: named builds with shared defaults. Its keys are the options of `trtkit build`, without the dashes."""

import logging
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from trtkit.builder import BuildResult, run_build
from trtkit.commands.build_arguments import PARAMETERS, to_spec
from trtkit.commands.data_options import PICTURE_OPTIONS
from trtkit.commands.named_paths import WithPath
from trtkit.core import files
from trtkit.core.errors import GateError, InputError, TrtkitError
from trtkit.core.files import PathLike
from trtkit.core.messages import Lines
from trtkit.core.names import select, suggest
from trtkit.execution.outputs import require_inputs_kept
from trtkit.pipeline.matrix import Matrix, matrix_of
from trtkit.pipeline.preflight.requirements import inputs_of
from trtkit.spec.build import BuildSpec
from trtkit.spec.models import is_hub_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

log = logging.getLogger(__name__)

FORMAT, VERSION = "trtkit.config", 1

OptionValues = dict[str, Any]
"""Options' values by parameter name, as click would give them."""

_KEYS = {parameter.opts[-1].removeprefix("--"): parameter for parameter in PARAMETERS.values()}
_SECTIONS = ("format", "version", "defaults", "builds")
# Choosing one of two alternatives sets aside what a lower level said about the other.
_DISPLACES = {
    "images": ("data", "text", "tokenizer", "range"),
    "data": ("images", "text", "tokenizer", "range", *PICTURE_OPTIONS),
    "text": ("images", "data", "range", *PICTURE_OPTIONS),
    "range": ("images", "data", "text", "tokenizer", *PICTURE_OPTIONS),
    "val_images": ("val_data", "val_text"),
    "val_data": ("val_images", "val_text"),
    "val_text": ("val_images", "val_data"),
    "fp16": ("bf16",),
    "bf16": ("fp16",),
}


@files.protecting()
def build_config(
    path: PathLike = "trtkit.toml", *, only: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
) -> dict[str, BuildResult]:
    """Run the builds in a trtkit.toml, or those whose names match a glob in `only`, and return them by name.

    `overrides` takes the file's keys and values, with paths relative to the working directory. A missed gate does not
    stop the other builds: it is raised at the end, with the builds that passed as its `result`.
    """
    return run_builds(_chosen(path, only, overrides))


@files.protecting()
def list_builds(
    path: PathLike = "trtkit.toml", *, only: Sequence[str] = (), overrides: Mapping[str, Any] | None = None
) -> Matrix:
    """Return the builds that `build_config` would run, each with a key for a cache of its engine."""
    return matrix_of(_chosen(path, only, overrides))


def _chosen(path: PathLike, only: Sequence[str], overrides: Mapping[str, Any] | None) -> dict[str, BuildSpec]:
    with _within("overrides"):
        given = _read_table(overrides or {}, Path())
    return read_builds(Path(path), [only] if isinstance(only, str) else only, given)


def read_builds(path: Path, only: Sequence[str], given: OptionValues) -> dict[str, BuildSpec]:
    """Return the specs by build name. The keys of every build are checked, chosen or not."""
    document = _read_document(path)
    with _within(f"{path}, [defaults]"):
        defaults = _read_table(document.get("defaults", {}), path.parent)
    tables = {}
    for name, table in document["builds"].items():
        with _within(f"{path}, [builds.{name}]"):
            if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
                raise InputError("The name is also the engine's file name. Use letters, digits, '.', '_' and '-'.")
            tables[name] = _read_table(table, path.parent)
    builds = {}
    for name in select(only or ["*"], list(tables), "--only", f"build in {path}"):
        with _within(f"{path}, [builds.{name}]"):
            values = _merge({"output": path.parent / f"{name}.trt"}, defaults, tables[name], given)
            if "model" not in values:
                raise InputError('There is no model. Add model = "FILE.onnx".')
            builds[name] = to_spec(values)
    _require_distinct_outputs(builds)
    _require_inputs_kept(builds)
    return builds


def run_builds(builds: Mapping[str, BuildSpec]) -> dict[str, BuildResult]:
    results, missed = {}, []
    for number, (name, spec) in enumerate(builds.items(), 1):
        log.info("Build '%s', %d of %d", name, number, len(builds))
        try:
            with _within(f"Build '{name}'"):
                results[name] = run_build(spec)
        except GateError as error:
            missed.append(str(error))
    if missed:
        raise GateError(Lines(missed), results)
    return results


@contextmanager
def _within(place: str) -> Iterator[None]:
    """Say where an error arose, and keep its type and so its exit code."""
    try:
        yield
    except TrtkitError as error:
        error.args = (f"{place}: {error}",)
        raise


def _read_document(path: Path) -> dict[str, Any]:
    text = files.read_text(path)
    files.protect(path)
    try:
        document: dict[str, Any] = tomllib.loads(text)
    except ValueError as error:
        hint = " Write paths with / or in 'single quotes'." if re.search(r'"[^"\n]*\\', text) else ""
        hint += " Replace its non-breaking spaces with plain ones." if "\N{NO-BREAK SPACE}" in text else ""
        raise InputError(f"{path} is not valid TOML: {error}.{hint}") from error
    except RecursionError as error:
        raise InputError(f"{path} nests too deeply to be read.") from error
    version = document.get("version", 1)
    if document.get("format", FORMAT) != FORMAT or type(version) is not int or version < 1:
        raise InputError(f'{path} is not a trtkit.toml, which starts with format = "{FORMAT}" and version = {VERSION}.')
    if version > VERSION:
        raise InputError(f"{path} has version {version}, and this trtkit reads up to {VERSION}. Upgrade trtkit.")
    for key in document:
        if key not in _SECTIONS:
            advice = "Put it under [defaults]." if _spelling(key) in _KEYS else suggest(key, _SECTIONS)
            raise InputError(f"{path}: Unknown key '{key}' at the top. {advice}")
    if not isinstance(document.get("builds"), dict) or not document["builds"]:
        raise InputError(f"{path} has no builds. Add a table such as [builds.NAME], with a model.")
    return document


def _spelling(key: str) -> str:
    return key.strip().replace("_", "-")


def _read_table(table: object, folder: Path) -> OptionValues:
    if not isinstance(table, Mapping):
        raise InputError("This should be a table of options, under a heading such as [builds.NAME].")
    values = {}
    for key, value in table.items():
        parameter = _KEYS.get(_spelling(key))
        if parameter is None:
            raise InputError(f"Unknown key '{key}'. {suggest(key, _KEYS)}")
        if parameter.name in values:
            raise InputError(f"'{key}' is given twice, in two spellings. Keep one.")
        values[str(parameter.name)] = _read_value(key, value, parameter, folder)
    return values


def _read_value(key: str, value: object, parameter: click.Parameter, folder: Path) -> object:
    if isinstance(parameter, click.Option) and parameter.is_flag:
        if not isinstance(value, bool):
            raise InputError(f"'{key}' must be true or false, with no quotes, not {value!r}.")
        return value

    def convert(text: str) -> object:
        if isinstance(parameter.type, WithPath):
            return parameter.type.within(folder, text)
        if parameter.name == "model" and is_hub_name(text):
            return Path(text)
        try:
            return parameter.type(str(folder / text) if isinstance(parameter.type, click.Path) else text)
        except click.BadParameter as error:
            raise InputError(f"'{key}' has a bad value: {error.message}") from error

    if not parameter.multiple:
        return convert(_text(key, value))
    if isinstance(value, Mapping):
        separator = parameter.type.separator if isinstance(parameter.type, WithPath) else ":"
        # TOML's true and false are values of an input too.
        items = {
            name: int(item) if isinstance(item, bool) and key in ("feed", "freeze") else item
            for name, item in value.items()
        }
        return tuple(convert(f"{name}{separator}{_text(key, item)}") for name, item in items.items())
    return tuple(convert(_text(key, item)) for item in (value if isinstance(value, list | tuple) else [value]))


def _text(key: str, value: object) -> str:
    """Return a value as it would be typed after its option. A list of numbers gets commas."""
    if isinstance(value, list | tuple) and value and all(type(item) in (int, float) for item in value):
        return ",".join(map(str, value))
    if isinstance(value, bool) or not isinstance(value, str | int | float | Path):
        raise InputError(f"'{key}' takes text or a number there, not {value!r}.")
    if not str(value).strip() or "\0" in str(value):
        raise InputError(f"'{key}' cannot be {value!r}. Give it a value, or leave it out.")
    return str(value).strip()


def _merge(*levels: OptionValues) -> OptionValues:
    merged: OptionValues = {}
    for level in levels:
        displaced = {other for name, value in level.items() if value for other in _DISPLACES.get(name, ())}
        merged = {name: value for name, value in merged.items() if name not in displaced} | level
    return merged


def _require_distinct_outputs(builds: Mapping[str, BuildSpec]) -> None:
    writers: dict[Path, str] = {}
    for name, spec in builds.items():
        for path in map(Path, filter(None, (spec.output, spec.save_onnx))):
            if (other := writers.setdefault(path.resolve(), name)) != name:
                raise InputError(
                    f"The builds '{other}' and '{name}' would both write {path}. "
                    "Give each its own file, or pick one with --only."
                )


def _require_inputs_kept(builds: Mapping[str, BuildSpec]) -> None:
    """Refuse a build that replaces what another reads.

    One may, however, start from the model that an earlier one saves.
    """
    specs = list(builds.values())
    for index, (name, spec) in enumerate(builds.items()):
        saved = spec.save_onnx and Path(spec.save_onnx).resolve()
        read: list[object] = []
        for place, other in enumerate(specs):
            if place != index:
                follows = place > index and other.model.resolve() == saved
                read += [
                    each for each in (*inputs_of(other), *other.cache_files) if not (follows and each is other.model)
                ]
        with _within(f"Build '{name}'"):
            require_inputs_kept(spec.written, read)
