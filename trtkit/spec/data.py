"""Where samples come from, as frozen values. Nothing here needs a model, numpy or Pillow."""

import math
import os
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeGuard

from trtkit.core.errors import InputError
from trtkit.core.files import PathLike
from trtkit.core.values import Values, tidy_values, with_absolute_paths
from trtkit.spec.options import flag, tidy_fields
from trtkit.spec.transforms import TransformFile

Preset = Literal["yolo", "imagenet", "yolox"]
Resize = Literal["letterbox", "crop", "stretch"]
PadPosition = Literal["center", "top-left"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "area", "lanczos"]
Layout = Literal["nchw", "nhwc"]

CROP_FRACTION = 0.875  # ImageNet's usual crop: 224 pixels of 256
TOKENIZER_FILES = ("tokenizer.json", "vocab.txt")


@dataclass(frozen=True)
class Preprocess:
    """How a picture becomes a tensor. None means the value of the model's files, or else the preset's.

    With no setting at all, trtkit finds them out. With some and no preset, the rest are those of `yolo`.
    `mean` and `std` are in RGB order, also with `bgr`. They apply to 0-to-1 values, or to 0-to-255 without `scale`.
    The preset `yolox` turns `bgr` on and `scale` off. `crop_fraction` is the share of each side that is kept
    after resizing: by default 0.875 for `crop`, and all for `stretch`. `crop_rounding` halves an odd margin: `down` by
    default, as transformers does, or to the `even` number, as torchvision does.
    """

    preset: Preset | None = None
    resize: Resize | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    bgr: bool | None = None
    pad_value: int | None = None
    pad_position: PadPosition | None = None
    interpolation: Interpolation | None = None
    scale: bool | None = None
    layout: Layout | None = None
    crop_fraction: float | None = None
    crop_rounding: Literal["down", "even"] | None = None
    _source: str | None = field(default=None, compare=False, repr=False)  # the file that gave these settings

    def __post_init__(self) -> None:
        tidy_fields(self)
        for name, value in (("bgr", True), ("scale", False)) if self.preset == "yolox" else ():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        for name in ("mean", "std"):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, self._per_channel(name))
        if self.std and min(self.std) <= 0:
            raise InputError("--std must be above 0: values are divided by it.")
        if self.pad_value is not None and self.pad_value not in range(256):
            raise InputError(f"--pad-value must be a whole number from 0 to 255, not {self.pad_value}.")
        if self.crop_fraction is not None and not (0.1 <= self.crop_fraction <= 1 and self._resize() != "letterbox"):
            raise InputError(f"The crop fraction must be from 0.1 to 1, with no letterbox, not {self.crop_fraction:g}.")
        for name in ("pad_value", "pad_position"):
            if getattr(self, name) is not None and self._resize() != "letterbox":
                raise InputError(f"{flag(name)} only applies to --resize letterbox, and this is {self._resize()}.")

    def _per_channel(self, name: str) -> tuple[float, ...]:
        given = getattr(self, name)
        try:
            values = tuple(map(float, given if isinstance(given, Iterable) and not isinstance(given, str) else [given]))
        except (TypeError, ValueError):
            values = ()
        if len(values) not in (1, 3) or not all(map(math.isfinite, values)):
            raise InputError(f"{flag(name)} needs one number, or three as R,G,B, not {given!r}.")
        if self.scale is not False and max(map(abs, values)) > 1:
            raise InputError(
                f"{flag(name)} applies to values from 0 to 1, but {max(values, key=abs):g} is on the 0-to-255 scale. "
                "Divide by 255, or add --no-scale."
            )
        return (values * 3)[:3]

    def _resize(self) -> Resize:
        return self.resize or ("crop" if self.preset == "imagenet" else "letterbox")


def is_default(settings: Preprocess) -> bool:
    """Return whether the user has said nothing about the values that the model expects."""
    return settings == Preprocess(layout=settings.layout)


def resolve(settings: Preprocess) -> Preprocess:
    """Return the preset's values filled in. The layout depends on the model, and padding exists only in a letterbox."""
    scale = settings.scale is None or bool(settings.scale)
    imagenet = settings.preset == "imagenet" and scale  # its statistics are for 0-to-1 values
    padded = settings._resize() == "letterbox"
    position: PadPosition = "top-left" if settings.preset == "yolox" else "center"
    return replace(
        settings,
        preset=settings.preset or "yolo",
        resize=settings._resize(),
        bgr=bool(settings.bgr),
        scale=scale,
        mean=settings.mean or ((0.485, 0.456, 0.406) if imagenet else (0, 0, 0)),
        std=settings.std or ((0.229, 0.224, 0.225) if imagenet else (1, 1, 1)),
        pad_value=(114 if settings.pad_value is None else int(settings.pad_value)) if padded else None,
        pad_position=(settings.pad_position or position) if padded else None,
        interpolation=settings.interpolation or "bilinear",
    )


