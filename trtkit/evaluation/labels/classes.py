"""A class for each sample: the order of their names, their numbers, and the pictures' folders as classes."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from trtkit.core.errors import InputError
from trtkit.core.model_info import ModelInfo
from trtkit.core.names import listing
from trtkit.evaluation.labels.labels import Labels, indexed_labels, require_class
from trtkit.evaluation.labels.matching import SampleFiles
from trtkit.evaluation.sample import Case, Sample
from trtkit.evaluation.task import Task

log = logging.getLogger(__name__)

WITH_BACKGROUND = 1001  # TensorFlow's ImageNet models, whose class 0 is the background
SHIFTED_CLASSES = 3  # a model may take one class for its neighbour, but hardly this many, all on the same side
SHIFTED_ODDS = 4  # answers that are off by one for each that is not: neighbours in a list of classes are often alike


def class_labels(description: str, classes: Mapping[int, int], names: Sequence[str] = ()) -> Labels:
    """Return labels that give each sample its class. `classes` is by the sample's index."""
    rankings = {index: [each] for index, each in classes.items()}
    return replace(indexed_labels(description, rankings, names), classes=classes)


def spelling(name: str) -> str:
    """Return what all the ways of typing a class's name have in common."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def _composed(name: str) -> str:
    """Return a name with its accents on their letters, from which macOS parts them."""
    return unicodedata.normalize("NFC", name)


def class_order(names: Iterable[str], task: Task | None = None, source: Path | None = None) -> list[str]:
    """Return the classes in Python's sorted order, as torchvision and scikit-learn number them: capitals come first.

    A name that is typed in several ways counts once, in its commonest spelling.
    """
    commonest = {spelling(name): name for name, _ in reversed(Counter(names).most_common())}
    return _fitting(commonest.values(), task, source)


def _fitting(names: Iterable[str], task: Task | None, source: Path | None) -> list[str]:
    """Return the names in order, or fail if they are more than the model's classes."""
    ordered, count = sorted(names, key=_composed), task.classes if task else None
    if count and len(ordered) > count:
        raise InputError(
            f"{source} has {len(ordered)} classes and the model {count}, so in sorted order '{ordered[count]}' is "
            f"beyond the model's. They are {listing(ordered)}. Check that these labels are for this model."
            + (
                " If a sample has several, give --task multilabel."
                if task and task.kind == "classify" and any("," in name or " " in name for name in ordered)
                else ""
            )
        )
    return ordered


def checked_classes(
    numbers: Mapping[int, int], task: Task | None, where: Callable[[int], str]
) -> tuple[dict[int, int], str]:
    """Return the numbers as the model's classes, and words for the description if they count from 1.

    They do if they have no 0, and end just one beyond the model's. `where` names the place of a key.
    """
    count = task.classes if task else None
    first = int(min(numbers.values(), default=0) >= 1 and max(numbers.values()) == count)
    classes = {key: require_class(number - first, count, where(key)) for key, number in numbers.items()}
    return classes, ", which count from 1" if first else ""


def by_names(labels: Labels, task: Task | None, info: ModelInfo) -> Labels | None:
    """Return labels of words with the numbers that the model's files give those words, or None if they give none."""
    if labels.names and (reason := info.unusable.get("class_names")):
        raise InputError(f"{reason} Correct it, or give the classes as numbers.")
    own = dict(enumerate(info.class_names))
    if not (task and task.kind in ("classify", "multilabel") and labels.names and task.classes == len(own)):
        return None

    def key(name: str) -> str:
        return spelling(name.replace("_", " "))

    # ImageNet's names list synonyms, as in "tabby, tabby cat". A whole name goes before those.
    parts = [(key(part), index) for index, name in own.items() for part in name.split(",")]
    known: dict[str, int] = {}
    for pairs in (parts, [(key(name), index) for index, name in own.items()]):
        counts = Counter(word for word, _ in set(pairs))
        known |= {word: index for word, index in pairs if counts[word] == 1}
    numbers = {place: known[key(name)] for place, name in labels.names.items() if key(name) in known}
    source = info.sources["class_names"]
    if unknown := [repr(name) for place, name in labels.names.items() if place not in numbers]:
        if all(place == number for place, number in numbers.items()):
            return None
        raise InputError(
            f"The labels have {listing(unknown)}, which {source} does not name as one class. "
            f"Use its names ({listing(info.class_names, 4)}), or the classes' numbers."
        )

    def renumbered(sample: Sample) -> object:
        found = labels.of(sample)
        return found and type(found)(numbers[place] for place in found)

    description = f"{labels.description.replace(', in sorted order', '')}, numbered as in {source}"
    return Labels(description, renumbered, own, {index: numbers[place] for index, place in labels.classes.items()})


