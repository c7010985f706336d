"""Everything that a program can rely on, as lines of text. A later release must have every line of an earlier one."""

import dataclasses
import inspect
import typing

import click

import trtkit
from tests.support.stored import unpacked
from trtkit.cli import group

PROFILE = unpacked("profiles") / "resnet50.int8.profile.json"
DATA = ("--images", "images", "--preprocess", "yolo")
COMMAND_LINES = [
    ("build", "model.onnx", "--int8", "--fp16", "--method", "max", *DATA),
    ("build", "model.onnx", "--fp16", "-o", "other.trt", "--max-error", "1e-9", *DATA),
    ("quantize", "model.onnx", "-o", "int8.onnx", "--method", "max", *DATA),
    ("dump-tensors", "model.onnx", "-o", "dump", "--runtime", "onnxruntime", *DATA),
    ("compare", "model.onnx", "int8.onnx", *DATA),
    ("profile", PROFILE, "--baseline", PROFILE),
    ("inspect", "model.onnx"),
    ("inspect", "model.trt"),
    ("doctor",),
]
# Their keys are the names of nodes, tensors, operators or packages, or are documented as private.
FREE_KEYS = {"key", "packages", "operators", "activations", "weights", "fp32_nodes", "float_nodes", "skipped"}


def python_names():
    for name in trtkit.__all__:
        item = getattr(trtkit, name)
        yield name
        if inspect.isfunction(item):
            yield from _parameters(name, item)
            yield from _attributes(f"{name}()", hints(item).get("return"))
            continue
        yield from (f"{name} is a {base.__name__}" for base in item.__mro__[1:] if issubclass(item, Exception))
        yield from _parameters(name, item.__init__)
        yield from _attributes(name, item)
        for member, value in inspect.getmembers(item):
            if not member.startswith("_") and not hasattr(Exception, member):
                yield f"{name}.{member}"
                if inspect.isfunction(value):
                    yield from _parameters(f"{name}.{member}", value)


def hints(item):
    return typing.get_type_hints(item, localns={name: getattr(trtkit, name) for name in trtkit.__all__})


def _parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = parameter.default
        shown = f"{type(default).__name__}()" if dataclasses.is_dataclass(default) else repr(default)
        place = f" at {index}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({parameter.name}{'' if default is parameter.empty else f'={shown}'}){place}"


def _attributes(path, kind):
    for inner in typing.get_args(kind):
        yield from _attributes(path, inner)
    if dataclasses.is_dataclass(kind):
        for name, hint in hints(kind).items():
            if not name.startswith("_"):
                yield f"{path}.{name}"
                yield from () if kind in typing.get_args(hint) else _attributes(f"{path}.{name}", hint)


def flags():
    for name, command in group.commands.items():
        for parameter in command.params:
            if isinstance(parameter, click.Option):
                kind = "switch" if parameter.is_flag else "repeatable" if parameter.multiple else "value"
                for spelling in (*parameter.opts, *parameter.secondary_opts):
                    yield f"{name} {spelling} ({kind})"
                    if parameter.multiple:
                        yield f"{name} {spelling} (value)"
                    yield from (f"{name} {spelling} {choice}" for choice in getattr(parameter.type, "choices", ()))


def json_keys(cli):
    for line in COMMAND_LINES:
        printed = cli(*line, "--json").json
        yield from _keys(f"{line[0]} exit {printed['exit_code']}: ", printed)


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(path, item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}{key}"
            if key not in FREE_KEYS:
                yield from _keys(f"{path}{key}.", item)
