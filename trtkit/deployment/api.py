"""`trtkit.export`: the files with which Triton, DeepStream or Ultralytics runs an engine."""

import hashlib
import logging
import os
import re
import shlex
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from trtkit.core import files, sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.messages import Lines
from trtkit.core.names import listing
from trtkit.core.record import Record, is_engine, read_record
from trtkit.data.images.folder import ahead_of
from trtkit.deployment.deepstream import nvinfer_config, nvinfer_obstacles
from trtkit.deployment.interface import Interface
from trtkit.deployment.triton import LABELS, triton_config, triton_obstacles
from trtkit.deployment.ultralytics import ultralytics_header
from trtkit.execution.outputs import require_outputs
from trtkit.runtime.inference.header import split_header
from trtkit.sources.info_files import Names, read_names
from trtkit.spec.build import built_with
from trtkit.spec.data import FoundImages, ImageFolder, Preprocess, is_default
from trtkit.spec.options import BuilderOptions, is_python

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Export:
    """The result of `export`. `differences` has each way in which nvinfer will not give the engine what trtkit does."""

    engine: Path
    files: tuple[Path, ...]
    built_for: str | None
    differences: tuple[str, ...]


def export(
    engine: PathLike,
    *,
    triton: PathLike | None = None,
    deepstream: PathLike | None = None,
    ultralytics: PathLike | None = None,
    name: str | None = None,
    names: Names = None,
    options: BuilderOptions = BuilderOptions(),
    force: bool = False,
) -> Export:
    """Add an engine to the model repository `triton` as `name`, or write nvinfer's configuration to `deepstream`.

    `ultralytics` gets the engine with that package's header. `names` are the classes', by default the record's.
    An engine that the server could not run is refused. A file that holds something else is replaced only with `force`.
    An engine with a record needs no GPU. Of `options`, only `backend`, `device` and `plugins` matter.
    """
    engine = Path(engine)
    if triton is None and deepstream is None and ultralytics is None:
        raise InputError("Say where the engine goes: --triton DIR, --deepstream FILE or --ultralytics FILE.")
    if name is not None and triton is None:
        raise InputError("--name names a model in Triton's repository. Add --triton.")
    content = files.read_bytes(engine)
    if not is_engine(engine):
        raise InputError(sniff.explain(engine) if sniff.kind(engine) != "unknown" else f"{engine} is not an engine.")
    header, serialized = split_header(content, str(engine))
    record = read_record(engine, hashlib.sha256(content).hexdigest())
    name = engine.stem if name is None else name
    if triton is not None and not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(
            f"'{name}' cannot name a model's folder and URL. Give a --name of letters, digits, '.', '_' and '-'."
        )
    preprocess = None if deepstream is None else _preprocessing(engine, record)
    folder = None if triton is None else Path(triton) / name

    stated = record.info.class_names if record and record.info else ()
    classes = read_names(names) or stated or (record.class_names if record else ())
    written: dict[Path, bytes] = {}
    differences: list[str] = []
    with ExitStack() as stack:
        interface = Interface(engine, record, options, stack)
        back, (first, *others) = interface.ends.back, interface.outputs
        count = back.classes if back else first.shape[1] if len(first.shape) == 2 and not others else len(stated)
        if names and count and count > 1 and count != len(classes):
            raise InputError(f"--names gives {len(classes)} names, and the model has {count} classes.")
        obstacles = list(_obstacles(interface, folder, deepstream is not None))
        obstacles += triton_obstacles(interface) if folder else ()
        obstacles += nvinfer_obstacles(interface) if preprocess else ()
        if obstacles:
            raise InputError(Lines(obstacles))
        if folder:
            written[folder / "1" / "model.plan"] = serialized
            written[folder / "config.pbtxt"] = triton_config(name, interface, classes).encode()
            if classes:
                written[folder / LABELS] = "".join(f"{' '.join(each.split())}\n" for each in classes).encode()
        if deepstream is not None and preprocess:
            labels = Path(deepstream).with_suffix(".labels.txt")
            text, listed, differences = nvinfer_config(deepstream, interface, preprocess, classes, labels.name)
            files.require_distinct([deepstream], written)
            written[Path(deepstream)] = text.encode(errors="surrogateescape")
            written |= {labels: listed.encode()} if listed else {}
            if not (listed or interface.ends.back):
                log.info("nvinfer only attaches these outputs to each frame. For boxes, build with --decode.")
        if ultralytics is not None:
            files.require_distinct([ultralytics], written)
            written[Path(ultralytics)] = ultralytics_header(interface, classes, built_with(record).data) + serialized
            if Path(ultralytics).suffix != ".engine":
                log.warning("Ultralytics takes a file for an engine only if its name ends in .engine.")
            if any(-1 in spec.shape for spec in interface.inputs):
                log.warning("Ultralytics gives a dynamic engine pictures of other sizes, unless it has rect=False.")
    require_outputs(written, [engine, options, names if isinstance(names, str | os.PathLike) else None])
    for path, new in written.items():
        if path.exists() and not force and files.read_bytes(path) != new:
            raise InputError(
                f"{path} exists, and holds something else. Pass --force to replace it. Nothing was written."
            )
    for path, new in written.items():
        files.write(path, new)
    if (record.target.backend if record else header.backend) == "rtx":
        log.warning(
            "This is a TensorRT-RTX engine, which loads in neither Triton nor DeepStream, nor Ultralytics. "
            "Build it again with --backend tensorrt, on the GPU and with the TensorRT that will serve it."
        )
    for warning in (*(_triton_flags(interface) if folder else ()), *differences):
        log.warning("%s", warning)
    return Export(engine, tuple(written), str(record.target) if record else None, tuple(differences))


