"""From a float model to a reduced-precision one that has been checked by simulation."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from trtkit.calibrators import companion as stored
from trtkit.calibrators.cache import TextCache, render
from trtkit.core.errors import GateError, InputError, UnsupportedError
from trtkit.core.names import listing, suggest
from trtkit.core.options import Check, Precision
from trtkit.core.results import Accuracy, Int8Summary
from trtkit.data.dataset import Dataset
from trtkit.data.sources import RandomData, fingerprint
from trtkit.evaluation.reference import Reference, missed
from trtkit.evaluation.tally import is_class_scores
from trtkit.execution.onnx_runner import CannotRun
from trtkit.execution.workload import Workload
from trtkit.graph.edit import input_specs, name_of, tensors
from trtkit.pipeline import recipes as int8
from trtkit.pipeline.advice import TIMING_ONLY
from trtkit.quantization.existing import is_quantized
from trtkit.quantization.half_conversion import convert_half, observed_tensors, plan_half
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import apply_recipe
from trtkit.quantization.selection import float_nodes, select
from trtkit.search import sensitivity as damage
from trtkit.search.calibration import observe

log = logging.getLogger(__name__)


@dataclass
class Reduction:
    """The steps from `workload` to a reduced-precision model, and what they have found so far.

    `run` calibrates, plans half precision, checks and meets the gates. `model_hash` identifies the model to its cache.
    """

    workload: Workload
    precision: Precision
    check: Check
    model_hash: str
    calibrated: int8.Calibrated | None = None
    cached: stored.CachedCalibration | None = None
    fp32_nodes: dict[str, str] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    worst_layers: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        workload, precision = self.workload, self.precision
        self.selection = select(workload.model, precision)
        self.prequantized = is_quantized(workload.model)
        self.native = precision.calibrator == "native" and not self.prequantized
        self.has_data = not (workload.source is None or isinstance(workload.source, RandomData))
        self.peaks: Mapping[str, float] = {}
        self.timing_only = workload.model.graph.name == TIMING_ONLY
        self.held_out = False
        self.check_data: Dataset | None = None
        self._last_typed: tuple[Recipe | None, ir.Model] | None = None
        if self.timing_only and self.check.gated:
            raise InputError(
                "The model was calibrated on random data, so an accuracy gate on it means nothing. "
                "Start from the float model, with --images or --data."
            )
        inputs = [spec.name for spec in input_specs(workload.model)]
        if (mask := self.check.mask) is not None and mask not in inputs:
            raise InputError(f"--mask '{mask}' names no input of the model. {suggest(mask, inputs)}")

    def run(self, simulate: bool = True) -> None:
        """Without `simulate` the caller checks the engine instead, so only a gate on INT8 is simulated."""
        precision = self.precision
        if precision.label == "FP32" and not self.check.gated and self.check.check_on != "engine":
            return
        start = self._start()
        self._split_data(start)
        if self.check_data is not None:
            _announce(self.workload)
        watched = observed_tensors(self.workload.model) if precision.half else []
        if start is not None and not self.native:
            self.calibrated = int8.obtain(
                self.workload, start, self.cached, self.fit_data, precision, self.check, watched
            )
            self.peaks = self.calibrated.peaks
        if precision.half:
            self._plan_half(watched)
        if self.check_data is not None and not self.native and (simulate or (self.calibrated and self.check.gated)):
            self._simulate()

    @property
    def label(self) -> str:
        """The precision that was reached, which has no INT8 if no layer could take it."""
        quantized = self.prequantized or self.native or self.calibrated is not None
        return "+".join(filter(None, ["INT8" if quantized else "", (self.precision.half or "").upper()])) or "FP32"

    @property
    def summary(self) -> Int8Summary | None:
        return int8.summarize(self.workload, self.calibrated, self.worst_layers) if self.calibrated else None

    def portable(self, recipe: Recipe | None = None) -> ir.Model:
        """Q/DQ in an FP32 graph."""
        recipe = recipe or (self.calibrated.recipe if self.calibrated else None)
        return apply_recipe(self.workload.model, recipe) if recipe else self.workload.model

    def typed(self, recipe: Recipe | None = None) -> ir.Model:
        """With half precision written into the graph as well."""
        recipe = recipe or (self.calibrated.recipe if self.calibrated else None)
        if self._last_typed is None or self._last_typed[0] is not recipe:
            model, half = self.portable(recipe), self.precision.half
            self._last_typed = recipe, convert_half(model, half, self.pinned(model)) if half else model
        return self._last_typed[1]

    def pinned(self, model: ir.Model) -> set[str]:
        """The FP32 nodes, with any rescaling that was added in front of them."""
        originals = {node.name for node in self.workload.model.graph}
        pinned = set(self.fp32_nodes)
        for node in reversed(model.graph):
            if node.name not in originals and any(later.name in pinned for later in node.successors()):
                pinned.add(name_of(node))
        return pinned

    def _start(self) -> Recipe | None:
        """The user's part of the recipe, or None if there is nothing to quantize."""
        workload, precision = self.workload, self.precision
        if not precision.any_int8:
            return None
        if self.prequantized:
            log.warning("The model already has Q/DQ nodes. They are used as they are, with no calibration.")
            return None
        start = int8.starting_recipe(workload, precision, float_nodes(workload, precision, self.selection))
        if not self.native and workload.layers.keys() <= start.float_nodes.keys():
            log.warning("No layer runs in INT8: the model has no convolution or matrix product that may be quantized.")
            return None
        if precision.calib_cache is not None:
            self._load_cache()
        return start

    def _load_cache(self) -> None:
        path = self.precision.calib_cache
        assert path is not None
        if isinstance(self.workload.source, RandomData) and not Path(path).exists():
            log.warning("%s is not written: ranges from random data must not be taken for real ones.", path)
        else:
            self.cached = stored.load(path, self.provenance, self.has_data)

    @cached_property
    def provenance(self) -> stored.Provenance:
        names = ("method", "percentile", "calibrator", "keep_float", "keep_fp32", "layer_precision", "tensor_ranges")
        settings = {name: getattr(self.precision, name) for name in names}
        settings |= {"shapes": self.workload.profiles[0], "check": self.check if self.check.gated else None}
        model = f"{self.model_hash}:{self.precision.input_type}:{','.join(self.workload.options.extra_outputs)}"
        return stored.Provenance(model, fingerprint(self.workload.source), settings)

    def _split_data(self, start: Recipe | None) -> None:
        """Every sample calibrates, unless a gate needs some that played no part."""
        data, check = self.workload.data, self.check
        fits = start is not None and (self.native or int8.needs_calibration(self.workload, start))
        self.timing_only |= fits and not self.has_data and self.cached is None
        self.fit_data, self.held_out = data, not fits
        if (start is not None or self.prequantized) and not self.has_data and check.gated:
            raise InputError("An accuracy gate on INT8 means nothing on random data. Give --images or --data.")
        if start is not None and not self.has_data and not self.timing_only:
            if check.check_on == "engine":
                raise InputError("--check-on engine needs data to check with. Give --images or --data.")
            log.warning("Accuracy is not checked, as there is no data. Give --images or --data.")
        elif fits and check.gated and (self.cached is None or self.cached.fresh):
            self.check_data, self.fit_data = data.split(min(check.check_samples, max(1, len(data) // 3)), seed=1)
            self.held_out = True
            if not len(self.fit_data):
                raise InputError("A gate needs samples besides those that calibrate. Give more data.")
        else:
            self.check_data = data.split(check.check_samples, seed=1)[0]

    def _plan_half(self, watched: list[str]) -> None:
        workload, half = self.workload, self.precision.half
        assert half is not None
        if not self.peaks:
            try:
                self.peaks = observe(workload, workload.model, [], watched, self.fit_data, "auto").peaks
            except CannotRun as error:
                log.warning("Half precision is planned without seeing any values. %s", error)
        peaks = dict(self.peaks)
        for name, limit in self.cached.cache.ranges.items() if self.cached and not self.cached.peaks else ():
            peaks[name] = max(peaks.get(name, 0), limit)
        self.fp32_nodes = plan_half(workload.model, half, peaks, self.selection.fp32, self.selection.only_half)

    def _simulate(self) -> None:
        assert self.check_data is not None
        if self.prequantized and not self.precision.half:
            if self.check.gated:
                raise InputError(
                    "The model is already quantized, so a simulation has nothing to compare it with. "
                    "Start from the float model, or use --check-on engine."
                )
            return
        try:
            if not self.workload.checked:
                raise CannotRun("onnxruntime cannot run the model's plugins.")
            reference = Reference.simulated(self.workload, self.check_data, self.check.mask)
            self.accuracy = reference.simulate(self.typed(), self.held_out)
        except CannotRun as error:
            if self.check.gated and self.check.check_on != "engine":
                raise UnsupportedError(f"The gate cannot be simulated: {error} Use --check-on engine.") from error
            log.warning("Accuracy is not simulated: %s", error)
            return
        if self.workload.unchecked:
            stop = "the first plugin" if self.workload.beyond_cpu else "the final NMS, TopK or ArgMax"
            log.info("The simulation stops at %s, and compares %s.", stop, listing(self.workload.checked))
        if missed(self.accuracy, self.check) and self.calibrated:
            self._return_layers_to_float(reference, self.calibrated)
        self.judge(self.accuracy)

    def _return_layers_to_float(self, reference: Reference, calibrated: int8.Calibrated) -> None:
        measured: dict[frozenset[str], Accuracy] = {}

        def passes(recipe: Recipe) -> bool:
            accuracy = reference.compare(self.typed(recipe)).accuracy("simulation", self.held_out)
            measured[frozenset(recipe.float_nodes)] = accuracy
            return not missed(accuracy, self.check)

        def allowed(recipe: Recipe) -> bool:
            return int8.int8_share(self.workload, recipe) >= max(self.check.min_int8_share, 1e-12)

        # If half precision alone misses the gate, no choice of INT8 layers can mend it.
        if passes(damage.with_float(calibrated.recipe, list(self.workload.layers))):
            ranking = Reference.simulated(self.workload, self.fit_data.split(8)[0], self.check.mask)
            recipe, self.worst_layers = damage.relax(ranking, calibrated.recipe, passes, allowed)
            if recipe:
                self.calibrated = replace(calibrated, recipe=recipe)
                self.accuracy = measured[frozenset(recipe.float_nodes)]

    def judge(self, accuracy: Accuracy) -> None:
        """Take a check's result: raise if it misses a gate, and look for the cause of a collapse."""
        self.accuracy = accuracy
        if reason := missed(accuracy, self.check):
            if self.worst_layers and accuracy.ran_on == "simulation":
                self.worst_layers = dict(list(self.worst_layers.items())[:5])
                remedy = (
                    f"Meeting it would leave less INT8 than --min-int8-share {self.check.min_int8_share:g}. "
                    f"The worst layers are {listing(self.worst_layers)}."
                )
            else:
                remedy = "Keep more in higher precision with --keep-float or --keep-fp32, or loosen the gate."
            result = {"accuracy": accuracy, "int8": self.summary}
            raise GateError(f"The gate is missed in {accuracy.ran_on}: {reason}. {remedy} Nothing was written.", result)
        if accuracy.collapsed and self.calibrated and self.workload.checked and not self.timing_only:
            assert self.check_data is not None
            recipe, mask = self.calibrated.recipe, self.check.mask
            if accuracy.ran_on == "engine":
                simulated = Reference.simulated(self.workload, self.check_data, mask).simulate(self.typed(), False)
                if not simulated.collapsed and simulated.error < accuracy.error / 2:
                    log.warning(
                        "In simulation the error is only %.3g, so the fault may lie with this TensorRT. "
                        "Try fewer precision flags, or another TensorRT.",
                        simulated.error,
                    )
                    return
            self.worst_layers = self.worst_layers or damage.worst_layers(self.workload, self.check_data, mask, recipe)

    def save_cache(self, native_text: str | None = None) -> None:
        """Only a fresh calibration on real data is written, and only once the gates hold."""
        path = self.precision.calib_cache
        if path is None or self.cached is not None or self.timing_only:
            return
        if native_text is not None:
            stored.save(path, native_text, self.provenance, None, self.peaks, len(self.fit_data))
        elif self.calibrated:
            recipe, known = self.calibrated.recipe, tensors(self.workload.model)
            ranges = {name: limit for name, limit in recipe.ranges.items() if name in known}
            text = render(TextCache(stored.HEADER, ranges))
            stored.save(path, text, self.provenance, recipe, self.peaks, len(self.fit_data))


def _announce(workload: Workload) -> None:
    data = workload.data
    log.info("Data: %s", data.description)
    outputs = [(name_of(value), value.shape or ()) for value in workload.model.graph.outputs]
    sizes = [(name, tuple(size if isinstance(size, int) else -1 for size in shape)) for name, shape in outputs]
    if data.default_preset and any(is_class_scores(name, shape) for name, shape in sizes):
        log.warning(
            "This looks like a classifier, but the images get the default preset, yolo. The check cannot see wrong "
            "preprocessing: pass --preprocess imagenet, or --preprocess yolo if that is right."
        )
