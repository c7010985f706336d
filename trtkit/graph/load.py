"""Reading a model from disk, with its external data left there."""

import gc
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from trtkit.core import sniff
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike, read_bytes
from trtkit.core.shapes import Shapes
from trtkit.graph.fp8_operators import with_standard_fp8
from trtkit.graph.grid_sampler import with_standard_grid_sample
from trtkit.graph.normal_form import inline_functions, normalize
from trtkit.graph.weights import LARGE_MODEL, as_external, initializers, is_big, is_large, set_data_files

_PROTOBUF_LIMIT = 1 << 31
_WORTH_COLLECTING = LARGE_MODEL // 8  # bytes of a file, below which a garbage collection frees too little to pay


def load_model(path: PathLike, weights: PathLike | None = None, shapes: Shapes = ()) -> ir.Model:
    """Load an ONNX model, or a Caffe network with its `weights` and reshaped to `shapes`, in normal form."""
    path = Path(path)
    if is_caffe(path):
        from trtkit.graph.caffe.network import convert

        model: ir.Model = convert(path, None if weights is None else Path(weights), shapes)
        normalize(model)
        return model
    if weights is not None:
        raise InputError(f"Only a Caffe network takes a separate file of weights, and {path} is not one.")
    with _as_invalid(path):
        model = _read(path)
        _attach_data(model, path)
        normalize(model)
        model = with_standard_grid_sample(model)
    _free_protobuf(path)
    return with_standard_fp8(model)


def _free_protobuf(path: Path) -> None:
    """Collect garbage after parsing a big file. A graph is a reference cycle, so the file would stay in memory."""
    if path.stat().st_size > _WORTH_COLLECTING:
        gc.collect()


def model_files(path: PathLike, weights: PathLike | None = None) -> list[Path]:
    """Return the model's own file, then every file that holds its weights."""
    path = Path(path)
    if is_caffe(path):
        from trtkit.graph.caffe.reading import find_weights

        data = find_weights(path) if weights is None else Path(weights)
        return [path, data] if data else [path]
    return [path, *(_data_file(path, location) for location in data_locations(path))]


def data_locations(path: Path) -> list[str]:
    """Return the names that an ONNX model has for the files of its external data."""
    with _as_invalid(path):
        locations = sorted(_locations(_read(path)))
    _free_protobuf(path)
    return locations


def _locations(model: ir.Model) -> set[str]:
    tensors = [tensor for _, tensor in initializers(model)]
    tensors += [tensor for _, attribute in _tensor_attributes(model) for tensor in _tensors_in(attribute)]
    return {str(tensor.location) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}


def is_caffe(path: Path) -> bool:
    kind = sniff.kind(path)
    return kind == "caffe" or (kind == "text" and path.suffix.lower() == ".prototxt")


def _read(path: Path) -> ir.Model:
    kind = sniff.kind(path)
    if kind not in ("onnx", "unknown"):
        raise InputError(sniff.explain(path))
    if path.stat().st_size >= _PROTOBUF_LIMIT:
        raise InputError(f"{path} is over 2 GB, which no ONNX file can be. Export the model with external data.")
    try:
        proto = onnx.ModelProto.FromString(read_bytes(path))
    except DecodeError:
        proto = onnx.ModelProto()
    if not proto.graph.output or not proto.opset_import:
        if kind == "unknown":
            raise InputError(sniff.explain(path))
        raise InputError(f"{path} starts like an ONNX model but is damaged or cut short. Download or export it again.")
    for opset in proto.opset_import:
        opset.domain = "" if opset.domain == "ai.onnx" else opset.domain
    model = ir.serde.deserialize_model(proto)
    # Before the data is attached, so that the tensors inside functions are found like any others.
    inline_functions(model)
    return model


@contextmanager
def _as_invalid(path: Path) -> Iterator[None]:
    """Turn onnx-ir's many errors for a malformed model into one InputError."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, RuntimeError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).partition("\n")[0][:200].rstrip(".")
        raise InputError(f"{path} is not a valid ONNX model: {reason}. Export it again.") from error


def _tensor_attributes(model: ir.Model) -> Iterator[tuple[ir.Node, ir.Attr]]:
    for node in model.graph.all_nodes():
        for attribute in list(node.attributes.values()):
            if attribute.type in (ir.AttributeType.TENSOR, ir.AttributeType.TENSORS) and not attribute.is_ref():
                yield node, attribute


def _tensors_in(attribute: ir.Attr) -> Sequence[ir.TensorProtocol]:
    return [attribute.as_tensor()] if attribute.type == ir.AttributeType.TENSOR else attribute.as_tensors()


def _attach_data(model: ir.Model, path: Path) -> None:
    """Back every tensor with an array. One left in the protobuf would be copied at each use."""
    # onnx-ir maps the file anew for each tensor, which runs out of file descriptors.
    maps: dict[str, tuple[Path, mmap.mmap]] = {}
    large = is_large(model)

    def attach(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            array = tensor if tensor.dtype == ir.DataType.STRING else ir.Tensor(tensor.numpy(), tensor.dtype)
            return as_external(array) if large and is_big(array) else array
        if not tensor.size:
            return ir.Tensor(np.empty(tensor.shape.numpy(), tensor.dtype.numpy()))
        location = str(tensor.location)
        if location not in maps:
            file = _data_file(path, location)
            maps[location] = file, _map(file)
        return _mapped_tensor(tensor, *maps[location])

    for value, tensor in initializers(model):
        value.const_value = attach(tensor)
    for node, attribute in _tensor_attributes(model):
        attached = [attach(tensor) for tensor in _tensors_in(attribute)]
        content = attached[0] if attribute.type == ir.AttributeType.TENSOR else attached
        node.attributes[attribute.name] = ir.Attr(attribute.name, attribute.type, content)
    set_data_files(model, (file.resolve() for file, _ in maps.values()))


def _data_file(model: Path, location: str) -> Path:
    file = model.parent / location
    # In a download cache the model and its data are both links into one store, which counts as the model's folder.
    folders = (model.parent.resolve(), model.resolve().parent)
    if Path(location).is_absolute() or not any(file.resolve().is_relative_to(folder) for folder in folders):
        raise InputError(
            f"{model} takes its weights from '{location}', which is outside its folder. "
            "Save the model with its data beside it."
        )
    if not file.is_file():
        raise InputError(f"{model} keeps its weights in {file}, which is missing. Copy that file beside the model.")
    return file


def _map(file: Path) -> mmap.mmap:
    if not file.stat().st_size or sniff.kind(file) == "lfs":
        raise InputError(sniff.explain(file))
    with file.open("rb") as opened:
        return mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ)


def _mapped_tensor(tensor: ir.ExternalTensor, file: Path, data: mmap.mmap) -> ir.TensorProtocol:
    start, shape = tensor.offset or 0, tensor.shape.numpy()
    if start + tensor.nbytes > len(data):
        raise InputError(
            f"{file} is cut short: it has {len(data):,} bytes, and the weight '{tensor.name}' ends at "
            f"{start + tensor.nbytes:,}. Download or export it again."
        )
    raw = np.frombuffer(data, np.uint8, tensor.nbytes, start)
    if not is_big(tensor):
        raw = raw.copy()
    view: ir.TensorProtocol
    if tensor.dtype.bitwidth < 8:
        view = ir.PackedTensor(raw, tensor.dtype, shape=shape)
    else:
        view = ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(shape))
    return as_external(view)
