"""The gate that `tune` takes when it is given none."""

import logging
from dataclasses import replace

from trtkit.evaluation.engine_check import engine_baseline
from trtkit.execution.workload import Workload
from trtkit.pipeline.spec import BuildSpec

log = logging.getLogger(__name__)

WITH_LABELS = 0.01
# Against the float model every changed answer counts as a loss, though about as many turn right as wrong.
WITHOUT_LABELS = {"classify": 0.03, "sequence": 0.03, "detect": 0.1, "segment": 0.05, "embed": 0.01, "image": 0.01}
UNKNOWN_TASK = 0.05
SAMPLES = 32


def with_gate(spec: BuildSpec, workload: Workload) -> BuildSpec:
    if spec.check.gated:
        return spec
    if spec.task.labels or spec.task.metric:
        drop, subject = WITH_LABELS, "your metric" if spec.task.metric else "a task with labels"
    else:
        with engine_baseline(workload, workload.data.split(SAMPLES)[0], spec.check, spec.task) as baseline:
            tasks = baseline.judge.tasks if baseline.judge else {}
        # As `--max-drop` does, go by the outputs whose meaning is known.
        kinds = [task.kind for task, how in tasks.items() if how != "unsure"] or ["tensor"]
        drop, kind = min((WITHOUT_LABELS.get(kind, UNKNOWN_TASK), kind) for kind in kinds)
        subject = f"the task {kind} with no labels"
    log.info("No gate is given, so it is --max-drop %g, the default for %s.", drop, subject)
    return replace(spec, check=replace(spec.check, max_drop=drop))
