"""A waveform, such as speech that was made or cleaned."""

import math
from collections.abc import Sequence

import numpy as np

from trtkit.evaluation.metric import Decibels
from trtkit.evaluation.task import Output, Task
from trtkit.evaluation.tasks.tensor import Error
from trtkit.evaluation.vectors import EMBEDDING_NAMES, SCORE_NAMES, WIDEST_EMBEDDING, have_unit_length

SHORTEST, MOST_CHANNELS = 256, 8  # a streaming model's frame of 16 ms at 16 kHz, and the channels of 7.1 sound
SMOOTH = 0.5  # the correlation of neighbouring values, which is near 0 among classes or features and near 1 in sound


class Snr(Decibels, Error):
    """The energy of the reference's signals over that of the differences, in decibels."""

    names = ("snr",)


class Signal(Task):
    kind = "signal"
    held_whole = True
    floor = 10.0  # about the error at which any tensor has collapsed
    without_labels = (Snr(),)

    def __init__(self, output: str) -> None:
        self.outputs, self.description = (output,), "a waveform"

    @classmethod
    def find(cls, output: Output, others: Sequence[Output], given: bool) -> Task | None:
        return cls(output.name) if all(output.shape) and (given or _looks_like_sound(output)) else None


def _looks_like_sound(output: Output) -> bool:
    length = max(output.shape, default=0)
    if not output.is_float or length < SHORTEST or math.prod(output.shape) > MOST_CHANNELS * length:
        return False
    rows = output.vectors(output.shape.index(length))
    if output.is_named(f"{EMBEDDING_NAMES}|{SCORE_NAMES}") or not rows.size or not np.isfinite(rows).all():
        return False
    if output.is_named("wav|audio|speech|signal|pcm|sound"):
        return True
    if rows.min() >= 0 or rows.max() <= 0 or have_unit_length(rows):
        return False
    rows = rows - rows.mean(1, keepdims=True)
    smooth = (rows[:, 1:] * rows[:, :-1]).sum() > SMOOTH * np.square(rows).sum()
    return bool(smooth or (length > WIDEST_EMBEDDING and np.abs(output.parts[0]).max() <= 1))
