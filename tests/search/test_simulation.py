"""The staged simulation against the rewritten model, and what it saves."""

from dataclasses import replace

import numpy as np
import pytest

import trtkit
from tests.quantization.test_random_graphs import SAMPLES, random_model
from tests.support import encoders, models
from trtkit.evaluation.check import Simulator
from trtkit.execution import gpu_stages, onnx_runner, stages
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph import weights
from trtkit.pipeline.calibrate import calibrate
from trtkit.pipeline.optimize import optimize
from trtkit.pipeline.prepare import prepare
from trtkit.quantization.dialect import TYPED
from trtkit.quantization.rewrite import portable_model
from trtkit.search import simulation as module
from trtkit.search.sensitivity import Ranking
from trtkit.search.simulation import Simulation
from trtkit.spec.build import BuildSpec


def calibrated(folder, proto, data, format="int8", method="auto"):
    """Return a simulator on the data, and the recipe."""
    precision = trtkit.Precision(**{format: True}, method=method)
    spec = BuildSpec(models.save(proto, folder / "model.onnx"), folder / "q.onnx", precision, [data], validation=[data])
    workload = optimize(spec, prepare(spec), TYPED)
    return Simulator.for_search(workload, workload.data, None), calibrate(spec, workload, TYPED).recipe


def chain(folder, data, count=8):
    layers = " ".join(f"[l{n}] p{n} = MatMul (x{n}, w{n})  x{n + 1} = Add (x{n}, p{n})" for n in range(count))
    arrays = {f"w{n}": models.weight(32, 32, seed=n) / 4 for n in range(count)}
    proto = models.model(f"(float[1, 4, 32] x0) => (float[1, 4, 32] x{count}) {{ {layers} }}", **arrays)
    return calibrated(folder, proto, data, method="max")


def assert_as_rewritten(simulator, recipe, random, trials):
    simulation, layers = Simulation(simulator, recipe), list(recipe.plan.quantized)
    for _ in range(trials):
        in_float = [name for name in layers if random.random() < 0.4]
        rewritten = OnnxRunner(portable_model(simulator.workload.model, recipe.with_float(in_float)), simulator.outputs)
        staged = simulation.runner(in_float, keeps=random.random() < 0.7)
        for case in simulator.reference.held:
            got, want = staged.run(case.batch.feed), rewritten.run(case.batch.feed)
            slack = 1e-5 * bool(in_float and recipe.rescaled)  # the rewrite does not rescale for a float layer
            for name in want:
                np.testing.assert_allclose(got[name], want[name], 0, slack, err_msg=f"{name}, {in_float} in float")


@pytest.fixture
def unfused(monkeypatch):
    """Fused kernels add up in another order, and a last bit can tip a rounding. Without them the results are equal."""
    monkeypatch.setattr(onnx_runner, "_level", lambda _: onnx_runner.ort.GraphOptimizationLevel.ORT_DISABLE_ALL)


@pytest.mark.parametrize("seed", range(20))
def test_any_trial_of_a_random_graph_equals_its_rewritten_model(tmp_path, monkeypatch, unfused, seed):
    random = np.random.default_rng([2, seed])
    monkeypatch.setattr(module, "KEPT_BYTES", random.choice([0, 20_000, 1 << 30]))
    assert_as_rewritten(*calibrated(tmp_path, random_model(random), SAMPLES), random, 5)


@pytest.mark.parametrize(("format", "large"), [("int8", False), ("fp8", False), ("int4", False), ("int8", True)])
def test_any_trial_of_an_encoder_equals_its_rewritten_model(tmp_path, monkeypatch, unfused, format, large):
    if large:
        monkeypatch.setattr(weights, "LARGE_MODEL", 1 << 10)
        monkeypatch.setattr(stages, "STAGE_BYTES", 1 << 10)
    simulator, recipe = calibrated(tmp_path, encoders.bert(), encoders.tokens(8), format)
    assert len(recipe.plan.quantized) > 4
    assert_as_rewritten(simulator, recipe, np.random.default_rng(0), 3)


