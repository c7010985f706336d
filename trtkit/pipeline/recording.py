"""Writing an engine, with its record and the other files that the spec asks for."""

import hashlib
import os
from typing import Any

from trtkit import __version__
from trtkit.core.record import Record, Target, write_engine
from trtkit.core.results import BuildLatency
from trtkit.graph.batching.proof import prove_independence
from trtkit.graph.origins import origins_of
from trtkit.graph.save import save_model
from trtkit.pipeline.candidate import save_cache
from trtkit.pipeline.compiling import Built
from trtkit.pipeline.reuse import outputs_key
from trtkit.pipeline.verdict import Verdict
from trtkit.quantization.sparsity import count_sparse
from trtkit.spec.build import BuildSpec


def write_files(
    spec: BuildSpec, target: Target, verdict: Verdict, built: Built, latency: BuildLatency | None, key: dict[str, Any]
) -> Record:
    """The engine goes last, so that a failure leaves the old one. `key` is the reuse key from before the build."""
    candidate, workload = verdict.candidate, verdict.candidate.workload
    if spec.save_onnx:
        save_model(built.model, spec.save_onnx)
    save_cache(spec, candidate, built.native_cache)
    written = outputs_key(spec)
    if candidate.calibration.cached:  # what was read counts, though another build may have replaced it since
        del written["calib_cache"]
    settings = spec.settings()
    weight_files = () if spec.weights else workload.files[1:]
    record = Record(
        plan_sha256=hashlib.sha256(built.engine).hexdigest(),
        trtkit=__version__,
        model=str(spec.model.resolve()),
        target=target,
        precision=built.precision,
        timing_only=candidate.timing_only,
        data=workload.data.description if candidate.check_data is not None else None,
        profiles=tuple({name: str(ranges) for name, ranges in profile.items()} for profile in workload.profiles),
        int8=verdict.summaries.get("int8"),
        fp8=verdict.summaries.get("fp8"),
        int4=verdict.summaries.get("int4"),
        sparsity=count_sparse(built.model) if spec.precision.sparsity else None,
        fp32_nodes=candidate.fp32_nodes,
        accuracy=verdict.accuracy,
        plugins=tuple(settings["options"]["plugins"]),
        debug_tensors=built.debug_tensors,
        dla_core=spec.options.dla_core,
        model_files=tuple(os.path.relpath(path, spec.model.parent).replace(os.sep, "/") for path in weight_files),
        settings=settings,
        key=key | written,
        rewrites=dict(workload.rewrites),
        origins=origins_of(built.model).nodes,
        latency=latency,
        inputs=built.tensors.inputs,
        outputs=built.tensors.outputs,
        shape_tensors=built.tensors.shape_tensors,
        independence=prove_independence(workload.original, workload.profiles),
    )
    write_engine(spec.destination, built.engine, record)
    return record
