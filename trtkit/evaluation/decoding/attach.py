"""Putting a model between its ends."""

import json

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from trtkit.core.ends import ENDS, BackEnd, Ends
from trtkit.core.errors import InputError
from trtkit.core.serialization import plain, restore
from trtkit.data.images.frames import take_frames
from trtkit.evaluation.decoding.detections import BoxHead, add_detections
from trtkit.graph.edit import name_of
from trtkit.graph.ends.front import Side
from trtkit.graph.ends.own_nms import OwnNms
from trtkit.graph.ends.tensors import DECODING, OPSET, Nodes
from trtkit.graph.ends.vectors import VectorHead, add_best_classes, add_embedding
from trtkit.graph.inference import infer_types
from trtkit.graph.opsets import upgrade


def with_ends(model: ir.Model, ends: Ends) -> ir.Model:
    """Return a copy that has these ends, and says so in its metadata. With none, return the model itself."""
    if not ends:
        return model
    model = model.clone()
    if ends.back or (ends.front and ends.front.frames):
        model = upgrade(model, OPSET)
    sides = take_frames(model, ends.front) if ends.front else []
    if ends.back:
        _add_back(model, ends.back, sides)
    infer_types(model)
    model.metadata_props[ENDS] = json.dumps(plain(ends))
    return model


def _add_back(model: ir.Model, back: BackEnd, sides: list[Side]) -> None:
    graph = model.graph
    head = restore(BoxHead, back.head) if "layout" in back.head else restore(VectorHead, back.head)
    if isinstance(head, BoxHead) and head.own_nms and (nms := OwnNms.of(model)):
        nms.replace(model, back, head.own_nms)
    op = Nodes(model, DECODING if isinstance(head, BoxHead) else "trtkit/answer")
    tensors = {name_of(value): op.tensor(value) for value in (*graph.inputs, *graph.outputs)}
    others = [value for value in graph.outputs if value.name in back.head["kept"]]
    graph.outputs.clear()
    try:
        first = tensors[head.picture if isinstance(head, BoxHead) else name_of(graph.inputs[0])].content.shape
        batch = first[0] if first else 1
        if isinstance(head, BoxHead):
            add_detections(op, tensors, head, back, sides, batch)
        elif back.max_detections:
            add_best_classes(tensors[head.output], head, back.max_detections, batch)
        else:
            add_embedding(tensors[head.output], tensors[head.mask] if head.mask else None, head, batch)
    except KeyError as error:
        raise InputError(f"The model has no {error} to decode. Give the one that was built with --decode.") from error
    graph.outputs.extend(others)
    RemoveUnusedNodesPass()(model)
