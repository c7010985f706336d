"""Why a layer is not quantized."""

from dataclasses import dataclass
from enum import Enum


class Reason(str, Enum):
    """Records, calibration caches and tuned plans store the values, so those never change."""

    OPTION = "option"  # the user's
    PLACEMENT = "placement"  # the layer cannot take the format, or would gain nothing from it
    UNRANGED = "unranged"
    UNSCALED = "unscaled"
    UNCACHED = "uncached"
    UNCOMPARED = "uncompared"
    ACCURACY = "accuracy"  # trtkit 0.2's accuracy control, with no gate
    GATE = "gate"
    GATE_RETRY = "gate-retry"  # the test samples had refused an earlier choice, and so had a say in this one
    TUNED = "tuned"


FOR_A_GATE = {Reason.GATE, Reason.GATE_RETRY}
FP32_FOR_A_GATE = "returned to FP32 to meet the gate"  # as a plan's `fp32_nodes` store it, so it never changes

# The JSON of a result has the sentences too, which is why they are here and not in `report/`.
_SENTENCES = {
    Reason.UNRANGED: "no range is given for it",
    Reason.UNSCALED: "its range depends on the input's scale, which {} would give",
    Reason.UNCACHED: "the cache has no range for it",
    Reason.UNCOMPARED: "the gate compares nothing that depends on it",
    Reason.ACCURACY: "returned to float, since {} lost too much accuracy",
    Reason.GATE: "returned to float to meet the gate",
    Reason.GATE_RETRY: "returned to float to meet the gate, which fewer layers had missed",
    Reason.TUNED: "`trtkit tune` chose float",
}
# How trtkit 0.1 and 0.2 began each sentence, which was all that they stored. The first that fits counts.
_STORED_SENTENCES = {
    "--": Reason.OPTION,
    "no range is given": Reason.UNRANGED,
    "the cache has no range": Reason.UNCACHED,
    "the gate compares nothing": Reason.UNCOMPARED,
    "returned to float, since ": Reason.ACCURACY,
    "returned to float to meet the gate, which": Reason.GATE_RETRY,
    "returned to float to meet the gate": Reason.GATE,
    "`trtkit tune`": Reason.TUNED,
}


@dataclass(frozen=True)
class InFloat:
    """A reason with its `detail`: the option, placement's rule, or the formats that lost accuracy."""

    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return _SENTENCES.get(self.reason, "{}").format(self.detail)

    @classmethod
    def migrated(cls, sentence: str) -> "InFloat":
        """Return what a sentence that trtkit 0.1 or 0.2 stored stands for."""
        reason = next((each for start, each in _STORED_SENTENCES.items() if sentence.startswith(start)), None)
        if reason is Reason.ACCURACY:
            return cls(reason, sentence.split()[4])
        return cls(reason) if reason and reason is not Reason.OPTION else cls(reason or Reason.PLACEMENT, sentence)
