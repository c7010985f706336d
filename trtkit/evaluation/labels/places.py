"""The folders and files that `--labels` leads to. It imports nothing slow, unless the labels are a YAML."""

from contextlib import suppress
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.spec.data import Data, ImageFolder, path_of


def behind_yaml(labels: PathLike | None, data: Data) -> list[Path]:
    """Return the folders and picture lists that Ultralytics' YAML leads to. `data` has the samples that it labels."""
    if labels is None or Path(labels).suffix.lower() not in (".yaml", ".yml") or not Path(labels).is_file():
        return []
    from trtkit.evaluation.labels.yolo import places_behind

    samples = path_of(data)
    pictures = (Path(samples) if Path(samples).is_dir() else Path(samples).parent).resolve() if samples else None
    with suppress(InputError):  # which the reader of the labels will explain
        return places_behind(Path(labels), pictures)
    return []


def inputs_behind_yaml(labels: PathLike | None, data: Data) -> list[Path | ImageFolder]:
    """Return the same as inputs for `require_outputs`, where a list stands for its pictures too."""
    return [ImageFolder(place) if place.is_file() else place for place in behind_yaml(labels, data)]
