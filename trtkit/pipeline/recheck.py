"""Checking an up-to-date engine again, where the verdict rests on the user's code.

Nothing shows what that code imports or reads. So a build takes all its steps again, and keeps the engine if TensorRT
would be given the same model.
"""

import hashlib
from dataclasses import replace

from trtkit.core import files
from trtkit.core.record import Record, write_engine
from trtkit.core.serialization import plain
from trtkit.graph.save import serialized
from trtkit.pipeline.candidate import Candidate, Verdict
from trtkit.pipeline.validate import Validator
from trtkit.spec.build import BuildSpec


def candidate_key(spec: BuildSpec, candidate: Candidate) -> dict[str, str]:
    """Hash the candidate's model for the record's key, if a later build will check the engine again."""
    if not spec.judged_by_code:
        return {}
    with serialized(candidate.typed) as model:
        if isinstance(model, bytes):
            return {"candidate": hashlib.sha256(model).hexdigest()}
        return {"candidate": files.digest_all(sorted(model.parent.iterdir()))}


def recheck(spec: BuildSpec, old: Record, simulated: Verdict, validator: Validator | None) -> Record | None:
    """Return the old engine's record with today's figures, or None if the engine has to be built again.

    With a `validator`, the figures are the engine's own.
    """
    if not candidate_key(spec, simulated.candidate).items() <= old.key.items():
        return None
    engine = files.read_bytes(spec.destination)
    if hashlib.sha256(engine).hexdigest() != old.plan_sha256:  # another build has finished meanwhile
        return None
    verdict = validator.on_engine(simulated, engine) if validator else simulated
    if verdict.missed(spec.check):  # a build may still meet the gate, with more layers in float
        return None
    record = replace(old, accuracy=verdict.accuracy, gate=verdict.gate(spec.check))
    if plain(record) != plain(old):
        write_engine(spec.destination, engine, record)
    return record
