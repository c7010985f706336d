"""The graph's NMS against a greedy loop."""

import functools

import numpy as np
import onnx_ir as ir
import pytest

from tests.evaluation.test_heads import quads
from tests.support import models
from trtkit.evaluation.boxes.geometry import Boxes, box_overlap, compare, hull
from trtkit.evaluation.tasks.rotated import rotated_overlap
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.ends.suppression import PASSES, clashes, survivors
from trtkit.graph.ends.tensors import Nodes

COUNT = 256


@functools.cache
def graph(overlap, turned):
    inputs = f"float[1, {COUNT}, 4] boxes, int32[1, {COUNT}] classes, float[1, {COUNT}, 1] angles"
    model = ir.serde.deserialize_model(models.model(f"({inputs}) => () {{}}"))
    boxes, classes, angles = map((op := Nodes(model, "nms")).tensor, model.graph.inputs)
    op.give("kept", survivors(clashes(boxes, classes, COUNT, overlap, angles if turned else None), COUNT), [1, COUNT])
    return OnnxRunner(model)


def both(centres, sizes, overlap, classes=0, angles=None):
    """What the graph and a loop keep of boxes that come best first."""
    classes, corners = np.zeros(COUNT, int) + classes, np.hstack([centres - sizes / 2, centres + sizes / 2])
    turns = np.zeros(COUNT) if angles is None else angles
    points = quads(np.hstack([centres, sizes + 0 * centres]), turns)
    boxes = Boxes(hull(points), classes, np.ones(COUNT), None, points)
    over, kept = (
        compare(boxes, boxes, box_overlap if angles is None else rotated_overlap) > overlap,
        np.zeros(COUNT, bool),
    )
    for index in range(COUNT):
        kept[index] = not (over[index] & kept).any()
    feed = {"boxes": corners[None], "classes": classes[None], "angles": turns[None, :, None]}
    return graph(overlap, angles is not None).run(feed)["kept"][0].tolist(), kept.tolist()


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("overlap", [0.2, 0.45, 0.7])
def test_a_crowd_is_thinned_as_by_greedy_nms(overlap, turned):
    for seed in range(5 if turned else 40):
        random = np.random.default_rng(seed)
        centres = 4000 + random.uniform(0, random.choice([60, 150, 400]), (COUNT, 2))
        angles = random.choice([0, np.pi / 2, *random.uniform(-3, 3, 3)], COUNT) if turned else None
        got, want = both(
            centres, random.uniform(40, 70, (COUNT, 2)), overlap, random.integers(1 + seed % 3, size=COUNT), angles
        )
        assert got == want and 0 < sum(want) < COUNT


def test_a_simple_chain_may_have_any_length():
    got, want = both(np.arange(COUNT)[:, None] * [[10.0, 0]], np.array([[80, 80]]), 0.7)
    assert got == want == [True, False] * (COUNT // 2)


@pytest.mark.parametrize("reach", [2, 3, 5])
def test_a_chain_whose_boxes_overlap_several_is_right_as_far_as_the_passes_go(reach):
    got, want = both(np.arange(COUNT)[:, None] * [[13 / reach, 0]], np.array([[80, 80]]), 0.7)
    settled = (PASSES // 2) * (reach + 1) + 1
    assert got[:settled] == want[:settled] and sum(want[:settled]) == PASSES // 2 + 1
