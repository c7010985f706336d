from pathlib import Path

import numpy as np
import onnx
import pytest

import trtkit
from tests.support import models
from trtkit.core.errors import InputError, TrtkitError
from trtkit.graph.edit import input_specs
from trtkit.graph.load import load_model
from trtkit.sources.resolve import as_path

torch = pytest.importorskip("torch", reason="torch is not installed")
pytest.importorskip("onnxscript", reason="torch's exporter needs onnxscript")
nn = torch.nn
pytestmark = pytest.mark.slow


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout())
        self.head = nn.Linear(16, 10)

    def forward(self, picture):
        return self.head(self.stem(picture).mean((2, 3)))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, ids, mask=None, labels=None):
        assert labels is None
        return {"states": self.table(ids) * mask[..., None], "note": None}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def shapes_of(path):
    return {spec.name: spec.shape for spec in input_specs(load_model(path))}


def test_a_module_in_training_is_built_from_a_loader_and_left_as_it_was(workdir):
    net, batches = Net(), [(torch.randn(4, 3, 16, 16), torch.zeros(4)) for _ in range(2)]
    result = trtkit.build(net, data=batches)
    assert result.engine == Path("Net.trt") and net.stem[1].training and not net.stem[1].num_batches_tracked
    assert shapes_of(result.record.model) == {"picture": (-1, 3, 16, 16)}
    assert as_path(net, batches, ())[0].samefile(result.record.model)  # the same export, which reuse relies on


def test_shapes_give_the_dynamic_axes_and_globs_take_module_paths(workdir):
    result = trtkit.quantize(
        Net(), "out.onnx", data=trtkit.ImageFolder("images"), shapes=["1x3x8x16..1x3x16x16..1x3x32x16"],
        precision=trtkit.Precision(int8=True, keep_float=["head"]), check=trtkit.Check(max_error=1),
    )  # fmt: skip
    assert shapes_of("out.onnx") == {"picture": (1, 3, -1, 16)}
    assert "--keep-float" in result.int8.float_nodes["head.Gemm"]


def test_inputs_go_by_name_and_a_generator_loses_no_item():
    feed = {"labels": np.zeros(1), "mask": np.ones((1, 5), np.int64), "ids": np.arange(5)[None]}
    path, data = as_path(Tokens(), (feed for _ in range(3)), {"ids": "1x2..1x5..4x8"})
    assert len(list(data)) == 3
    assert shapes_of(path) == {"ids": (-1, -1), "mask": (-1, -1)}
    assert [each.name for each in onnx.load(path).graph.output] == ["states"]


def test_a_module_that_takes_no_batch_keeps_the_shape_of_its_data(tmp_path):
    np.save(tmp_path / "x.npy", np.ones((3, 4)))
    path, _ = as_path(Function(lambda x: x.reshape(12) * 2), trtkit.DataFiles(tmp_path / "x.npy"), ())
    assert shapes_of(path) == {"x": (3, 4)}


def test_a_data_set_of_single_samples_gets_a_batch_axis():
    path, _ = as_path(Net(), [(torch.randn(3, 8, 8), 7)], ())
    assert shapes_of(path) == {"picture": (-1, 3, 8, 8)}


def test_an_exported_program_keeps_its_dynamic_axes():
    net, x = Net().eval(), torch.randn(3, 3, 16, 16)
    program = torch.export.export(net, (x[:2].clone(),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    path, _ = as_path(program, None, ())
    (got,) = models.run(onnx.load(path), {"picture": x.numpy()}).values()
    np.testing.assert_allclose(got, net(x).detach(), atol=1e-5)


def test_rows_that_tie_in_a_top_k_may_come_in_another_order():
    # All scores tie, and torch and onnxruntime then pick in different orders.
    picking = Function(lambda x: x.gather(1, (x[..., :1] > 99).float().topk(40, 1).indices.expand(-1, -1, 3)))
    x = models.normal(1, 40, 3)
    (got,) = models.run(onnx.load(as_path(picking, [torch.tensor(x)], ())[0]), {"x": x}).values()
    assert not np.array_equal(got, picking(torch.tensor(x)))
    np.testing.assert_array_equal(np.sort(got, 1), np.sort(x, 1))


def test_an_export_that_differs_at_an_end_of_the_range_is_refused():
    branching = Function(lambda x: x * 2 if x.shape[1] > 6 else x + 1)
    with pytest.raises(TrtkitError, match=r"differs from it on x 1x8: 'output' has a relative error"):
        as_path(branching, None, ["1x2..1x4..1x8"])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [((), "does not say how large 'picture' is"), (["image:1x3x8x8"], "names no argument of forward")],
)
def test_a_module_needs_a_size_for_its_own_argument(shapes, message):
    with pytest.raises(InputError, match=message):
        as_path(Net(), None, shapes)


def test_a_file_from_the_default_exporter_answers_to_module_paths(workdir, cli):
    torch.onnx.export(Net().eval(), (torch.randn(1, 3, 16, 16),), "net.onnx", dynamo=True)
    done = cli("quantize", "net.onnx", "-o", "out.onnx", "--images", "images", "--keep-float", "head")
    assert "node_linear (head): " in done.out
