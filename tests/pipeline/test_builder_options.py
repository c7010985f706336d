"""What reaches TensorRT's builder."""

import pytest

from tests.support import models
from tests.support.builds import RANGE
from trtkit.core.threads import thread_count

pytestmark = pytest.mark.usefixtures("workdir")


def test_builder_options_reach_tensorrt(build, given):
    options = ("--workspace", "64M", "--optimization-level", 1, "--no-tf32", "--no-layer-detail")
    done = build(*options, "--target-gpu", "sm_89", "--target-gpu", "8.6", "--shape", RANGE, "--shape", "16x3x16x16")
    config, trt = given().config, given().builder.trt
    assert config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE) == 64 << 20
    assert (config.builder_optimization_level, config.num_optimization_profiles) == (1, 2)
    assert "TF32" not in given().flags
    assert config.profiling_verbosity != trt.ProfilingVerbosity.DETAILED
    assert [config.get_compute_capability(index).name for index in range(2)] == ["SM86", "SM89"]
    assert "compute capability 8.6, 8.9" in done.out and "Profile 1  input:16x3x16x16" in done.out


@pytest.mark.parametrize("streams", [-1, 0, 2])
def test_auxiliary_streams_reach_tensorrt(build, given, streams):
    build("--max-aux-streams", streams)
    assert given().config.max_aux_streams == streams


def test_the_defaults(build, given):
    done = build()
    assert "TF32" in given().flags and given().config.max_aux_streams == -1
    assert given().builder.max_threads == thread_count()
    assert given().config.profiling_verbosity == given().builder.trt.ProfilingVerbosity.DETAILED
    assert done.record.profiles == ({"input": "1x3x16x16"},)
    assert "dynamic batch, set to 1" in done.err


def test_a_tensor_that_cannot_be_marked_is_named(build):
    done = build("--debug-tensor", "input", "--debug-tensor", "relu[01]")
    assert done.record.debug_tensors == ("relu0", "relu1")
    assert "for debugging: input." in done.err


def test_inputs_that_share_a_batch_need_one_shape(build):
    proto = models.model("(float[N, 4] a, float[N, 4] b) => (float[N, 4] y) { y = Add (a, b) }")
    record = build("--fp16", "--shape", "a:2x4..4x4..8x4", model=models.save(proto, "two.onnx")).record
    assert record.profiles == (dict.fromkeys("ab", "2x4..4x4..8x4"),)