class _Source:
    """Checks the fields that every source has."""

    def __post_init__(self: Any) -> None:
        object.__setattr__(self, "feed", tidy_values(self.feed, "--feed"))
        if self.samples is not None and not (isinstance(self.samples, int) and 1 <= self.samples <= 10_000_000):
            raise InputError(f"--samples must be a whole number from 1 to 10,000,000, not {self.samples!r}.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise InputError(f"--seed must be a whole number of at least 0, not {self.seed!r}.")


@dataclass(frozen=True)
class ImageFolder(_Source):
    """The pictures under a folder, or those that a text file lists; with `samples`, a seeded draw of that many.

    `preprocess` may be any function from a Pillow picture to a tensor, such as a transform of torchvision's.
    `path` may have a folder for each input's name, and their pictures are then paired by name. Here and in the other
    sources, `feed` gives inputs one value in every sample: a number, numbers, or the path of a `.npy` file.
    """

    path: PathLike | Mapping[str, PathLike]
    preprocess: Preprocess | Callable[[Any], Any] = field(default_factory=Preprocess)
    samples: int | None = None
    seed: int = 0
    feed: Values = field(default_factory=dict, hash=False)

    @property
    def folders(self) -> Mapping[str, PathLike]:
        """Return the folders by input. The name is empty if none was given."""
        return self.path if isinstance(self.path, Mapping) else {"": self.path}

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.folders or ("" in self.folders and len(self.folders) > 1):
            raise InputError("--images takes one folder, or NAME=DIR for each input.")
        if isinstance(self.preprocess, type) or not (
            isinstance(self.preprocess, Preprocess) or callable(self.preprocess)
        ):
            raise InputError(
                f"preprocess must be a Preprocess, such as Preprocess('yolo'), or a function, not {self.preprocess!r}."
            )


@dataclass(frozen=True)
class FoundImages(ImageFolder):
    """Pictures whose `preprocess` trtkit has found, by this `evidence`. The `others` may as well be the right one."""

    others: tuple[Preprocess, ...] = ()
    evidence: str = ""

    @classmethod
    def of(cls, data: ImageFolder, conventions: Sequence[Preprocess], evidence: str) -> "FoundImages":
        return cls(data.path, conventions[0], data.samples, data.seed, data.feed, tuple(conventions[1:]), evidence)

    @property
    def conventions(self) -> tuple[Preprocess, ...]:
        assert isinstance(self.preprocess, Preprocess)
        return self.preprocess, *self.others

    @property
    def choices(self) -> str:
        """The options that name each convention."""
        return "; or ".join(map(as_options, self.conventions))

    def question(self, subject: str, remedy: str = "Give") -> str:
        """Return the sentences that ask which convention is right, for a `subject` that must build one in."""
        return (
            f"{subject} builds the preprocessing in, and nothing says which this model takes. "
            f"{remedy} the one that it was trained with, which is probably {self.choices}."
        )

    def require_one(self, subject: str) -> None:
        if self.others:
            raise InputError(self.question(subject))


def lacks_preprocessing(data: object) -> TypeGuard[ImageFolder]:
    """Return whether these are pictures that nothing has said how to prepare."""
    return isinstance(data, ImageFolder) and isinstance(data.preprocess, Preprocess) and is_default(data.preprocess)


def with_found(data: "Data", found: FoundImages | None) -> "Data":
    """Give pictures that lack preprocessing the conventions that were found."""
    return FoundImages.of(data, found.conventions, found.evidence) if found and lacks_preprocessing(data) else data


def as_options(settings: Preprocess) -> str:
    """Return the command line's options for the settings."""
    plain, words = Preprocess(settings.preset), []
    for name, value in vars(settings).items():
        if name == "preset" or (value != getattr(plain, name) and not name.startswith("_")):
            numbers = isinstance(value, tuple) and (value[:1] if len(set(value)) == 1 else value)
            text = ",".join(f"{each:g}" for each in numbers) if numbers else value
            switch = {"scale": ["--no-scale"] * (not value), "bgr": ["--bgr"] * bool(value)}.get(name)
            words += [flag(name), str(text)] if switch is None else switch
    return " ".join(words)


@dataclass(frozen=True)
class DataFiles(_Source):
    """A `.npy`, `.npz` or raw `.bin` file, a folder of them, Polygraphy's JSON, or a script with `load_data()`."""

    path: PathLike
    samples: int | None = None
    seed: int = 0
    feed: Values = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TextFile(_Source):
    """A text on each line, or a table (.csv, .tsv, JSON Lines) with one column of texts or two, and any labels.

    `tokenizer` is a `tokenizer.json` or `vocab.txt`, a folder with one, or a model's name on the Hugging Face hub.
    By default it is the one that lies with the model.
    """

    path: PathLike
    tokenizer: PathLike | None = None
    samples: int | None = None
    seed: int = 0
    feed: Values = field(default_factory=dict, hash=False)
    _most_tokens: int | None = field(default=None, compare=False, repr=False)  # that the model's files allow


@dataclass(frozen=True)
class RandomData(_Source):
    """Seeded noise. `ranges` holds the lowest and highest value by input name.

    With no range, what it calibrates is good for timing only. With one, a build takes it as `SyntheticData`.
    """

    samples: int | None = None
    seed: int = 0
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    feed: Values = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, bounds in self.ranges.items():
            if len(bounds) != 2 or not all(map(math.isfinite, bounds)) or bounds[0] > bounds[1]:
                raise InputError(f"--range for '{name}' needs two finite numbers, the lower first, not {bounds}.")


@dataclass(frozen=True)
class SyntheticData(RandomData):
    """What a build makes when it has no data: pictures, token sequences, and noise for any other input.

    By default the `preprocess` and the `tokenizer` are the model's own, or are found out.
    """

    preprocess: Preprocess = field(default_factory=Preprocess)
    tokenizer: PathLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.preprocess, Preprocess):
            raise InputError("A preprocessing function only applies to real pictures. Give them with --images.")


