"""`trtkit.export`: the files with which Triton or DeepStream serves an engine."""

import hashlib
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.options import BuilderOptions
from trtkit.core.record import Record, is_engine, read_record
from trtkit.data.byte_data import as_bytes
from trtkit.data.sources import ImageFolder, Preprocess
from trtkit.deployment.deepstream import nvinfer_config
from trtkit.deployment.interface import interface_of
from trtkit.deployment.triton import triton_config
from trtkit.execution.outputs import require_outputs
from trtkit.pipeline.spec import BuildSpec
from trtkit.runtime.header import split_header
from trtkit.runtime.plugin_files import is_python

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """`differences` has each way in which nvinfer will not give the engine what trtkit does."""

    engine: Path
    files: tuple[Path, ...]
    built_for: str | None
    differences: tuple[str, ...]


def export(
    engine: PathLike,
    *,
    triton: PathLike | None = None,
    deepstream: PathLike | None = None,
    name: str | None = None,
    options: BuilderOptions = BuilderOptions(),
    force: bool = False,
) -> Export:
    """Add an engine to the model repository `triton` as `name`, or write nvinfer's configuration to `deepstream`.

    A file that holds something else is replaced only with `force`. An engine with a record needs no GPU. Of `options`,
    only `backend`, `device` and `plugins` matter.
    """
    engine = Path(engine)
    if triton is None and deepstream is None:
        raise InputError("Say where the engine goes: --triton DIR or --deepstream FILE.")
    if name is not None and triton is None:
        raise InputError("--name names a model in Triton's repository. Add --triton.")
    content = files.read_bytes(engine)
    if not is_engine(engine):
        raise InputError(sniff.explain(engine) if sniff.kind(engine) != "unknown" else f"{engine} is not an engine.")
    header, plan = split_header(content, str(engine))
    record = read_record(engine, hashlib.sha256(content).hexdigest())
    name = engine.stem if name is None else name
    if triton is not None and not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(
            f"'{name}' cannot name a model's folder and URL. Give a --name of letters, digits, '.', '_' and '-'."
        )
    preprocess = None if deepstream is None else _preprocessing(engine, record)

    interface = interface_of(engine, record, options)
    written: dict[Path, bytes] = {}
    differences: list[str] = []
    if triton is not None:
        folder = Path(triton) / name
        written = {folder / "1" / "model.plan": plan, folder / "config.pbtxt": triton_config(name, interface).encode()}
        _warn_of_later_versions(folder)
    if deepstream is not None and preprocess and record:
        # nvinfer reads a path as relative to its configuration, so the two can move together.
        relative = Path(os.path.relpath(engine.resolve(), Path(deepstream).resolve().parent)).as_posix()
        text, differences = nvinfer_config(relative, interface, preprocess, record.precision)
        files.require_distinct([deepstream], written)
        written[Path(deepstream)] = text.encode(errors="surrogateescape")
    require_outputs(written, [engine, options])
    for path, new in written.items():
        if path.exists() and not force and files.read_bytes(path) != new:
            raise InputError(
                f"{path} exists, and holds something else. Pass --force to replace it. Nothing was written."
            )
    for path, new in written.items():
        files.write(path, new)
    for warning in (*_cautions(record.target.backend if record else header.backend, record, options), *differences):
        log.warning("%s", warning)
    return Export(engine, tuple(written), str(record.target) if record else None, tuple(differences))


def _preprocessing(engine: Path, record: Record | None) -> Preprocess:
    """What turns a picture into the engine's own input."""
    spec = BuildSpec.recorded(record) if record else None
    data = spec.data if spec else None
    if not (spec and isinstance(data, ImageFolder) and isinstance(data.preprocess, Preprocess)):
        raise InputError(
            f"No record of {engine} says how a picture becomes its input, and nvinfer must be told. "
            "Build it with --images and the picture options, such as --preprocess imagenet."
        )
    if spec.precision.input_type == "uint8":
        data = as_bytes(data)
    assert isinstance(data, ImageFolder) and isinstance(data.preprocess, Preprocess)
    return data.preprocess


def _warn_of_later_versions(folder: Path) -> None:
    if later := [path.name for path in folder.glob("*/") if path.name.isdecimal() and int(path.name) > 1]:
        log.warning(
            "Triton serves the latest version, which in %s is %s and not this one.", folder, max(later, key=int)
        )


def _cautions(backend: str | None, record: Record | None, options: BuilderOptions) -> Iterator[str]:
    if backend == "rtx":
        yield (
            "This is a TensorRT-RTX engine, which loads in neither Triton nor DeepStream. "
            "Build it again with --backend tensorrt, on the GPU and with the TensorRT that will serve it."
        )
    for plugin in record.plugins if record else options.plugins:
        if is_python(plugin):
            yield f"Neither Triton nor DeepStream loads the Python plugin {plugin}."
        else:
            ways = "Triton by --backend-config=tensorrt,plugins=FILE, and nvinfer by custom-lib-path"
            yield f"The server must load {plugin}: {ways}."
    if record and record.settings.get("options", {}).get("version_compatible"):
        yield "Triton loads a version-compatible engine only with --backend-config=tensorrt,version-compatible=true."
    if record and record.timing_only:
        yield "The engine was calibrated on random data, so its answers mean nothing. Do not serve it."
