"""What a case of the self-test found."""

from dataclasses import dataclass
from typing import Literal

from trtkit.core.errors import TrtkitError

Outcome = Literal["works", "builds", "failed", "absent", "not tried"]


@dataclass(frozen=True)
class CaseResult:
    """One case's result. It `works` if it ran and was right, and `builds` if there is no GPU to run it on."""

    name: str
    outcome: Outcome
    detail: str
    seconds: float


def describe_error(error: Exception) -> str:
    text = str(error) if isinstance(error, TrtkitError) else f"{type(error).__name__}: {error}"
    return text.removesuffix(" Run `trtkit doctor`.")
