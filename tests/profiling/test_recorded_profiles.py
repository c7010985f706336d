import pytest

import trtkit
from tests.profiling.test_profile_join import joined
from tests.support.recordings import RECORDINGS, recording

FP16, INT8, INT8_AGAIN = (RECORDINGS / f"resnet50.{name}.profile.json" for name in ("fp16", "int8", "int8.again"))


@pytest.mark.parametrize(("path", "precision"), [(FP16, "FP16"), (INT8, "INT8")])
def test_a_stored_profile_opens_whole(path, precision):
    profile = trtkit.profile(path)
    convolutions = [layer.precision for layer in profile.layers for node in layer.nodes if node.endswith("/Conv")]
    assert convolutions == [precision] * 53
    assert {layer.invocations for layer in profile.layers} == {100}
    assert profile.setup.gpu == "NVIDIA H100 80GB HBM3" and profile.latency.queries >= 100


def test_the_gate_passes_two_runs_of_one_engine(cli):
    cli.ok("profile", INT8_AGAIN, "--baseline", INT8, "--max-slowdown", 5)


def test_the_gate_fails_fp16_against_int8_and_matches_their_layers_by_node(cli):
    done = cli("profile", FP16, "--baseline", INT8, "--max-slowdown", 5, "--json")
    regression = done.json["result"]["profiles"][0]["regression"]
    assert done.code == 3 and regression["slowdown"] == pytest.approx(50, abs=1)
    # The INT8 engine fuses the stem with its pooling, where the FP16 engine has two layers.
    assert sum(bool(change["baseline_ms"] and change["ms"]) for change in regression["changes"]) >= 50


def test_a_model_that_is_one_foreign_node_is_titled_with_a_node_and_not_a_weight():
    profile = joined(recording("minilm"))
    (layer,) = profile.layers
    assert layer.nodes == ("/encoder/layer.5/output/LayerNorm/Add_1",)
    assert "ForeignNode" in profile.findings[0]
