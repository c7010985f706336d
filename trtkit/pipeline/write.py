"""Writing: the engine with its record, the calibration cache, and the tuned plan."""

import hashlib
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from trtkit import __version__
from trtkit.calibrators.cache import TextCache, render
from trtkit.core import files
from trtkit.core.ends import ends_in
from trtkit.core.files import PathLike
from trtkit.core.record import Record, Target, write_engine
from trtkit.core.results import BuildLatency, Split
from trtkit.core.serialization import plain
from trtkit.graph.batching.proof import prove_independence
from trtkit.graph.edit import tensors
from trtkit.graph.modules import unsaid_modules
from trtkit.graph.origins import origins_of
from trtkit.graph.save import save_model
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.compile import Built
from trtkit.pipeline.ends import outer_profiles
from trtkit.pipeline.int8_kernels import with_engine_share
from trtkit.pipeline.optimize import passes_of
from trtkit.pipeline.recheck import candidate_key
from trtkit.pipeline.reuse import outputs_key
from trtkit.pipeline.storage.cache import HEADER, write_cache
from trtkit.pipeline.storage.provenance import model_key, provenance_of
from trtkit.pipeline.storage.recipes import for_original, pack_recipe
from trtkit.pipeline.storage.tuned_plan import ARCHIVE, TunedPlan, split_key
from trtkit.quantization.sparsity import count_sparse
from trtkit.spec.build import BuildSpec
from trtkit.spec.data import with_found
from trtkit.spec.options import QUANTIZED, changed


def write_files(
    spec: BuildSpec, target: Target, verdict: Verdict, built: Built, latency: BuildLatency | None, key: dict[str, Any]
) -> Record:
    """Write all that the spec asks for, the engine last. `key` is the `build_key` from before the build."""
    candidate, workload = verdict.candidate, verdict.candidate.workload
    if spec.save_onnx:
        save_model(built.model, spec.save_onnx)
    save_cache(spec, candidate, built.native_cache)
    written = outputs_key(spec)
    if candidate.calibration.cached:  # what was read counts, though another build may have replaced it since
        del written["calib_cache"]
    data, validation = (with_found(each, workload.found) for each in (spec.data, spec.validation))
    settings = replace(spec, data=data, validation=validation).settings()
    weight_files = () if spec.weights else workload.files[1:]
    found = findings(spec, verdict, built.model)
    if found["int8"]:
        found["int8"] = with_engine_share(found["int8"], candidate, built, target)
    scores = verdict.accuracy.tasks if verdict.accuracy else ()
    profiles = outer_profiles(workload.profiles, workload.ends.front)
    record = Record(
        plan_sha256=hashlib.sha256(built.engine).hexdigest(),
        trtkit=__version__,
        model=str(_located(spec.model)),
        target=target,
        precision=built.precision,
        profiles=tuple({name: str(ranges) for name, ranges in profile.items()} for profile in profiles),
        plugins=tuple(settings["options"]["plugins"]),
        debug_tensors=built.debug_tensors,
        dla_core=spec.options.dla_core,
        model_files=tuple(os.path.relpath(path, spec.model.parent).replace(os.sep, "/") for path in weight_files),
        settings=settings,
        key=key | candidate_key(spec, candidate) | written,
        origins=origins_of(built.model).nodes,
        latency=latency,
        inputs=built.tensors.inputs,
        outputs=built.tensors.outputs,
        shape_tensors=built.tensors.shape_tensors,
        independence=prove_independence(workload.original, workload.profiles),
        info=spec.info,
        class_names=max((task._class_names for task in scores), key=len, default=()),
        **found,
    )
    write_engine(spec.destination, built.engine, record)
    return record


def findings(spec: BuildSpec, verdict: Verdict, model: ir.Model) -> dict[str, Any]:
    """Return the fields that an engine's record and the result of `quantize` share."""
    candidate = verdict.candidate
    return {
        **dict.fromkeys(QUANTIZED),
        **verdict.summaries,
        "timing_only": candidate.timing_only,
        "data": candidate.workload.data.description if candidate.check_data is not None else None,
        "sparsity": count_sparse(model) if spec.precision.sparsity else None,
        "fp32_nodes": candidate.fp32_nodes,
        "accuracy": verdict.accuracy,
        "gate": verdict.gate(spec.check),
        "rewrites": dict(candidate.workload.rewrites),
        "ends": candidate.workload.ends or ends_in(model.metadata_props),
        "modules": unsaid_modules(candidate.workload.original),
    }


def save_cache(spec: BuildSpec, candidate: Candidate, native_text: str | None = None) -> None:
    """Write the cache, if there was a fresh calibration on real data. `native_text` is one that TensorRT made."""
    workload, recipe, calibration = candidate.workload, candidate.recipe, candidate.calibration
    path, text = spec.precision.calib_cache, native_text
    if path is None or calibration.cached or candidate.timing_only or not spec.has_real_data:
        return
    # Where the gate has returned every layer, the cache still spares the next build the search.
    explicit = bool(recipe.plan.quantized or recipe.ranges)
    if explicit:
        known = tensors(workload.original)
        text = render(TextCache(HEADER, {name: limit for name, limit in recipe.ranges.items() if name in known}))
    if text is not None:
        stored = for_original(recipe, workload) if explicit else None
        write_cache(path, text, provenance_of(spec, workload), stored, calibration.peaks, calibration.samples)


def save_plan(spec: BuildSpec, target: Target, candidate: Candidate, title: str, path: PathLike) -> None:
    """Write the candidate as a tuned plan, for `--plan`."""
    workload, calibration = candidate.workload, candidate.calibration
    recipe, arrays = pack_recipe(for_original(candidate.recipe, workload))
    tuned = TunedPlan(
        title=title,
        model=model_key(spec, workload),
        target=target,
        precision=plain(changed(replace(spec.precision, calib_cache=None))),
        passes=tuple(each.id for each in passes_of(workload)),
        optimization_level=spec.options.optimization_level,
        max_aux_streams=spec.options.max_aux_streams,
        recipe=recipe,
        peaks=dict(calibration.peaks),
        source=calibration.source,
        samples=calibration.samples,
        split=None if Split.CALIBRATION in candidate.used_for else split_key(spec),
        used_for=candidate.used_for,
        found_preprocessing=workload.found is not None,
        front=workload.ends.front.preprocessing if workload.ends.front else None,
    )
    files.write(path, ARCHIVE.pack(tuned, arrays))


def _located(model: Path) -> Path:
    """Return the model's real path. A link into a download cache's store stays, since its files are beside it."""
    real = model.resolve()
    return real if real.suffix else model.parent.resolve() / model.name
