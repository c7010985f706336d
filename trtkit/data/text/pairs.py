"""Whether a model reads the two texts of a pair together, as a reranker does, or apart, as an embedder does."""

import re
from collections.abc import Mapping
from enum import Enum, auto

from trtkit.core.shapes import Dims
from trtkit.spec.tasks import TaskOptions, given_kinds

NARROWEST_EMBEDDING = 8  # a pair gets one score, or one for each of a few relations or grades


class Pairs(Enum):
    """How pairs are read. An encoder with no head may serve a reranker, so it takes scores to part its pairs."""

    TOGETHER = auto()
    APART_IF_SCORED = auto()
    APART = auto()

    @classmethod
    def of(cls, outputs: Mapping[str, Dims], task: TaskOptions = TaskOptions()) -> "Pairs":
        """Return how the model with these outputs reads pairs. A task that the user names comes first."""
        kinds = set(given_kinds(task).values()) - {"tensor"}
        if kinds:
            return cls.APART if kinds == {"embed"} else cls.TOGETHER
        if not outputs or not all(map(_may_be_embedding, outputs, outputs.values())):
            return cls.TOGETHER
        return cls.APART_IF_SCORED if task.labels is None else cls.APART


def _may_be_embedding(name: str, shape: Dims) -> bool:
    if re.search("logit|prob|class|score", name, re.IGNORECASE):
        return False
    wide = len(shape) > 1 and shape[-1] >= NARROWEST_EMBEDDING
    return wide or bool(re.search("emb|feat|pool|hidden", name, re.IGNORECASE))
