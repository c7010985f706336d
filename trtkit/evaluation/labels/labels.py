"""What every kind of labels comes to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from trtkit.core.errors import InputError
from trtkit.evaluation.sample import Sample


@dataclass(frozen=True)
class Labels:
    """`of` gives a sample's label in the form of its task's answers, or None. `names` are those of the classes."""

    description: str
    of: Callable[[Sample], Any]
    names: Mapping[int, str] = field(default_factory=dict)


def require_class(index: int, classes: int | None, where: str) -> int:
    """`classes` is how many the model has, if that is known."""
    if index < 0 or index >= (classes or 1 << 31):
        known = f"The model's are 0 to {classes - 1}" if classes else "Classes count from 0"
        raise InputError(f"{where} has the class {index}. {known}: check that these labels are for this model.")
    return index


def whole_number(text: str) -> int | None:
    """Also as a spreadsheet or numpy writes it, such as `3.0`."""
    try:
        number = float(text.replace(",", "."))
    except ValueError:
        return None
    return int(number) if number.is_integer() else None
