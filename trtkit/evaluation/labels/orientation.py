"""Whether labels were drawn on photographs as they are stored, or as their EXIF tags turn them."""

import logging
import math
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.data.images.picture import exif_orientation, open_picture
from trtkit.data.samples import Size
from trtkit.evaluation.grids import Orientation
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.sample import Sample

log = logging.getLogger(__name__)


class Orientations:
    """How to turn each label in `source`. `size_of` gives the size that a `labelled` sample's label was drawn at."""

    def __init__(
        self, source: Path, samples: SampleFiles, labelled: Iterable[int], size_of: Callable[[int], Size | None]
    ) -> None:
        self._source, self._samples, self._labelled, self._size_of = source, samples, labelled, size_of

    def of(self, sample: Sample, size: Size | None) -> Orientation:
        """Return what brings a label of this size onto the picture as the model sees it."""
        at = sample.placement
        if at is None or at.path is None:
            return Orientation()
        turn, crossed = Orientation(exif_orientation(at.path)), _is_crossed(size, at.size)
        if size and crossed and not turn.swaps:
            raise InputError(
                f"The label of {sample.name} in {self._source} is for {size[0]}x{size[1]} pixels, and the picture has "
                f"{at.size[0]}x{at.size[1]}, with no EXIF rotation to explain it. Turn one of them to fit the other."
            )
        if turn.swaps and crossed is not None:
            return turn if crossed else Orientation()
        return turn if turn.tag != 1 and self._on_stored_pixels else Orientation()

    @cached_property
    def _on_stored_pixels(self) -> bool:
        """Decide for a picture that is square or upside down, by the first that is turned on its side."""
        for index in self._labelled:
            path = Path(self._samples.folder or "", self._samples.names[index])
            if Orientation(exif_orientation(path)).swaps:
                crossed = _is_crossed(self._size_of(index), open_picture(path, None).size)
                if crossed is not None:
                    return crossed
        log.warning(
            "Some pictures have an EXIF rotation, and no size shows whether %s follows it. It is taken to, as viewers "
            "do. If it was drawn on the stored pixels, remove the pictures' tags.",
            self._source,
        )
        return False


def _is_crossed(label: Size | None, picture: Size) -> bool | None:
    """Return whether a label has the picture's proportions on their side, or None if it has neither or both."""
    if label is None:
        return None
    ours, theirs = (math.log(width / height) for width, height in (label, picture))
    slack = min(abs(theirs) / 2, 0.05)  # for a label at a lower resolution, whose sides are rounded
    return True if abs(ours + theirs) < slack else False if abs(ours - theirs) < slack else None
