"""Evidence from a model of the values that its pictures should have. It needs no data.

"The trained models" below are ResNet-18 and 50, EfficientNet-B0, ConvNeXt-T, Swin-T, ViT-B, DINOv2-S, three of YOLOv8n,
FastestDet, DEIMv2, EFDN and MTCNN's three networks, which take values near 1, and YOLOX-nano, which takes 0 to 255.
Their "copies" have the first layer rescaled for the other range.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from statistics import fmean

import numpy as np
import onnx_ir as ir

from trtkit.core.arrays import Array, Arrays
from trtkit.data.images.folder import normalization
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.graph.edit import constant, name_of
from trtkit.graph.layers import WEIGHTED, describe, is_weighted, weight_of
from trtkit.spec.data import Layout, Preprocess

# Halfway from 1 to 255 as a ratio. Dividing by a deviation changes a scale by about 4, and bytes by 58 or more.
RESCALED = 16
# A mean that is subtracted from values of 0 to 1. Those in use lie from 0.4 to 0.5.
UNIT_MEANS = 0.25, 0.75
# Of the layers' response to 0 to 255, the share that 0 to 1 gets, lessened by as much as the first filters are under
# SMALL_FILTERS. That is 0.4 or more for the trained models and copies near 1, and at most 0.05 for the others. Neither
# part tells alone: a copy of Swin-T has 0.34 of the response, and ConvNeXt-T's filters are but twice a copy's.
LEAST_RESPONSE = 0.25
SMALL_FILTERS = 0.1  # their median norm, which is 0.15 or more near 1, and at most 0.074 from 0 to 255
# ImageNet's values are 4.4 times as far apart as 0 to 1, so a layer that grows by twice that is out of its range.
# Between those two, EFDN's grow 3,000 times, and the other trained models' at most 5 times. From 0 to 1 to 0 to 255,
# YOLOX-nano's median layer does not grow at all.
MOST_GROWTH = 9
LARGE_VALUES = 9  # the median layer's size. From 0 to 255 it is over 11 in the trained models that grow
LEAST_BIAS = 0.5  # of the median layer's size from 0 to 1, on a black picture. Eight trained models have 0.77 to 1.1
_DEAD = 1e-3  # of the largest filter. Weight decay leaves unused ones near 0
_WATCHED = 7  # layers, evenly spread over the first three quarters. A head's values may be nearly constant.


class Scale(Enum):
    """The values that a graph's own normalization is written for."""

    UNIT = "0 to 1"
    BYTES = "0 to 255"