def _preprocessing(engine: Path, record: Record | None) -> Preprocess:
    """Return what turns a picture into the engine's own input."""
    if record and record.ends.front:
        return ahead_of(record.ends.front, Preprocess())
    spec = built_with(record)
    data, stated = spec.data, spec.info and spec.info.preprocessing
    given = getattr(data, "preprocess", None)
    if not isinstance(data, ImageFolder) and (given is None or is_default(given)):
        given = stated and Preprocess(**stated)
    if not isinstance(given, Preprocess):
        raise InputError(
            f"No record of {engine} says how a picture becomes its input, and nvinfer must be told. "
            "Build it with the picture options, such as --preprocess imagenet."
        )
    return given


def _obstacles(interface: Interface, folder: Path | None, nvinfer: bool) -> Iterator[str]:
    """Yield each reason, apart from its inputs and outputs, why the engine would not be served, with its remedy."""
    record, plugins = interface.record, interface.plugins
    if record and record.timing_only:
        yield "The engine was calibrated on random data, so its answers mean nothing. Build it with real data."
    for plugin in filter(is_python, plugins):
        yield (
            f"Neither Triton nor DeepStream loads the Python plugin {plugin}. "
            "Build with the plugin as a shared library, or with ONNX's own operators in its place."
        )
    if nvinfer:
        spec = built_with(record)
        if len(libraries := [plugin for plugin in plugins if not is_python(plugin)]) > 1:
            yield f"nvinfer loads one library, and the engine has {listing(libraries)}. Link them, and build again."
        if isinstance(spec.data, FoundImages) and spec.data.others:
            yield spec.data.question("--deepstream", "Build the engine again with")
        if spec.options.version_compatible:
            yield "nvinfer does not load a version-compatible engine. Build it without --version-compatible."
    versions = [int(path.name) for path in folder.glob("*/") if path.name.isdecimal()] if folder else []
    if (latest := max(versions, default=1)) > 1:
        yield (
            f"Triton would serve version {latest} in {folder}, and not this engine, which is version 1. "
            "Remove the later versions, or give another --name."
        )


def _triton_flags(interface: Interface) -> Iterator[str]:
    """Yield the flags that the server must be started with, since a model's configuration cannot say it."""
    if plugins := interface.plugins:
        yield f"Start Triton with --backend-config={shlex.quote('tensorrt,plugins=' + ';'.join(plugins))}."
    if built_with(interface.record).options.version_compatible:
        yield "Start Triton with --backend-config=tensorrt,version-compatible=true."
