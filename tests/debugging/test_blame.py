import math
import random

from trtkit.debugging.comparison.blame import FP32_NOISE, _noise_levels
from trtkit.debugging.comparison.results import Suspect
from trtkit.debugging.comparison.tracing import Step


def test_a_steps_noise_is_the_upper_quartile_of_the_others():
    def quartile(steps):
        errors = sorted(step.suspect.added_error for step in steps if math.isfinite(step.suspect.added_error))
        return errors[(len(errors) - 1) * 3 // 4] if errors else 0

    draw = random.Random(0)
    for count in list(range(12)) * 10:
        errors = draw.choices([0, 0.1, 0.2, 0.3, 0.4, math.inf, math.nan], k=count)
        steps = [Step(Suspect("t", "n", draw.choice("AB"), "node", error), 0) for error in errors]
        for step, level in zip(steps, _noise_levels(steps), strict=True):
            others = [other for other in steps if other is not step]
            peers = [other for other in others if other.suspect.op_type == step.suspect.op_type]
            assert level == max(quartile(others), quartile(peers), FP32_NOISE)
