"""Every TensorRT name that trtkit/runtime would use on a version exists in that version's bindings."""

import functools
import json

import pytest

from tests.support import bindings
from tests.support.api_names import Checker, runtime_sources
from trtkit.runtime.backend import load_backend

FAULTY = """
def build(backend, config: Any, unlisted: Any):
    backend.trt.BuilderFlag.FP17
    config.num_layers
    for layer in map(network.get_layer, range(3)):
        layer.get_output(0).is_shape_tensr
    unlisted.no_such_thing
    execution.context.execute_async_v9(0)
    implement(trt.IProfiler, {"report_time": print})
    config.int8_calibrator
    if backend.can.precision_flags:
        trt.BuilderFlag.FP16
    if hasattr(config, "absent"):
        config.absent

def calibrate(backend):
    backend.require(backend.can.native_calibrator, "a calibrator")
    trt.IInt8MinMaxCalibrator
"""


@functools.cache
def report(version):
    source = f"""
        import json
        from pathlib import Path
        from tests.support.api_names import Checker, runtime_sources
        from trtkit.runtime.backend import load_backend
        checker, sources = Checker(load_backend()), runtime_sources(Path({str(bindings.ROOT)!r}))
        print(json.dumps({{
            "version": load_backend().version,
            "missing": checker.check(*sources),
            "seen": sorted(checker.seen),
            "faults": Checker(load_backend()).check({{"faulty": {FAULTY!r}}}),
        }}))
    """
    return json.loads(bindings.run(version, source))


@pytest.mark.parametrize("version", bindings.VERSIONS)
def test_every_name_exists(version):
    found = report(version)
    assert found["version"].startswith(f"{version}.")
    assert not found["missing"]
    reached = {"Builder.build_serialized_network", "IExecutionContext.execute_async_v3", "trt.IPluginV3"}
    assert reached <= set(found["seen"])
    assert ("IBuilderConfig.int8_calibrator" in found["seen"]) == version.startswith("10.")


def test_every_name_exists_in_rtx():
    pytest.importorskip("tensorrt_rtx")
    checker = Checker(load_backend("rtx"))
    assert not checker.check(*runtime_sources(bindings.ROOT))
    assert {"IRuntimeConfig.set_runtime_cache", "IExecutionContext.nvtx_verbosity"} <= checker.seen


@pytest.mark.parametrize("version", bindings.VERSIONS)
def test_wrong_and_unguarded_names_are_caught(version):
    wrong = {"FP17", "num_layers", "is_shape_tensr", "no_such_thing", "execute_async_v9", "report_time"}
    gone = {"int8_calibrator"} if version.startswith("11.") else set()
    assert {fault.rpartition(".")[2] for fault in report(version)["faults"]} == wrong | gone
