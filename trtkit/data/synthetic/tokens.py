"""Drawing token sequences: words as unevenly frequent as a language's, punctuation, and the special tokens."""

from dataclasses import dataclass

import numpy as np

from trtkit.core.files import PathLike
from trtkit.data.text.tokenizer import Tokenizer

PUNCTUATION = 0.1  # of the tokens
RANK_OFFSET = 10  # in Zipf and Mandelbrot's law, so that the commonest word is not every tenth


@dataclass(frozen=True)
class Vocabulary:
    """The tokens around a text, the padding, the commonest word, and the full stop with other `marks`."""

    start: tuple[int, ...]
    end: tuple[int, ...]
    padding: int = 0
    first_word: int = 4
    marks: tuple[int, ...] = ()

    @classmethod
    def of(cls, source: PathLike) -> "Vocabulary":
        """Read a tokenizer's special tokens off what it makes of a word."""
        tokenizer = Tokenizer(source)
        special, ids = list(tokenizer.encode("").ids), list(tokenizer.encode("a").ids)
        before = next((index for index, token in enumerate(special) if token != ids[index]), len(special))
        last = before - len(special) - 1
        first, *marks = (tokenizer.encode(text).ids[last] for text in ("a the", "a.", "a,"))
        return cls(tuple(special[:before]), tuple(special[before:]), tokenizer.padding_id, first, tuple(marks))

    def draw(self, random: np.random.Generator, size: int, length: int) -> list[int]:
        """Return a text of `length` tokens from a table of that `size`. Later words in a table are rarer."""
        count = max(length - len(self.start) - len(self.end), 0)
        first = self.first_word if self.first_word < size // 4 else 0
        # Some texts are of common words, and some of any.
        offset = RANK_OFFSET * (size / RANK_OFFSET) ** random.random() ** 2
        words = first + (offset * ((1 + (size - first) / offset) ** random.random(count) - 1)).astype(int)
        if self.marks and count > 1:
            words = np.where(random.random(count) < PUNCTUATION, random.choice(self.marks, count), words)
            words[-1] = self.marks[0] if random.random() < 0.75 else words[-1]
        return [min(token, size - 1) for token in (*self.start, *words.tolist(), *self.end)][:length]


_BERT, _ROBERTA = ((101,), (102,), 0), ((0,), (2,), 1)
# A model's outliers sit on its special tokens and full stops. The size of its table tells its family, and so those.
_FAMILIES = {
    30522: Vocabulary(*_BERT, 1996, (1012, 1010)),
    28996: Vocabulary(*_BERT, 1103, (119, 117)),
    119547: Vocabulary(*_BERT, 10105, (119, 117)),
    50265: Vocabulary(*_ROBERTA, 5, (4, 6)),
    250002: Vocabulary(*_ROBERTA, 70, (5, 4)),
    30527: Vocabulary(*_ROBERTA, 2000, (1016, 1014)),
}


def likely_vocabularies(size: int) -> list[Vocabulary]:
    """Return the vocabulary that has a table of this size, or else the usual ways to start and end a text."""
    if size in _FAMILIES:
        return [_FAMILIES[size]]
    ends = [((0,), (2,), 1), ((1,), (2,), 0), ((2,), (3,), 0), ((size - 2,), (size - 1,), 0), ((), (1,), 0), _BERT]
    return [Vocabulary(*each) for each in ends if all(0 <= token < size for token in (*each[0], *each[1], each[2]))]
