"""Loading `--tokenizer`: a file, a model's folder, or a name on the Hugging Face hub."""

import json
import re
import threading
from pathlib import Path
from typing import Any

from trtkit.core import files
from trtkit.core.errors import InputError, UnsupportedError
from trtkit.core.files import PathLike
from trtkit.spec.data import TOKENIZER_FILES, tokenizer_file

_PADDING = ("[PAD]", "<pad>", "<|endoftext|>", "</s>")
_UNCUT = 2**30  # a length that no text reaches


class Tokenizer:
    """A tokenizer with the same calls before and after tokenizers 1.0, since transformers may hold that back."""

    def __init__(self, source: PathLike) -> None:
        try:
            import tokenizers
        except ImportError as error:
            raise UnsupportedError("--text needs the tokenizers package. Run `pip install 'trtkit[text]'`.") from error
        path = tokenizer_file(source) or _download(str(source))
        text = files.read_text(path)
        try:
            spec = _bert_spec(text.rstrip("\n").split("\n")) if path.suffix.lower() == ".txt" else json.loads(text)
            loaded = tokenizers.Tokenizer.from_str(json.dumps(spec | {"padding": None, "truncation": None}))
            self._encoder = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises nothing narrower
            raise InputError(
                f"{path} is no tokenizer: {error}. Give the model's {' or '.join(TOKENIZER_FILES)}."
            ) from error
        self._truncation, self._lock = getattr(tokenizers, "Truncation", None), threading.Lock()
        self._shortest = len(self.encode(("", ""))) + 2  # the special tokens, and one of each text
        known = (found for token in _PADDING if (found := self._encoder.token_to_id(token)) is not None)
        self.padding_id: int = spec["padding"]["pad_id"] if spec.get("padding") else next(known, 0)

    def encode(self, text: str | tuple[str, ...], length: int | None = None) -> Any:
        """Return the library's Encoding, unpadded. One that is cut to a `length` keeps its special tokens."""
        length = _UNCUT if length is None else max(length, self._shortest)
        if self._truncation:
            return self._encoder.encode(text, truncation=self._truncation(length))
        with self._lock:
            self._encoder.enable_truncation(length)
            return self._encoder.encode(*text) if isinstance(text, tuple) else self._encoder.encode(text)


def _bert_spec(words: list[str]) -> dict[str, Any]:
    """Return a tokenizer.json for BERT's vocab.txt. It is uncased if only its special tokens have capitals."""
    ids = {word: index for index, word in enumerate(words)}
    if missing := [token for token in ("[CLS]", "[SEP]", "[UNK]") if token not in ids]:
        raise ValueError(f"it lacks {missing[0]}")
    uncased = not any(re.fullmatch("[A-Z][a-z]+", word) for word in words)
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    special = [token for token in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if token in ids]
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token, "special": True, **plain} for token in special],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": None,
            "lowercase": uncased,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", ids["[CLS]"]], "sep": ["[SEP]", ids["[SEP]"]]},
        "model": {
            "type": "WordPiece",
            "vocab": ids,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    }


def _download(name: str) -> Path:
    if Path(name).is_dir() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) or name.endswith((".json", ".txt")):
        raise InputError(f"--tokenizer {name} is no file, and no folder with a {' or '.join(TOKENIZER_FILES)}.")
    from huggingface_hub import hf_hub_download

    for file in TOKENIZER_FILES:
        try:
            return Path(hf_hub_download(name, file))
        except Exception as error:  # its own errors, and those of its HTTP client
            reason = str(error).partition("\n")[0].rstrip(". ")
    raise InputError(
        f"--tokenizer {name} is no file here, and the hub does not give it: {reason}. Give a tokenizer.json."
    )
