"""Whether a measured accuracy meets the user's gates."""

from trtkit.core.errors import InputError
from trtkit.core.options import Check
from trtkit.core.results import Accuracy


def missed(accuracy: Accuracy, check: Check) -> str | None:
    """How the gates are missed, if they are."""
    if not check.gated:
        return None
    if check.min_agreement is not None and accuracy.agreement is None:
        raise InputError(
            "--min-agreement needs class scores, or a YOLO-style head that finds boxes in these samples, "
            "and this model gives neither. Use --max-error."
        )
    if accuracy.error == float("inf"):
        return "an output has NaN, infinity or a shape that the float model's lacks"
    if check.max_error is not None and accuracy.error > check.max_error:
        return f"the error is {accuracy.error:.4g}, over --max-error {check.max_error:g}"
    if check.min_agreement is not None and (accuracy.agreement or 0) < check.min_agreement:
        return f"agreement is {accuracy.agreement:.4g}, under --min-agreement {check.min_agreement:g}"
    lost = [output for output in accuracy.outputs if output.lost_channels]
    return f"'{lost[0].name}' has lost {lost[0].lost_channels} of its channels" if lost else None
