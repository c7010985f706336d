"""Telling what a file is from its content, since names mislead."""

import re
from pathlib import Path
from typing import Literal

from trtkit.core.files import PathLike, read_bytes

Kind = Literal[
    "onnx", "engine", "caffe", "caffemodel", "cache", "json", "folder", "empty", "lfs", "html",
    "torch", "zip", "archive", "safetensors", "tensorflow", "numpy", "image", "text", "unknown",
]  # fmt: skip

# An engine's first bytes, and the backend that writes them.
PLANS = {b"ptrt": "tensorrt", b"ftrt": "tensorrt", b"vtrt": "rtx"}
_HEAD = 1 << 16  # bytes to read: room for a prototxt's comments ahead of its first layer
_MAGIC: dict[Kind, tuple[bytes, ...]] = {
    "engine": tuple(PLANS),
    "torch": (b"\x80\x02", b"\x80\x03", b"\x80\x04\x95", b"\x80\x05\x95"),
    "archive": (b"\x1f\x8b\x08", b"\xfd7zXZ", b"7z\xbc\xaf"),
    "tensorflow": (b"\x89HDF",),
    "numpy": (b"\x93NUMPY",),
}
_PICTURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|P[56]\s\d|\0\0\0\x0c(?:jP  |JXL )"
    rb"|\0\0..ftyp(?:hei[cxms]|hev[cx]|m[is]f1|avi[fs])",
    re.DOTALL,
)
_EXPLANATIONS: dict[Kind, str] = {
    "onnx": "is an ONNX model. Make an engine from it with `trtkit build`.",
    "engine": "is a TensorRT engine. Give the ONNX model that it was built from.",
    "caffe": "is a Caffe network. Make an engine from it with `trtkit build`.",
    "caffemodel": "holds the weights of a Caffe network. Give the .prototxt that goes with it as the model.",
    "cache": "is a calibration cache. Pass it to --calib-cache.",
    "json": "is a JSON file. Check the path.",
    "folder": "is a folder. Name the file inside it.",
    "empty": "is empty. Download or export it again.",
    "lfs": "is a Git LFS pointer, not the file that it stands for. Run `git lfs pull`.",
    "html": "is a web page, probably saved by a download that failed. Download the raw file.",
    "torch": "is a PyTorch checkpoint or another pickle. Export the model with torch.onnx.export.",
    "zip": "is a zip archive. Unpack it and name the file inside.",
    "archive": "is a compressed archive. Unpack it and name the file inside.",
    "safetensors": "is a safetensors file, with weights and no graph. Export the model to ONNX from its framework.",
    "tensorflow": "is a Keras or TensorFlow Lite model. Convert it to ONNX with tf2onnx.",
    "numpy": "holds NumPy arrays. Pass it to --data.",
    "image": "is an image. Pass its folder to --images.",
    "text": "is a text file, not a model or an engine. Check the path.",
    "unknown": "is not an ONNX model or a TensorRT engine. Check the path, or export it again.",
}


def kind(path: PathLike) -> Kind:
    """Return the kind of file that the first bytes suggest. The rest of it may still be damaged."""
    if Path(path).is_dir():
        return "folder"
    head = read_bytes(path, _HEAD)
    if not head:
        return "empty"
    if head[4:5] == b"{" and _has_prefixed_plan(path, int.from_bytes(head[:4], "little")):
        return "engine"
    if head[4:10] == b'\0\0\0\0{"':
        return "safetensors"
    if head[4:8] == b"TFL3":
        return "tensorflow"
    if is_picture(head):
        return "image"
    for name, magics in _MAGIC.items():
        if head.startswith(magics):
            return name
    if head.startswith(b"PK\x03\x04"):
        return "torch" if b".pkl" in head else "numpy" if b".npy" in head[:256] else "zip"
    # Protobuf writes fields in order: ONNX starts with its IR version, and Caffe with a name or a layer.
    if head[0] == 0x08:
        return "onnx"
    from charset_normalizer import from_bytes

    text = from_bytes(head).best()
    if text is None or re.search(r"[\x00-\x08]", str(text)):
        return "caffemodel" if Path(path).suffix.lower() == ".caffemodel" else "unknown"
    found = _text_kind(str(text).strip())
    # So that the reader can name the line, as of a comment at the top.
    return "json" if found == "text" and Path(path).suffix.lower() == ".json" else found


def is_picture(head: bytes) -> bool:
    """Return whether a file that starts with these 16 bytes is a picture."""
    return bool(_PICTURE.match(head))


def explain(path: PathLike) -> str:
    """Say what a file is and what to do with it, for when it is not the kind that was wanted."""
    return f"{path} {_EXPLANATIONS[kind(path)]}"


def _has_prefixed_plan(path: PathLike, length: int) -> bool:
    """Return whether an engine follows the length and that much JSON that Ultralytics writes first."""
    with Path(path).open("rb") as file:
        file.seek(4 + length)
        return file.read(4) in PLANS


def _text_kind(text: str) -> Kind:
    if not text:
        return "empty"
    if text.startswith("version https://git-lfs"):
        return "lfs"
    if text.startswith("TRT-"):
        return "cache"
    if text.startswith("<"):
        return "html"
    if text.startswith(("{", "[")):
        return "json"
    if re.search(r"\b(layers?|input_shape)\s*:?\s*[{<]|\binput_dim\s*:", text):
        return "caffe"
    return "text"
