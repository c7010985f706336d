"""The DATA options, which several commands share."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from trtkit.commands.build_options import PATH, choice, option_group
from trtkit.commands.named_paths import FileOrName, NamedFolder, NamedValue, PresetOrFile
from trtkit.core.errors import InputError
from trtkit.core.values import parse_values
from trtkit.spec.data import (
    Data,
    DataFiles,
    ImageFolder,
    Interpolation,
    Layout,
    PadPosition,
    Preprocess,
    RandomData,
    Resize,
    SyntheticData,
    TextFile,
)
from trtkit.spec.options import flag
from trtkit.spec.transforms import TransformFile

_OPTIONS: dict[str, dict[str, Any]] = {
    "images": {
        "type": NamedFolder(),
        "multiple": True,
        "help": "A folder of pictures like those the model will see, or a text file that lists them. "
        "Those for several inputs are paired by file name.",
    },
    "data": {
        "type": PATH,
        "metavar": "PATH",
        "help": "A .npy, .npz or raw .bin file, a folder of them, Polygraphy JSON, or a script with load_data(). "
        "With none of this, --images and --text, the data is synthetic.",
    },
    "text": {
        "type": PATH,
        "metavar": "FILE",
        "help": "For a model that takes tokens: a text on each line, or a .csv, .tsv or .jsonl of texts or pairs.",
    },
    "tokenizer": {
        "type": FileOrName(),
        "help": "For texts: a tokenizer.json, or a model on the Hugging Face hub.  [default: the model's own]",
    },
    "feed": {
        "type": NamedValue(),
        "multiple": True,
        "help": "An input's value in every sample: a number, numbers with commas, or a .npy file. Repeatable.",
    },
    "samples": {"type": int, "metavar": "N", "help": "Use a seeded draw of N samples."},
    "seed": {"type": int, "metavar": "N", "help": "The seed of that draw, and of synthetic data.  [default: 0]"},
    "range": {"multiple": True, "metavar": "NAME:LO,HI", "help": "With no data: an input's values. Repeatable."},
    "preprocess": {
        "type": PresetOrFile(),
        "help": "A preset for pictures, or your own function from a picture to a tensor.  [default: found out]",
    },
    "resize": {"type": choice(Resize), "help": "How a picture is fitted to the input."},
    "mean": {"metavar": "R,G,B", "help": "Subtracted from the 0-to-1 values."},
    "std": {"metavar": "R,G,B", "help": "Divides them after that."},
    "bgr": {
        "is_flag": True,
        "help": "The model takes blue first. --mean and --std stay in RGB order: reverse a list that is in BGR order.",
    },
    "no_scale": {"is_flag": True, "help": "Keep values from 0 to 255; --mean and --std are then on that scale."},
    "pad_value": {"type": int, "metavar": "0..255", "help": "The grey of a letterbox's padding.  [default: 114]"},
    "pad_position": {"type": choice(PadPosition), "help": "Where the picture sits in a letterbox."},
    "interpolation": {"type": choice(Interpolation), "help": "The resizing filter.  [default: bilinear]"},
    "layout": {"type": choice(Layout), "help": "Where the channels are, if the shape does not tell."},
}
_SOURCES = ("images", "data", "text")
_ANY_SOURCE = (*_SOURCES, "tokenizer", "feed", "samples", "seed", "range")
PICTURE_OPTIONS = [name for name in _OPTIONS if name not in _ANY_SOURCE]

# The command gets `data`, which is None if none of them was given.
data_options = option_group(
    "data", lambda **values: to_data(values), [click.option(flag(name), name, **own) for name, own in _OPTIONS.items()]
)

# For a command whose data is its arguments. It gets `preprocess`, `tokenizer` and `feed`.
picture_options = option_group(
    "preprocess",
    lambda **values: getattr(to_data({"images": [("", Path())], **values}), "preprocess", None),
    [click.option(flag(name), name, **_OPTIONS[name]) for name in PICTURE_OPTIONS],
)
tokenizer_option, feed_option = (click.option(flag(name), **_OPTIONS[name]) for name in ("tokenizer", "feed"))


def validation_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options, and hand the command `validation`. Put it above `data_options`, whose values it shares."""

    @functools.wraps(command)
    def with_validation(
        *args: Any, val_images: Sequence[tuple[str, Path]], val_data: Path | None, val_text: Path | None, **values: Any
    ) -> Any:
        sources = {"images": val_images, "data": val_data, "text": val_text}
        if len(given := [name for name in _SOURCES if sources[name]]) > 1:
            raise InputError(f"--val-{given[0]} and --val-{given[1]} are both given. Choose one.")
        validation = None
        for name in given:
            shared = {"images": PICTURE_OPTIONS, "data": [], "text": ["tokenizer"]}[name]
            validation = to_data({name: sources[name], **{each: values[each] for each in (*shared, "feed")}})
            values |= {} if values[name] else dict.fromkeys(shared)
        return command(*args, validation=validation, **values)

    purpose = "that only check, and never calibrate [some of the data is set aside]."
    decorated = click.option("--val-text", type=PATH, metavar="FILE", help=f"Texts {purpose}")(with_validation)
    decorated = click.option("--val-data", type=PATH, metavar="PATH", help=f"Arrays {purpose}")(decorated)
    return click.option("--val-images", type=NamedFolder(), multiple=True, help=f"Pictures {purpose}")(decorated)