@dataclass(frozen=True)
class FoundSynthetic(SyntheticData):
    """Synthetic samples for one model, whose `pictures` are known by input, each with its layout.

    `others` and `evidence` are as in `FoundImages`. Unless it is `certain`, even the pictures' scale is a guess.
    """

    pictures: Mapping[str, Layout] = field(default_factory=dict)
    others: tuple[Preprocess, ...] = ()
    evidence: str = ""
    certain: bool = True
    positive: bool = False  # noise of unknown scale stays above 0

    @property
    def conventions(self) -> tuple[Preprocess, ...]:
        return self.preprocess, *self.others


FileSource = ImageFolder | DataFiles | TextFile
Source = FileSource | RandomData | SyntheticData
Data = Source | Iterable[Any] | None
"""An iterable yields `{name: array}`, or bare arrays for a model with one input. None is `SyntheticData()`."""


def kind_of(data: Data) -> str:
    """Return the name under which a source is stored and hashed."""
    return "ImageFolder" if isinstance(data, FoundImages) else type(data).__name__


def path_of(data: Data) -> PathLike | None:
    """Return where the samples are, and with several folders of pictures, the first."""
    if isinstance(data, ImageFolder):
        return next(iter(data.folders.values()))
    return data.path if isinstance(data, DataFiles | TextFile) else None


def tokenizer_file(source: PathLike | None) -> Path | None:
    """Return the tokenizer's file, unless `source` names none on this machine."""
    if source is None:
        return None
    path = Path(source)
    return next(filter(os.path.isfile, (path, *(path / name for name in TOKENIZER_FILES))), None)


def located(source: Source) -> Source:
    """Return the source with absolute paths, so that it means the same in any folder."""
    source = replace(source, feed=with_absolute_paths(source.feed))
    if isinstance(source, TextFile | SyntheticData) and source.tokenizer and tokenizer_file(source.tokenizer):
        path = Path(source.tokenizer)  # in the hub's cache it is a link, whose target has lost the suffix
        source = replace(source, tokenizer=path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
    if isinstance(source, ImageFolder):
        folders = {name: Path(folder).resolve() for name, folder in source.folders.items()}
        if isinstance(file := source.preprocess, TransformFile):
            source = replace(source, preprocess=replace(file, path=file.path.resolve()))
        return replace(source, path=folders.get("", folders))
    return source if isinstance(source, RandomData) else replace(source, path=Path(source.path).resolve())


def draw(total: int, count: int | None, seed: int) -> Sequence[int]:
    """Return a seeded draw of `count` of `range(total)`, in order."""
    if count is None or count >= total:
        return range(total)
    # `random()` is the one method whose results Python promises to keep.
    generator = random.Random(seed)
    return sorted(sorted(range(total), key=lambda _: generator.random())[:count])
