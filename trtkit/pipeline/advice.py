"""The warnings that go with a result. A reused engine gets them again."""

import logging

from trtkit.core.names import listing
from trtkit.core.results import Accuracy, Int8Summary

log = logging.getLogger(__name__)

TIMING_ONLY = "trtkit INT8 calibrated on random data: timing only"


def warn_of_accuracy(timing_only: bool, accuracy: Accuracy | None, int8: Int8Summary | None) -> None:
    if timing_only:
        log.warning("INT8 was calibrated on random data, so it is good for timing only. Give --images or --data.")
    elif accuracy and accuracy.collapsed:
        signs = [f"the error is {accuracy.error:.3g}"]
        if accuracy.agreement is not None:
            signs.append(f"{accuracy.agreement_kind} agreement is {accuracy.agreement:.0%}")
        signs += [
            f"'{each.name}' lost {each.lost_channels} channels" for each in accuracy.outputs if each.lost_channels
        ]
        worst = f" The worst layers are {listing(int8.worst_layers)}." if int8 and int8.worst_layers else ""
        if int8 is None:
            remedy = "Find the cause with `trtkit compare`, and use --keep-fp32"
        elif int8.method != "auto":
            remedy = "Calibrate with --calibrator explicit --method auto, the defaults"
        else:
            remedy = "Use --keep-float, or let --max-error return layers to float"
        log.warning("ACCURACY COLLAPSED: %s.%s %s.", ", ".join(signs), worst, remedy)
