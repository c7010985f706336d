"""Loading `--tokenizer`: a file, a model's folder, or a name on the Hugging Face hub."""

import os
import re
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike

FILE_NAMES = ("tokenizer.json", "vocab.txt")
_PADDING = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")


def local_file(source: PathLike) -> Path | None:
    """The tokenizer's file, unless `source` names none on this machine."""
    path = Path(source)
    return next(filter(os.path.isfile, (path, *(path / name for name in FILE_NAMES))), None)


def load_tokenizer(source: PathLike) -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise UnsupportedError("--text needs the tokenizers package. Run `pip install 'trtkit[text]'`.") from error
    path = local_file(source) or _download(str(source))
    text = files.read_text(path)
    try:
        if path.suffix.lower() != ".txt":
            return tokenizers.Tokenizer.from_str(text)
        # BERT's older form. It is uncased if only its special tokens have capitals.
        words = text.rstrip("\n").split("\n")
        uncased = not any(re.fullmatch("[A-Z][a-z]+", word) for word in words)
        return tokenizers.BertWordPieceTokenizer({word: index for index, word in enumerate(words)}, lowercase=uncased)
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"{path} is no tokenizer: {error}. Give the model's {' or '.join(FILE_NAMES)}.") from error


def _download(name: str) -> Path:
    if Path(name).is_dir() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith((".json", ".txt")):
        raise InputError(f"--tokenizer {name} is no file, and no folder with a {' or '.join(FILE_NAMES)}.")
    from huggingface_hub import hf_hub_download

    for file in FILE_NAMES:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # its own errors, and those of its HTTP client
            reason = str(error).partition("\n")[0].rstrip(". ")
    raise InputError(
        f"--tokenizer {name} is no file here, and the hub does not give it: {reason}. Give a tokenizer.json."
    )


def padding_id(tokenizer: Any) -> int:
    if tokenizer.padding:
        return int(tokenizer.padding["pad_id"])
    return next((int(found) for token in _PADDING if (found := tokenizer.token_to_id(token)) is not None), 0)
