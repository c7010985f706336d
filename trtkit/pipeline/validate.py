"""Validating: comparing a candidate with its float model, in simulation or on its engine, against the gates."""

import logging
from contextlib import ExitStack, suppress
from dataclasses import replace

from trtkit.core.errors import GateError, InputError, UnsupportedError
from trtkit.core.names import listing
from trtkit.core.record import Target
from trtkit.core.results import Accuracy
from trtkit.data.dataset import Dataset
from trtkit.evaluation.advice import task_class
from trtkit.evaluation.check import Simulator, engine_evaluator
from trtkit.evaluation.corners import beyond_simulation
from trtkit.evaluation.evaluator import Evaluator
from trtkit.evaluation.gates import nothing_compared, undecided, unfounded, where_checked
from trtkit.evaluation.limits import leniency
from trtkit.execution.engine_runner import EngineRunner
from trtkit.execution.noise import own_noise, random_nodes
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.ends import outer
from trtkit.quantization.existing import is_quantized
from trtkit.runtime.target import usable_gpu
from trtkit.spec.build import BuildSpec
from trtkit.spec.options import QUANTIZED
from trtkit.spec.tasks import TaskOptions

log = logging.getLogger(__name__)

# An engine with this many times its simulation's error has a fault: the two differ only in where they round.
FAULTY = 2
# Times the default gate. On any 8 pictures of COCO, YOLOv8n's decoded boxes change by under 2.3 of it in INT8, and nine
# times in ten by over 5.5 if NMS leaves one box of each class.
FAR_WORSE = 4


class Validator(ExitStack):
    """Checks candidates of one `workload`. While it is open, the float model runs once on each set of samples."""

    def __init__(self, spec: BuildSpec, workload: Workload) -> None:
        super().__init__()
        self._spec, self._workload = spec, workload
        self._simulators: dict[Dataset, Simulator] = {}
        self._evaluators: dict[Dataset, Evaluator] = {}

    def simulator(self, data: Dataset | None) -> Simulator:
        assert data is not None
        if data not in self._simulators:
            self._simulators[data] = Simulator.for_check(self._workload, data, self._spec.check, self._spec.task)
        return self._simulators[data]

    def in_simulation(self, candidate: Candidate) -> Verdict:
        return simulate(candidate, self.simulator(candidate.check_data))

    @property
    def _engine_task(self) -> TaskOptions:
        """The task's options for the engine's outputs, which a back end has given other names."""
        task, back = self._spec.task, self._workload.ends.back
        return replace(task, tasks=(), _info=replace(task._info, task=back.task)) if back else task

    def on_engine(self, simulated: Verdict, engine: bytes) -> Verdict:
        """Return the verdict with the accuracy that its engine has."""
        check = self._spec.check
        try:
            accuracy = self._measure(simulated.candidate, engine)
        except CannotRun as error:
            if check.gated or check.check_on == "engine":
                raise
            log.warning("Accuracy is not checked: %s", error)
            return simulated
        if not check.gated and (noise := own_noise(self._workload.original, on_engine=True)):
            log.warning("Accuracy is not checked on the engine. %s", noise)
            return simulated
        before = simulated.accuracy
        if accuracy.collapsed and before and not before.collapsed and FAULTY * before.error < accuracy.error:
            log.warning(
                "In simulation the error is only %.3g, so the fault may lie with this TensorRT. "
                "Try fewer precision flags, or another TensorRT.",
                before.error,
            )
        return replace(simulated, accuracy=accuracy)

    def judge(self, simulated: Verdict, engine: bytes, target: Target) -> Verdict:
        """Return the verdict that stands for an engine.

        Where that is the simulation's, the engine still runs if it can, and its own stands if it shows a fault.
        """
        spec, candidate, workload = self._spec, simulated.candidate, self._workload
        if checks_on_engine(spec, candidate, target):
            return self.on_engine(simulated, engine)
        if simulated.first_miss and not simulated.accuracy:
            simulated = replace(simulated, accuracy=self.in_simulation(candidate).accuracy)
        comparable = spec.check.check_on == "auto" and not (workload.beyond_cpu or random_nodes(workload.model))
        # On synthetic pictures YOLOX-nano's few boxes change by 0.19 in a good INT8 model.
        unsteady = workload.data.synthetic and spec.validation is None and candidate.recipe.plan.quantized
        if comparable and _can_run(spec, candidate, target) and not (unsteady or candidate.timing_only):
            with suppress(CannotRun):
                if _shows_a_fault(accuracy := self._measure(candidate, engine), simulated.accuracy):
                    log.warning("The engine's answers are far worse than in simulation, so TensorRT may be at fault.")
                    return replace(simulated, accuracy=accuracy)
        return simulated

    def _measure(self, candidate: Candidate, engine: bytes) -> Accuracy:
        data = candidate.check_data
        assert data is not None
        with EngineRunner(engine, self._spec.options) as runner:
            if data not in self._evaluators:
                opening = engine_evaluator(outer(self._workload), data.frames, self._spec.check, self._engine_task)
                self._evaluators[data] = self.enter_context(opening)
            outcome = self._evaluators[data].evaluate(runner, "Checking the engine", intervals=True)
        return outcome.accuracy.on_samples(candidate.used_for)


