"""What every kind of labels comes to."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trtkit.core.errors import InputError
from trtkit.evaluation.sample import Sample


@dataclass(frozen=True)
class Labels:
    """A source of labels. `of` gives a sample's as its task's answers are, or None. `names` are the classes'.

    A classifier's labels also have all their `classes`, by the sample's index.
    """

    description: str
    of: Callable[[Sample], Any]
    names: Mapping[int, str] = field(default_factory=dict)
    # Of objects and pixels: gives the labels with a number added to each class, and checks those against the model's.
    shifted: "Callable[[int], Labels] | None" = field(default=None, kw_only=True)
    classes: Mapping[int, int] = field(default_factory=dict)


def indexed_labels(description: str, values: Mapping[int, Any], names: Sequence[str] = ()) -> Labels:
    """Return labels that give each sample its value, by the sample's index."""
    return Labels(description, lambda sample: values.get(sample.index), dict(enumerate(names)))


def require_class(index: int, classes: int | None, where: str) -> int:
    """Return a class, or fail if it is not one of the model's `classes`, where their number is known."""
    if index < 0 or index >= (classes or 1 << 31):
        known = f"The model's are 0 to {classes - 1}" if classes else "Classes count from 0"
        raise InputError(f"{where} has the class {index}. {known}: check that these labels are for this model.")
    return index


def whole_number(text: str) -> int | None:
    """Parse a whole number, also as a spreadsheet or numpy writes it, such as `3.0`."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None
