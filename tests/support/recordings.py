"""Layer times and inspector output recorded on an H100, and engines that replay them."""

import json

from tests.support import models
from tests.support.stored import unpacked
from trtkit.core.shapes import ShapeRange
from trtkit.runtime.backend import load_backend
from trtkit.runtime.building.compile import Job, compile_engine

RECORDINGS = unpacked("profiles")


def recording(name):
    return json.loads((RECORDINGS / f"{name}.json").read_text(), strict=False)


def replaying(machine, path, recorded=None):
    """Writes an engine with two profiles and no record, and gives its `BuiltEngine`, with the `path`."""
    text = "(float[N, 3, 4, 4] input) => (float[N, 48] logits) { logits = Flatten (input) }"
    profiles = [{"input": ShapeRange(*((n, 3, 4, 4) for n in sizes))} for sizes in ((1, 32, 32), (33, 48, 64))]
    path.write_bytes(compile_engine(load_backend(), Job(models.model(text).SerializeToString(), profiles)).serialized)
    engine, recorded = machine.engine(path), recorded or recording("resnet50.explicit")
    engine.path, engine.times, engine.information = path, recorded["times"], recorded["inspector"]
    return engine
