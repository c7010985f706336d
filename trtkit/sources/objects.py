"""Writing a model that is in memory to the cache, under the hash of its content."""

import json
import logging
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from trtkit.core import files
from trtkit.core.errors import InputError, TrtkitError, UnsupportedError
from trtkit.core.scripts import users_code
from trtkit.core.shapes import Shapes
from trtkit.graph.save import save_model
from trtkit.graph.weights import initializers
from trtkit.sources import store
from trtkit.sources.examples import call_with, readings
from trtkit.spec.data import Data

log = logging.getLogger(__name__)


def save_object(model: Any, data: Data, shapes: Shapes) -> tuple[Path, Data]:
    """Return the ONNX file of a ModelProto, a torch module or an exported program, and the data, still whole."""
    torch, name = sys.modules.get("torch"), type(model).__name__
    of_torch = torch is not None and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)
    if not (of_torch or isinstance(model, onnx.ModelProto)):
        raise InputError(
            f"The model must be a path, hf://OWNER/NAME, an onnx.ModelProto, a torch module or an exported program, "
            f"not {name}."
        )
    with store.unfinished() as folder:
        if of_torch:
            data = _export(torch, model, data, shapes, folder)
        else:
            _save_proto(model, folder / store.GRAPH)
        return store.keep(folder), data


def _save_proto(proto: onnx.ModelProto, path: Path) -> None:
    if not proto.graph.output or not proto.opset_import:
        raise InputError("The ModelProto has no outputs or no opset, so it is no whole model.")
    model = ir.serde.deserialize_model(proto)
    if any(isinstance(tensor, ir.ExternalTensor) for _, tensor in initializers(model)):
        raise InputError("The ModelProto was loaded without its external data. Give the path of its file.")
    save_model(model, path)


def _export(torch: Any, model: Any, data: Data, shapes: Shapes, folder: Path) -> Data:
    if not find_spec("onnxscript"):
        raise UnsupportedError("torch needs onnxscript to export a model. Run `pip install onnxscript`.")
    from trtkit.sources.torch_export import export_module, export_program

    if isinstance(model, torch.export.ExportedProgram):
        log.info("Exporting the program to ONNX.")
        export_program(model, folder / store.GRAPH, "the program")
        return data
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("torch no longer exports TorchScript. Pass the module that it was made from.")
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        model = model.module
    model = getattr(model, "_orig_mod", model)  # behind torch.compile
    start = data
    if isinstance(data, Iterator):
        with users_code("The data source failed at its first item"):
            start = list(islice(data, 1))
        data = chain(start, data)
    log.info("Exporting %s to ONNX.", name := type(model).__name__)
    failures = []
    for feeds, axes in readings(model, start, shapes):
        try:
            export_module(model, feeds, axes, call_with, folder / store.GRAPH, name)
        except TrtkitError as error:
            failures.append(error)
            continue
        if failures and not any(axes.values()):
            log.info("%s cannot be exported for any batch size, so it takes the shapes of the data's first item.", name)
        _write_configuration(model, folder)
        return data
    raise failures[0]


def _write_configuration(model: Any, folder: Path) -> None:
    """Keep what a timm or transformers module knows of itself, as its library would save it."""
    if isinstance(known := getattr(model, "pretrained_cfg", None), dict):
        config = {"architecture": known.get("architecture"), "num_classes": model.num_classes, "pretrained_cfg": known}
        files.write(folder / "config.json", json.dumps(config, default=str))
    elif hasattr(getattr(model, "config", None), "to_dict"):
        config = model.config.to_dict() | {"architectures": [type(model).__name__]}
        files.write(folder / "config.json", json.dumps(config, default=str))