def _shows_a_fault(engine: Accuracy, simulated: Accuracy | None) -> bool:
    """Return whether the answers are far worse than rounding explains. Errors say nothing of outputs in a new order."""
    before = {name: value for task in (simulated.tasks if simulated else ()) for name, value in task.stand_ins.items()}
    for task in engine.tasks:
        most = FAR_WORSE * task_class(task).default_drop * leniency(engine)
        if any(value > max(most, FAULTY * before.get(name, 0)) for name, value in task.stand_ins.items()):
            return True
    collapsed = any(task.collapsed and task.certain for task in engine.tasks)
    return collapsed and not (engine.synthetic or (simulated and simulated.collapsed))


def _can_run(spec: BuildSpec, candidate: Candidate, target: Target | None) -> bool:
    return bool(target and candidate.check_data is not None and usable_gpu(target, spec.options.device))


def checks_on_engine(spec: BuildSpec, candidate: Candidate, target: Target | None) -> bool:
    """Return whether the candidate's final check is on its engine. With no `target`, none is built."""
    if not _can_run(spec, candidate, target):
        return False
    if candidate.recipe.plan.implicit or spec.check.check_on != "auto":
        return candidate.recipe.plan.implicit or spec.check.check_on == "engine"
    if random_nodes(candidate.workload.model) and candidate.workload.checked:
        return False  # only a simulation can give both sides the same random numbers
    # Past NMS, a plugin or not, the slightest change reorders the outputs. What goes into it compares better.
    ranked = (back := candidate.workload.ends.back) and back.max_detections
    return not ((candidate.workload.unchecked or ranked) and candidate.workload.checked)


def simulate(candidate: Candidate, simulator: Simulator) -> Verdict:
    """Simulate the candidate on the samples of its check, which the `simulator` has."""
    outcome = simulator.simulate(candidate.typed, "Checking against the float model", intervals=True)
    return Verdict(candidate, outcome.accuracy.on_samples(candidate.used_for))


def check_in_simulation(
    spec: BuildSpec, candidate: Candidate, target: Target | None
) -> tuple[Verdict, Simulator] | None:
    """Simulate the candidate, where that is possible and of use, and return the simulator too.

    If the engine will be checked, only accuracy control needs a simulation.
    """
    check, workload, plan, data = spec.check, candidate.workload, candidate.recipe.plan, candidate.check_data
    engine_follows = checks_on_engine(spec, candidate, target)
    may_change = bool(plan.quantized) and not (spec.plan or candidate.timing_only)
    if data is None or plan.implicit or (engine_follows and not may_change):
        return None
    if is_quantized(workload.model) and not plan.half:
        if check.gated:
            raise InputError(
                "The model is already quantized, so a simulation has nothing to compare it with. "
                "Start from the float model, or use --check-on engine."
            )
        return None
    try:
        if not workload.checked:
            raise CannotRun("onnxruntime cannot run the model's plugins.")
        simulator = Simulator.for_check(workload, data, check, spec.task)
        verdict = simulate(candidate, simulator)
    except CannotRun as error:
        if check.gated and check.check_on != "engine":
            raise UnsupportedError(f"The gate cannot be simulated: {error} Use --check-on engine.") from error
        log.log(logging.INFO if engine_follows else logging.WARNING, "Accuracy is not simulated: %s", error)
        return None
    if not engine_follows:
        _note_limits(candidate, data)
    return verdict, simulator


