"""`run`: a model's or an engine's answers for files or texts."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import filterfalse, islice
from pathlib import Path
from typing import Any

from trtkit.core import files, progress, scratch
from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.names import UniqueNames, listing
from trtkit.core.scores import TaskScore
from trtkit.core.shapes import Shapes, show
from trtkit.core.values import Values
from trtkit.data import batching
from trtkit.data.finding import ARRAY_SUFFIXES, IMAGE_SUFFIXES, RAW_SUFFIXES
from trtkit.data.images.folder import PictureFiles, PictureInput
from trtkit.data.images.picture import open_picture
from trtkit.evaluation.sample import Case
from trtkit.execution.outputs import require_outputs
from trtkit.running.answers import Answer
from trtkit.running.drawing import draw
from trtkit.running.predictor import Predictor
from trtkit.sources.info import informed_run
from trtkit.sources.info_files import Names
from trtkit.spec.data import DataFiles, FoundImages, ImageFolder, Preprocess, TextFile, lacks_preprocessing
from trtkit.spec.models import Model
from trtkit.spec.options import BuilderOptions

log = logging.getLogger(__name__)

AT_ONCE = 8  # pictures or batches: enough to find the tasks from, and few enough for the memory
MOST_VALUES = 4096  # of a tensor are listed. More would bury the answers
_FILE_NAME = r"^\S*\w\.\w{3,5}$|\w\.(txt|[ct]sv|jsonl|np[yz])$"  # a mistyped path, and no sentence


@dataclass(frozen=True)
class Run:
    """The result of `run`: an answer for each of the `samples`, how the `tasks` were read, and the `files` drawn."""

    model: str
    ran_on: str
    data: str
    tasks: tuple[TaskScore, ...]
    samples: tuple[Answer, ...]
    files: tuple[Path, ...]


@files.protecting()
def run(
    model: Model,
    *inputs: PathLike,
    output: PathLike | None = None,
    confidence: float | None = None,
    names: Names = None,
    tasks: Sequence[str] | Mapping[str, str] = (),
    preprocess: Preprocess | Callable[[Any], Any] = Preprocess(),
    tokenizer: PathLike | None = None,
    feed: Values | None = None,
    shapes: Shapes = (),
    weights: PathLike | None = None,
    options: BuilderOptions = BuilderOptions(),
) -> Run:
    """Run a model on the CPU, or an engine, on pictures, folders, texts, or files of texts or arrays.

    The folder `output` gets each picture with its answer drawn on it.
    """
    if not inputs:
        raise InputError("Give pictures, a folder, texts or arrays to run the model on.")
    settings: Any = {"tasks": tasks, "preprocess": preprocess, "feed": feed, "shapes": shapes, "options": options}
    predictor = Predictor(model, confidence=confidence, names=names, weights=weights, **settings)
    with predictor, scratch.temporary() as folder:
        takes_text = all(len(spec.shape) <= 2 for spec in predictor._side.inputs)
        paths, written = list(map(Path, inputs)), list[Path]()
        typed = [each for each in map(str, inputs) if not (os.path.exists(each) or re.search(_FILE_NAME, each))]  # noqa: PTH110
        if not all(map(str.strip, typed)):
            raise InputError("An input is empty. Leave it out.")
        if takes_text and len(typed) == len(paths):
            (paths := [folder / "texts.jsonl"])[0].write_text("\n".join(json.dumps({"text": each}) for each in typed))
        for path in filterfalse(os.path.exists, paths):
            raise InputError(f"{path} does not exist.")
        if not (takes_text or _holds_arrays(paths[0])):
            samples = list(_for_pictures(predictor, paths, output, written))
            data = f"{len(samples)} picture{'s' * (len(samples) > 1)}, {_preprocessing(predictor)}"
        elif output or preprocess != Preprocess():
            raise InputError(f"{'-o' if output else 'A picture option'} is for pictures, and the input has none.")
        else:
            samples, data = _for_data(predictor, paths, tokenizer, typed)
    for answer in samples:
        for name, array in answer.get("outputs", {}).items():
            answer["outputs"][name] = {"shape": array.shape, "values": array if array.size <= MOST_VALUES else None}
    read, info = predictor._reader.tasks.chosen.items(), predictor._reader.tasks.info
    source = {info.task: info.sources.get("task")}
    mean = "their mean", info.pooling or "their mean"
    found = (TaskScore(t.kind, t.outputs, t.description.replace(*mean), h, source=source.get(t.kind)) for t, h in read)
    return Run(str(predictor._path), predictor._runner.ran_on, data, tuple(found), tuple(samples), tuple(written))


def _holds_arrays(path: Path) -> bool:
    suffixes = {each.suffix.lower() for each in (path.rglob("*") if path.is_dir() else [path])}
    return suffixes.isdisjoint(IMAGE_SUFFIXES) and not suffixes.isdisjoint((*ARRAY_SUFFIXES, *RAW_SUFFIXES, ".py"))


def _for_pictures(
    predictor: Predictor, paths: Sequence[Path], output: PathLike | None, written: list[Path]
) -> Iterator[Answer]:
    """Yield the answers under the first convention, and fail unless any others give the same best class."""
    found = [(each.label(index), file) for each in map(PictureFiles, paths) for index, file in enumerate(each._paths)]
    if len(dict(found)) < len(found):
        found = [(file.as_posix(), file) for _, file in found]
    unique = UniqueNames()
    targets = [Path(output, _file_name(name, unique)) for name, _ in found] if output else []
    if any(target.parent.resolve() == file.parent.resolve() for target, (_, file) in zip(targets, found, strict=False)):
        raise InputError(f"-o {output} is the pictures' own folder. Choose another.")
    require_outputs(targets, [predictor._path, *map(ImageFolder, paths)])
    ways, reader = predictor._conventions, predictor._reader
    with progress.track("Running", len(found)) as advance:
        for start in range(0, len(found), AT_ONCE):
            pictures = [open_picture(file, "RGB") for _, file in found[start : start + AT_ONCE]]
            ours, *theirs = (reader.read(list(predictor._run_pictures(pictures, way))) for way in ways)
            for row, (case, sample, answer) in enumerate(ours):
                answer["name"] = found[start + row][0]
                if theirs and answer.keys() != {"name", "classes"}:
                    raise predictor._which_convention()
                if len(best := {reader.best(each[row][2]) for each in (ours, *theirs)}) > 1:
                    raise predictor._which_convention(f": {answer['name']} is {' or '.join(sorted(best))}")
                view = reader.view(case, sample, answer) if targets else None
                if view and (view.text or answer.keys() & {"boxes", "classes"}):
                    drawn = draw(pictures[row], view, answer)
                    with files.atomic(target := targets[start + row]) as file:
                        drawn.save(file, "PNG" if target.suffix.lower() == ".png" else "JPEG", quality=95)
                    written.append(target)
                advance(1)
                yield answer
    if targets and not written:
        log.warning("Nothing is drawn, since the model gives no boxes or classes.")
    if len(ways) > 1:
        log.warning(
            "Nothing says how the pictures are prepared. The best class is the same under each way that is left, "
            "and the scores are those of the first: %s.",
            predictor._data.choices,
        )


def _file_name(name: str, unique: UniqueNames) -> str:
    """Return a name that stays inside the folder. A picture that is no JPEG becomes a PNG."""
    path = Path(name)
    stem = "/".join(part for part in path.with_suffix("").parts if part not in (path.anchor, ".."))
    return unique(stem) + (path.suffix if path.suffix.lower() in (".jpg", ".jpeg", ".png") else ".png")


def _preprocessing(predictor: Predictor) -> str:
    data, way = predictor._data, predictor._conventions[0]
    if not isinstance(way, PictureInput):
        return "your own preprocessing"
    if predictor._front:
        return way.describe()
    if isinstance(data, FoundImages):
        return f"preprocessing found ({data.evidence}): {way.describe()}"
    source = data.preprocess._source or ("default" if lacks_preprocessing(data) else "the options")
    return f"by {source}: {way.describe()}"


def _for_data(
    predictor: Predictor, paths: Sequence[Path], tokenizer: PathLike | None, typed: Sequence[str]
) -> tuple[list[Answer], str]:
    """Return the answers for files of texts or arrays, and what those were. Texts that were `typed` name their own."""
    samples, described, side, feed = list[Answer](), [], predictor._side, predictor._data.feed
    for path in paths:
        if not _holds_arrays(path) and (path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES):
            takes = listing(f"'{spec.name}' ({spec.dtype} {show(spec.shape)})" for spec in side.inputs)
            raise InputError(f"{path} is no file of texts or arrays, and the model takes {takes}.")
        source = DataFiles(path, feed=feed) if _holds_arrays(path) else TextFile(path, tokenizer, feed=feed)
        data = predictor._loader.data([side], informed_run([predictor._path], source, ())[0], None)[0]
        described.append(data.description.replace(f" from {path}", "") if typed else data.description)
        batches = batching.batches(data, predictor._shapes("min"))
        with progress.track("Running", len(data)) as advance:
            while cases := [
                Case(each, predictor._runner.run(each.feed), side.inputs) for each in islice(batches, AT_ONCE)
            ]:
                for _, sample, answer in predictor._reader.read(cases):
                    samples.append(answer | {"name": typed[sample.index] if typed else sample.name})
                    advance(1)
    return samples, "; ".join(described)
