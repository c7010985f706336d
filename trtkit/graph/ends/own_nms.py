"""Replacing a model's own final NonMaxSuppression, whose result has a size that depends on the data."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtkit.core.ends import BackEnd
from trtkit.graph.edit import constant, operand, remove_node, source_of
from trtkit.graph.ends.suppression import best_candidates, clashes, confident, rivals, survivors
from trtkit.graph.ends.tensors import DECODING, FLOAT, INT32, INT64, Nodes
from trtkit.graph.layers import before_layers
from trtkit.graph.patterns import made_by

_PICKING = ("Cast", "GatherND", "Identity", "Reshape", "Unsqueeze")


@dataclass(frozen=True)
class OwnNms:
    """The `nodes`, one for the batch or for each picture, and the NonZero `filters` that pass them confident boxes."""

    nodes: list[ir.Node]
    filters: list[ir.Node]
    overlap: float
    confidence: float

    @classmethod
    def of(cls, model: ir.Model) -> "OwnNms | None":
        """Return the model's NMS, if it is past the last layer, and the data chooses nothing but by the score."""
        body, batch = before_layers(model), (model.graph.inputs[0].shape or [1])[0]
        nodes = [node for node in model.graph if node.op_type == "NonMaxSuppression" and node not in body]
        if len(nodes) not in (1, batch) or any(each and constant(each) is None for each in nodes[0].inputs[2:]):
            return None
        filters = [node for node in model.graph if node.op_type == "NonZero"]
        scores, least = {source_of(node.inputs[1], *_PICKING) for node in nodes}, _number(nodes[0], 4)
        for node in filters:
            test = made_by(source_of(node.inputs[0], "Cast", "Expand"), "Greater", "GreaterOrEqual")
            if not (test and len(test.outputs[0].shape or ()) == 1 and source_of(test.inputs[0], *_PICKING) in scores):
                return None
            least = max(least, _number(test, 1))
        return cls(nodes, filters, _number(nodes[0], 3), least)

    def replace(self, model: ir.Model, back: BackEnd, classes: int) -> None:
        """Let every box pass the filters, and select `max_detections`. The best one fills the places left over."""
        for node in self.filters:
            op = Nodes(model, DECODING, node)
            _replace(node, op.value(op.count(op.tensor(node.inputs[0]).size(0)).cast(INT64).unsqueeze(0)))
        for node in self.nodes:
            _replace(node, _selected(Nodes(model, DECODING, node), node, back, classes))


def _number(node: ir.Node, index: int) -> float:
    """Return a constant operand as it was written, or 0."""
    return 0 if (array := constant(operand(node, index))) is None else float(str(array.ravel()[0]))


def _replace(node: ir.Node, result: ir.Value) -> None:
    node.outputs[0].replace_all_uses_with(result, replace_graph_outputs=True)
    remove_node(node)


def _selected(op: Nodes, nms: ir.Node, back: BackEnd, classes: int) -> ir.Value:
    assert back.candidates and back.max_detections and back.overlap is not None and back.confidence is not None
    (boxes, scores), count = (op.tensor(each).cast(FLOAT) for each in nms.inputs[:2]), back.candidates
    best, rows, labels = best_candidates(scores.transpose(0, 2, 1), classes, count, count, several=True)
    boxes = boxes.padded(count).take(rows, 4)
    first, second = boxes.slice(0, 2), boxes.slice(2, 4)
    if nms.attributes.get_int("center_point_box", 0):
        first, second = first - second / 2, first + second / 2
    corners = op.join([first.at_most(second), first.at_least(second)])
    kept = survivors(clashes(corners, labels, count, back.overlap), count)
    if (most := _number(nms, 2)) < back.max_detections:  # of each class
        kept &= (rivals(labels, count).cast(FLOAT) @ kept.cast(FLOAT).unsqueeze(2)).reshape(0, count) < most
    best, places = (kept & confident(best, back.confidence)).where(best, 0).top(back.max_detections)
    places = (best > 0).where(places, 0)
    rows = rows.take(places).at_most(scores.size(2).cast(INT32) - 1)
    columns = op.count(scores.size(0)).unsqueeze(1) + rows * 0, labels.take(places), rows
    table = op("Reshape", op.join([each.unsqueeze(2) for each in columns]), np.array([-1, 3], np.int64))
    return op.value(table.cast(INT64))