def _note_limits(candidate: Candidate, data: Dataset) -> None:
    """Say what the simulation cannot show."""
    workload, plan = candidate.workload, candidate.recipe.plan
    if workload.unchecked:
        stop = "the first plugin" if workload.beyond_cpu else "the final NMS, TopK or ArgMax"
        log.info("The simulation stops at %s, and compares %s.", stop, listing(workload.checked))
    if noise := own_noise(workload.original, on_engine=False):
        log.warning("%s", noise)
    if large := beyond_simulation(workload, data):
        log.warning(
            "%s is too large to simulate, so an overflow there would go unseen. On a GPU, the check runs there too.",
            listing(large),
        )
    if not (plan.quantized or plan.half or plan.half_io):
        log.warning(
            "No precision is reduced, so the simulation compares the model with itself. "
            "Only --check-on engine checks TensorRT's own arithmetic."
        )


def require_gates(spec: BuildSpec, verdict: Verdict) -> None:
    """Raise GateError, with what stands in the way, if the verdict misses its gate."""
    accuracy = verdict.accuracy
    if accuracy is None or not (reason := verdict.missed(spec.check)):
        return
    if unfounded(accuracy) and (spec.check.gated or nothing_compared(accuracy)):
        remedy = "Give data that the model can take: --images, --data, --text, or --range for random data."
    elif noise := own_noise(verdict.candidate.workload.original, accuracy.ran_on == "engine"):
        remedy = noise
    elif spec.check.gated and any(task.near_chance for task in accuracy.tasks):
        remedy = "Check the preprocessing and the labels' class order."
    else:
        remedy = _obstacles(spec, verdict)
    if doubt := undecided(accuracy, spec.check):
        remedy = f"{doubt} {remedy}"
    result = {"accuracy": accuracy, "int8": None, **verdict.summaries}
    raise GateError(f"The gate is missed {where_checked(accuracy)}: {reason}. {remedy} Nothing was written.", result)


def _obstacles(spec: BuildSpec, verdict: Verdict) -> str:
    """Name the user's options that keep layers from returning to a wider type."""
    check, precision, plan = spec.check, spec.precision, verdict.candidate.recipe.plan
    reduced = plan.needs_ranges or (plan.half and check.gated)
    share = f"--min-int8-share {check.least_share:g}"
    share += " (the default beside your own gate; 0 lifts it)" * (check.min_int8_share is None)
    binding = {
        share: reduced and check.least_share,
        "--layer-precision": {*precision.layer_precision.values()} - {"fp32", *(QUANTIZED if check.gated else ())},
        "--tensor-range": plan.quantized and precision.tensor_ranges and not check.gated,
        "--io-type fp16": plan.half_io,
    }
    options = ["--plan"] if spec.plan else [option for option, binds in binding.items() if binds]
    loosen = "loosen the gate" if check.gated else "accept the loss with --max-drop, --max-error or --no-gate"
    if verdict.accuracy and verdict.accuracy.collapsed:  # which no gate allows
        loosen = f"accept the collapse with --no-gate{' in place of your gate' * check.gated}"
    if not options:
        tf32 = verdict.accuracy and verdict.accuracy.ran_on == "engine" and spec.options.tf32
        return f"FP32 misses it too. {f'Try --no-tf32, or {loosen}' if tf32 else loosen.capitalize()}."
    worst = f" The worst layers are {listing(verdict.worst_layers)}." if verdict.worst_layers else ""
    return f"No more may return to a wider type under {listing(options)}. Change that, or {loosen}.{worst}"