class Probe:
    """Runs a model on test cards, and watches some of the `layers` that follow its picture inputs.

    `layouts` has those inputs, and `feed` gives their shapes and the other inputs. The user's own pictures would not
    do, since no model responds much to dark or flat ones.
    """

    def __init__(self, model: ir.Model, layers: Sequence[ir.Node], layouts: Mapping[str, Layout], feed: Arrays) -> None:
        self._layouts, self._feed = layouts, feed
        reached = _downstream(model, layouts)
        self._entry = next(name_of(value) for value in layers[0].inputs if value is not None and value in reached)
        places = np.linspace(0, 0.75 * (len(layers) - 1), _WATCHED).round().astype(int)
        self._watched = list(dict.fromkeys(name_of(layers[place].outputs[0]) for place in places))
        self.runner = OnnxRunner(model, [self._entry, *self._watched, *map(name_of, model.graph.outputs)])
        self._unit, self._large = self._run(0, 1), self._run(0, 255)
        self._filters = _filter_norm(layers[0])

    def own_scale(self) -> Scale | None:
        """Return the scale that the nodes before the first layer expect, if they rescale or centre the picture.

        They are measured and not matched, which finds any spelling.
        """
        black, near, far = (run[self._entry].astype(np.float64) for run in (self._run(0, 0), self._unit, self._large))
        if not black.shape == near.shape == far.shape:
            return None
        gain = _rms(far - black) / (255 * _rms(self._card(next(iter(self._layouts)), 0)))
        # A graph that normalizes each picture by its own statistics, or clips it, is not linear.
        if not (gain > 0 and _rms((near - black) * 255 - (far - black)) < 0.1 * _rms(far - black)):
            return None
        mean = -float(black.mean()) / gain
        if gain < 1 / RESCALED or mean > RESCALED:
            return Scale.BYTES
        return Scale.UNIT if gain > RESCALED or UNIT_MEANS[0] < mean < UNIT_MEANS[1] else None

    def needs_bytes(self) -> bool:
        """Return whether 0 to 1 is lost in small first filters and in the biases, while 0 to 255 gives usual sizes."""
        size = np.median([_rms(self._large[name]) for name in self._watched])
        if not (np.median(self._growth(self._large)) <= MOST_GROWTH or size <= LARGE_VALUES):
            return False
        unit, large = self._response(self._unit, self._run(1, 1)), self._response(self._large, self._run(1, 255))
        return bool(unit * min(self._filters / SMALL_FILTERS, 1) < LEAST_RESPONSE * large)

    def refuses_bytes(self) -> bool:
        """Return whether the biases count from 0 to 1, as training makes them, while 0 to 255 drowns them."""
        large, black = (np.median(self._growth(run)) for run in (self._large, self._run(0, 0)))
        return bool(not large <= MOST_GROWTH and black >= LEAST_BIAS)

    def explodes(self, settings: Preprocess) -> bool:
        """Return whether some layer is NaN or far larger under this normalization than it is from 0 to 1."""
        multiplier, offset = map(fmean, normalization(settings))
        return not np.max(self._growth(self._run(0, 255 * multiplier, offset))) <= MOST_GROWTH

    def _run(self, seed: int, factor: float, offset: float = 0) -> Arrays:
        cards = {name: self._card(name, seed) * factor + offset for name in self._layouts}
        return self.runner.run({**self._feed, **cards})

    def _card(self, name: str, seed: int) -> Array:
        """Return a picture from 0 to 1 of 8 x 8 coloured patches, with some grain."""
        shape, planar, random = self._feed[name].shape, self._layouts[name] == "nchw", np.random.default_rng(seed)
        height, width, channels = (*shape[-2:], shape[-3]) if planar else shape[-3:]
        patches = random.random((8, 8, channels))[np.arange(height) * 8 // height][:, np.arange(width) * 8 // width]
        card = 0.8 * patches + 0.2 * random.random(patches.shape)
        return np.broadcast_to(card.transpose(2, 0, 1) if planar else card, shape).astype(np.float32, order="C")

    def _growth(self, run: Arrays) -> list[float]:
        """Return each watched layer's size in a run, over its size from 0 to 1."""
        return [_rms(run[name]) / size if (size := _rms(self._unit[name])) else 1 for name in self._watched]

    def _response(self, first: Arrays, second: Arrays) -> float:
        """Return how much the median layer differs between two runs, over its size."""
        pairs = [(first[name], second[name]) for name in self._watched if first[name].shape == second[name].shape]
        shares = [_rms(one.astype(np.float64) - other) / (_rms(one) + _rms(other) or 1) for one, other in pairs]
        return float(np.median(shares)) if shares else 0


def layers_after(model: ir.Model, inputs: Collection[str]) -> list[ir.Node]:
    """Return the convolutions and matrix products that depend on these inputs, in order."""
    reached = _downstream(model, inputs)
    return [node for node in model.graph if node.op_type in WEIGHTED and node.outputs[0] in reached]


def _filter_norm(node: ir.Node) -> float:
    """Return the median norm of a layer's live filters, times the gain of any BatchNormalization after it.

    Weights that are computed or quantized say nothing, and count as large.
    """
    if not is_weighted(node) or isinstance(layer := describe(node), str) or node.op_type == "ConvTranspose":
        return math.inf
    norms = np.linalg.norm(layer.as_matrix(weight_of(node)), axis=-1).ravel()
    if after := next((each for each in node.successors() if each.op_type == "BatchNormalization"), None):
        gain, variance = map(constant, after.inputs[1::3])
        if gain is None or variance is None or gain.size != norms.size:
            return math.inf
        norms *= np.abs(gain) / np.sqrt(variance + after.attributes.get_float("epsilon", 1e-5))
    live = norms[norms > _DEAD * norms.max()]
    return float(np.median(live)) if live.size else math.inf


def _downstream(model: ir.Model, inputs: Collection[str]) -> set[ir.Value]:
    reached = {value for value in model.graph.inputs if value.name in inputs}
    for node in model.graph:
        if node.op_type not in ("Shape", "Size") and reached.intersection(node.inputs):
            reached.update(node.outputs)
    return reached


def _rms(array: Array) -> float:
    return float(np.sqrt(np.square(array, dtype=np.float64).sum() / max(array.size, 1)))
