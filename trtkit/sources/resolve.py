"""Turning whatever names a model into the path of its file. For a file, it imports nothing slow."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from trtkit.core import files
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.core.serialization import digest_of
from trtkit.core.shapes import Shapes
from trtkit.sources import store
from trtkit.sources.layout import choose_graph, configuration_files, export_weights
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import Data
from trtkit.spec.models import Model, hub_name, is_hub_name

log = logging.getLogger(__name__)


def resolve(model: PathLike) -> Path:
    """Return the ONNX file of a folder or a hub name, downloaded or exported if need be. A file stands for itself."""
    if is_hub_name(model):
        from trtkit.sources.hub import download

        found = download(name := hub_name(model))
        return Path(found.folder, found.graph) if found.graph else _exported(Path(found.folder), found.files, str(name))
    if not os.path.isdir(folder := Path(model)):  # noqa: PTH112
        return folder
    listed = _files_in(folder)
    # A training run keeps its checkpoints, and a project its other models, further down.
    near = [file for file in listed if "/" not in file.removeprefix("onnx/")]
    if graph := choose_graph(near, str(folder)) or ("config.json" not in listed and choose_graph(listed, str(folder))):
        log.info("The model is %s.", folder / graph)
        return folder / graph
    return _exported(folder, listed, str(folder))


def resolve_unless_dump(source: PathLike) -> Path:
    """Resolve a source that may also be a folder of tensors, which stands for itself."""
    if os.path.isdir(source):  # noqa: PTH112
        listed = _files_in(Path(source))
        graphs = any(file.lower().endswith(".onnx") for file in listed)
        if "tensor_summary.json" in listed or not (graphs or "config.json" in listed):
            return Path(source)
    return resolve(source)


def resolved(spec: BuildSpec) -> BuildSpec:
    """Return the spec with its model's file, and the destination that the model's name gave it."""
    file = resolve(spec.model)
    return spec if file == spec.model else replace(spec, model=file, output=spec.destination)


def as_path(model: Model, data: Data, shapes: Shapes) -> tuple[Path, Data]:
    """Return a path for any model, after writing one that is in memory to the cache, and the data to go on with."""
    if isinstance(model, str | os.PathLike):
        return Path(model), data
    from trtkit.sources.objects import save_object

    return save_object(model, data, shapes)


def output_for(model: Model, output: PathLike | None) -> PathLike | None:
    """Return the engine's path. That of a model in memory is by default named after its class."""
    if output is not None or isinstance(model, str | os.PathLike):
        return output
    name = type(model).__name__
    return f"{'model' if name in ('ModelProto', 'ExportedProgram') else name}.trt"


def _files_in(folder: Path) -> list[str]:
    """Return the files in a folder and in its own folders, but for hidden ones."""
    found = (file.relative_to(folder) for pattern in ("*", "*/*") for file in folder.glob(pattern) if file.is_file())
    return [file.as_posix() for file in found if not any(part.startswith(".") for part in file.parts)]


def _exported(folder: Path, listed: Sequence[str], source: str) -> Path:
    """Return the export of a model's folder. It is made once for each content of the weights and the configuration."""
    described = configuration_files(listed)
    digest = digest_of({file: files.digest(folder / file) for file in (*export_weights(listed, source), *described)})
    if store.stored(digest).is_file():
        return store.stored(digest)
    if missing := [package for package in ("torch", "onnxscript", "safetensors") if not find_spec(package)]:
        raise UnsupportedError(
            f"{source} has no ONNX file, and exporting it needs {missing[0]}. Run `pip install 'trtkit[hub]'`."
        )
    log.info("Exporting %s to ONNX, once, into %s.", source, store.stored(digest).parent)
    from trtkit.sources.pretrained import export_pretrained

    with store.unfinished() as target:
        for file in described:
            files.write(target / file, files.read_bytes(folder / file))
        try:
            export_pretrained(folder, target, source)
        except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, OSError) as error:
            reason = str(error).strip().partition("\n")[0][:300].rstrip(".")
            raise InputError(f"Cannot load {source}: {reason}. Check its files, or export it yourself.") from error
        return store.keep(target, digest)
