"""Whether a rewritten model still gives its original's answers."""

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Arrays
from trtkit.graph.edit import input_specs

TOLERANCE = 1e-3  # of an output's largest magnitude


def is_random(model: ir.Model) -> bool:
    return any(node.op_type.startswith(("Random", "Multinomial")) for node in model.graph.all_nodes())


def trial_feed(model: ir.Model) -> Arrays:
    """Seeded inputs that nearly any model takes."""
    random, feed = np.random.default_rng(0), {}
    for spec in input_specs(model):
        shape = [size if size >= 0 else 64 if axis else 1 for axis, size in enumerate(spec.shape)]
        feed[spec.name] = (random.uniform(0, 1, shape) if "float" in spec.dtype else np.ones(shape)).astype(spec.dtype)
    return feed


def changed_output(got: Arrays, expected: Arrays) -> str | None:
    """The first output that differs by more than rounding explains."""
    for name, want in expected.items():
        if isinstance(want, np.ndarray) and want.dtype.kind in "fiub":
            slack = TOLERANCE * np.abs(want[np.isfinite(want)].astype(np.float64)).max(initial=0)
            if got[name].shape != want.shape or not np.allclose(got[name], want, rtol=0, atol=slack, equal_nan=True):
                return name
    return None