def to_data(values: dict[str, Any]) -> Data:
    """Return the source that these options' values describe."""
    given = {name: value for name, value in values.items() if value not in (None, ()) and value is not False}
    if not given:
        return None
    if len(chosen := [flag(name) for name in _SOURCES if name in given]) > 1:
        raise InputError(f"{chosen[0]} and {chosen[1]} are both given. Choose one.")
    if "range" in given and chosen:
        raise InputError(f"--range only bounds random data. Leave it out, or leave out {chosen[0]}.")
    if "tokenizer" in given and chosen and "text" not in given:
        raise InputError("--tokenizer only applies to texts. Give them with --text.")
    samples, seed, feed = given.get("samples"), given.get("seed", 0), parse_values(given.get("feed", ()), "--feed")
    picture = {name: value for name, value in given.items() if name not in _ANY_SOURCE}
    if "images" in given and isinstance(transform := picture.get("preprocess"), TransformFile):
        if others := [name for name in picture if name != "preprocess"]:
            raise InputError(f"{flag(others[0])} does not combine with --preprocess {transform}. Do it in that file.")
        return ImageFolder(_folders(given["images"]), transform, samples, seed, feed)
    if picture and "images" not in given and (chosen or isinstance(picture.get("preprocess"), TransformFile)):
        raise InputError(f"{flag(next(iter(picture)))} only applies to pictures. Give them with --images.")
    if "data" in given:
        return DataFiles(given["data"], samples, seed, feed)
    if "text" in given:
        return TextFile(given["text"], given.get("tokenizer"), samples, seed, feed)
    ranges = _ranges(given.get("range", ()))
    if ranges and not picture and "tokenizer" not in given:
        return RandomData(samples, seed, ranges, feed)
    picture |= {name: _numbers(picture[name], name) for name in ("mean", "std") if name in picture}
    preset, scale = picture.pop("preprocess", None), False if picture.pop("no_scale", False) else None
    preprocess = Preprocess(preset, scale=scale, **picture)
    if "images" in given:
        return ImageFolder(_folders(given["images"]), preprocess, samples, seed, feed)
    return SyntheticData(samples, seed, ranges, feed, preprocess, given.get("tokenizer"))


def _folders(given: Sequence[tuple[str, Path]]) -> Path | dict[str, Path]:
    names = [name for name, _ in given]
    if not any(names):
        return given[-1][1]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"--images is given twice for '{twice[0]}'. Keep one.")
    return dict(given)


def _numbers(text: str, option: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, re.split(r"\s*,\s*|\s+", text.strip().strip("()[]").strip())))
    except ValueError:
        raise InputError(f"{flag(option)} needs numbers with commas between them, not '{text}'.") from None


def _ranges(texts: Sequence[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for text in texts:
        name, _, numbers = text.rpartition(":")
        name, bounds = name.strip().strip("'\""), _numbers(numbers, "range")
        if len(bounds) != 2:
            raise InputError(f"--range '{text}' should look like NAME:LO,HI.")
        if name in ranges:
            raise InputError(f"--range is given twice for '{name}'. Keep one.")
        ranges[name] = bounds[0], bounds[1]
    return ranges
