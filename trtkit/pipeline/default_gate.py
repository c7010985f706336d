"""Choosing a gate for a spec that has none, by its tasks. `tune` always needs one."""

import logging
from dataclasses import replace

from trtkit.evaluation.check import engine_evaluator
from trtkit.evaluation.tasks.tensor import Tensor
from trtkit.execution.workload import Workload
from trtkit.spec.build import FEW_SAMPLES, BuildSpec

log = logging.getLogger(__name__)

WITH_LABELS = 0.01  # one point of the task's metric. Without labels, each task has its own `default_drop`


def with_gate(spec: BuildSpec, workload: Workload) -> BuildSpec:
    """Return the spec with the `--max-drop` that suits its tasks, unless it has a gate."""
    if spec.check.gated:
        return spec
    if spec.task.labels or spec.task.metric:
        drop, subject = WITH_LABELS, "your metric" if spec.task.metric else "a task with labels"
    else:
        with engine_evaluator(workload, workload.data.split(FEW_SAMPLES)[0], spec.check, spec.task) as evaluator:
            tasks = evaluator.tasks.chosen if evaluator.tasks else {}
        # As `--max-drop` does, go by the outputs whose meaning is known.
        known = [(task.default_drop, task.kind) for task, how in tasks.items() if how != "unsure"]
        drop, kind = min(known, default=(Tensor.default_drop, Tensor.kind))
        subject = f"the task {kind} with no labels"
    log.info("No gate is given, so it is --max-drop %g, the default for %s.", drop, subject)
    return replace(spec, check=replace(spec.check, max_drop=drop))