def aligned(labels: Labels, task: Task | None, cases: Sequence[Case]) -> Labels:
    """Return a classifier's labels, moved by one class if the reference's answers in `cases` show them off by one."""
    if task is None or not task.classes or not labels.classes:
        return labels
    known = [(case, sample) for case in cases for sample in case.samples if sample.index in labels.classes]
    answers = [(labels.classes[sample.index], task.read(case.want, sample)[:1]) for case, sample in known]
    right, used = sum([label] == answer for label, answer in answers), set(labels.classes.values())
    # The first samples are often of one class. That will do where the model has just one more than the labels.
    one_spare = (
        task.classes == WITH_BACKGROUND or max(len(used), len(labels.names)) == task.classes - 1 >= SHIFTED_CLASSES
    )
    for shift in (1, -1):
        hits = [label for label, answer in answers if [label + shift] == answer]
        fits = min(used) + shift >= 0 and max(used) + shift < task.classes
        clear = 2 * len(hits) > len(answers) and len(hits) >= SHIFTED_ODDS * max(right, 1)
        if fits and clear and (one_spare or len(set(hits)) >= SHIFTED_CLASSES):
            rule = "each plus 1, as the model has a class before them" if shift > 0 else "which count from 1"
            moved = class_labels(
                f"{labels.description}, {rule}", {key: each + shift for key, each in labels.classes.items()}
            )
            return replace(moved, names={index + shift: name for index, name in labels.names.items()})
    if 0 < len(labels.names) < task.classes:
        log.warning(
            "The labels name %d classes, which are numbered in sorted order, but the model has %d. If its numbers are "
            "other ones, give a table with the class numbers.",
            *(len(labels.names), task.classes),
        )
    return labels


def read_subfolders(path: Path, samples: SampleFiles, task: Task | None) -> Labels:
    """Take the pictures' subfolders as classes. An empty one counts, which keeps the others' numbers right."""
    names = [each.name for each in path.iterdir() if each.is_dir() and not each.name.startswith((".", "__MACOSX"))]
    folders = {index: name.partition("/")[0] for index, name in enumerate(samples.names) if "/" in name}
    if not folders:
        raise InputError(f"{path} has no subfolders of pictures to take as classes, and no label files beside them.")
    samples.warn_unlabelled(folders, path)
    count = task.classes if task else None
    numbered = all(name.isdecimal() for name in names)
    if numbered and count and len(names) < count:
        numbers = {index: int(name) for index, name in folders.items()}
        classes, rule = checked_classes(numbers, task, lambda index: f"The folder {path / folders[index]}")
        return class_labels(f"the subfolders of {path}, whose names are the classes{rule}", classes)
    names = _fitting(names, task, path)
    if numbered and names != sorted(names, key=int):
        log.warning("The classes are in sorted order, as torchvision has them: %s.", listing(names, 4))
    places = {name: index for index, name in enumerate(names)}
    classes = {index: places[name] for index, name in folders.items()}
    return class_labels(f"the {len(names)} subfolders of {path}, in sorted order", classes, names)
