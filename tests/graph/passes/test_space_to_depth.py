import numpy as np
import pytest

from tests.support import models
from tests.support.models import normal
from tests.support.rewriting import rewritten
from trtkit.graph.passes.space_to_depth import stack_by_transpose

BY_COLUMN, BY_ROW = [(0, 0), (1, 0), (0, 1), (1, 1)], [(0, 0), (0, 1), (1, 0), (1, 1)]
END = np.iinfo(np.int64).max


def stacked(
    offsets=BY_COLUMN,
    steps=(2, 2),
    *,
    joint=False,
    axes=(2, 3),
    end=END,
    size="6, 12",
    axis=1,
    tail="Relu (all)",
    kept=(),
):
    """One part for each of the `offsets`, cut by a Slice along each axis, or by a `joint` one."""
    lines, constants = [], {}

    def cut(name, source, *columns):
        constants.update({f"{name}_{index}": np.int64(each) for index, each in enumerate(columns)})
        lines.append(f"{name} = Slice ({source}, {', '.join(f'{name}_{index}' for index in range(4))})")

    for index, (row, column) in enumerate(offsets):
        if joint:
            cut(f"part{index}", "x", [row, column], [end, end], axes, steps)
        else:
            cut(f"rows{index}", "x", [row], [end], axes[:1], steps[:1])
            cut(f"part{index}", f"rows{index}", [column], [end], axes[1:], steps[1:])
    parts = ", ".join(f"part{index}" for index in range(len(offsets)))
    text = f"{' '.join(lines)}  all = Concat <axis = {axis}> ({parts})  y = {tail}"
    proto = models.model(f"(float[N, 3, {size}] x) => (float[N, C, H, W] y) {{ {text} }}", **constants)
    return rewritten(stack_by_transpose, proto, {"x": normal(2, 3, 6, 12)}, kept=kept)


@pytest.mark.parametrize(
    "spelling",
    [
        {},
        {"offsets": BY_ROW},
        {"joint": True},
        {"axes": (-2, -1), "axis": -3},
        {"end": 12},
        {"offsets": [(row, column) for row in range(2) for column in range(3)], "steps": (2, 3)},
        {"offsets": [(row, column) for column in range(3) for row in range(2)], "steps": (2, 3), "joint": True},
        {"kept": ["all"]},
    ],
)
def test_the_slices_become_one_transpose_whose_result_keeps_its_name(spelling):
    got = stacked(**spelling)
    assert (got.count, dict(got.ops)) == (1, {"Reshape": 2, "Transpose": 1, "Relu": 1})
    assert got.model.graph.node[-1].input == ["all"]
    assert {"all_node", "part0_node"} <= set(got.origins.of_node(got.model.graph.node[1].name))


@pytest.mark.parametrize(
    "other",
    [
        {"offsets": [(0, 0), (1, 1), (0, 1), (1, 0)]},
        {"offsets": BY_COLUMN[:2]},
        {"offsets": [(0, 0)] * 4},
        {"offsets": [(5, 11), (4, 11), (5, 10), (4, 10)], "steps": (-2, -2), "end": -END},
        {"end": 4},
        {"axis": 2},
        {"size": "rows, columns"},
        {"tail": "Concat <axis = 1> (all, part1)"},
        {"kept": ["rows2"]},
    ],
)
def test_other_forms_and_named_tensors_are_left_alone(other):
    assert stacked(**other).count == 0