@pytest.fixture
def calls(monkeypatch):
    """The stages that are opened and run from now on."""
    made = {"__init__": [], "run": []}
    for name, seen in made.items():
        real = getattr(OnnxRunner, name)
        monkeypatch.setattr(OnnxRunner, name, lambda *a, real=real, seen=seen, **k: seen.append(1) or real(*a, **k))
    return made


def test_a_trial_opens_only_the_stage_that_changed_and_runs_from_there(tmp_path, calls):
    simulation = Simulation(*chain(tmp_path, models.normal(4, 4, 32)))
    first = simulation.outcome([])
    for seen in calls.values():
        seen.clear()
    assert simulation.outcome(["l6"]).loss != first.loss
    assert (len(calls["__init__"]), len(calls["run"])) == (1, 2 * 4)
    assert simulation.outcome([]) == first and len(calls["__init__"]) == 1


def test_no_more_is_kept_than_the_limit(tmp_path, monkeypatch, calls):
    monkeypatch.setattr(module, "KEPT_BYTES", 3 * 8 * 4 * 32 * 4)  # three samples at all eight stages
    simulator, recipe = chain(tmp_path, models.normal(10, 4, 32))
    simulation = Simulation(simulator, recipe)
    first = simulation.outcome([])
    calls["run"].clear()
    assert simulation.outcome([]) == first and len(calls["run"]) == 7 * 8


def test_a_clear_trial_ends_after_a_quarter_of_the_samples(tmp_path):
    simulation = Simulation(*chain(tmp_path, models.normal(40, 4, 32)))
    whole, unclear = simulation.outcome([]), simulation.outcome([], lambda _: False)
    assert simulation.outcome([], lambda _: True).accuracy.samples == 10
    assert (unclear.accuracy.samples, unclear.loss) == (40, pytest.approx(whole.loss))


@pytest.mark.parametrize("budget", [1e12, 0])
def test_a_layer_that_only_one_sample_ruins_is_ranked_first(tmp_path, monkeypatch, budget):
    monkeypatch.setattr("trtkit.search.sensitivity.AMPLE_BUDGET", 0)
    monkeypatch.setattr("trtkit.search.sensitivity.RANKING_BUDGET", budget)
    data = models.normal(8, 4, 32)
    data[5] *= 10
    simulator, recipe = chain(tmp_path, data, 24)
    ranking = Ranking(simulator, replace(recipe, ranges={**recipe.ranges, "x17": recipe.ranges["x17"] / 10}))
    assert next(iter(ranking.losses)) == next(iter(ranking.errors)) == "l17"
    assert sorted(ranking.losses) == sorted(recipe.plan.quantized) and (len(ranking.errors) == 24) == bool(budget)


@pytest.mark.parametrize("fault", [None, "libraries", "opening", "memory"])
def test_stages_go_to_the_cuda_provider_and_back_to_the_cpu_if_it_fails(tmp_path, monkeypatch, fault):
    simulator, recipe = chain(tmp_path, models.normal(2, 4, 32), 3)
    want, on_gpu = Simulation(simulator, recipe).outcome([]), []

    class Session(onnx_runner.ort.InferenceSession):
        def __init__(self, model, options, providers, **rest):
            self.cuda, self.probe = len(providers) > 1 and fault != "libraries", b"probe" in model
            assert not self.cuda or providers[0][1]["use_tf32"] == 0
            if self.cuda and fault == "opening" and not self.probe:
                raise RuntimeError("no kernel")
            super().__init__(model, options, providers=providers[-1:], **rest)

        def get_providers(self):
            return [onnx_runner.CUDA] * self.cuda

        def run(self, *arguments):
            if self.cuda and not self.probe:
                if fault == "memory" and on_gpu:
                    raise RuntimeError("out of memory")
                on_gpu.append(self)
            return super().run(*arguments)

    monkeypatch.setattr(onnx_runner.ort, "InferenceSession", Session)
    monkeypatch.setattr(onnx_runner.ort, "get_available_providers", lambda: [onnx_runner.CUDA, "CPUExecutionProvider"])
    monkeypatch.setattr(gpu_stages, "_cuda_works", gpu_stages._cuda_works.__wrapped__)
    assert Simulation(simulator, recipe).outcome([]) == want
    assert len(on_gpu) == {None: 6, "memory": 1}.get(fault, 0)
