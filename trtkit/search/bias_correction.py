"""Bias correction: a change to each layer's bias that cancels the mean error of its results."""

from collections.abc import Iterator, Mapping

import numpy as np
import onnx_ir as ir

from trtkit.calibrators.moments import Moments
from trtkit.core import progress
from trtkit.core.arrays import Array, Arrays
from trtkit.core.threads import map_ahead, thread_count
from trtkit.data.dataset import Batch, Dataset
from trtkit.execution.onnx_runner import OnnxRunner
from trtkit.execution.workload import Workload
from trtkit.graph.edit import Editor, name_of
from trtkit.graph.layers import WeightedLayer, weight_of
from trtkit.graph.ops import FLOAT
from trtkit.quantization.biases import bias_slot
from trtkit.quantization.placement import place
from trtkit.quantization.recipe import Recipe
from trtkit.quantization.rewrite import float_model, rounded_weights, weight_scales, write_pairs
from trtkit.search.smoothing import column_factors, smoothed_nodes


def rounding_corrections(
    model: ir.Model, recipe: Recipe, layers: Mapping[str, WeightedLayer], moments: Mapping[str, Moments]
) -> dict[str, Array]:
    """Return the error of each layer's rounded weights times its mean float input. Nothing is run."""
    corrections = {}
    for name, node in progress.each("Correcting biases", smoothed_nodes(model, recipe, moments).items()):
        if bias_slot(node):
            layer, weight = layers[name], weight_of(node)
            lost = weight - rounded_weights(recipe, layer, weight_scales(recipe, layer, weight), weight)
            means = moments[name].means * column_factors(layer, recipe)
            if (shift := recipe.shifts.get(layer.input)) is not None:
                means = means - layer.per_column(np.broadcast_to(shift, layer.inputs))
            corrections[name] = (layer.as_matrix(lost) @ means[..., None]).reshape(-1)
    return corrections


def measured_corrections(workload: Workload, recipe: Recipe, data: Dataset) -> dict[str, Array]:
    """Return the recipe's corrections, plus the mean error that is measured in each layer's results.

    One run corrects layer after layer: each result is moved onto the float model's mean before the next layer reads it.
    So a correction is for a layer's own error, and holds when other layers return to float.
    """
    exact = float_model(workload.model, recipe)
    placement, rounded = place(exact, recipe.plan), exact.clone()
    write_pairs(rounded, placement, recipe, weight_pairs=False)
    editor = Editor(exact)
    means = {layer.name: name_of(_mean(editor, layer, value)) for layer, value in _results(exact, placement.layers)}
    editor, errors, targets = Editor(rounded), dict[str, str](), dict[str, str]()
    for layer, value in _results(rounded, placement.layers):
        uses, target = list(value.uses()), ir.val(editor.name(f"{layer.name}/target"), FLOAT)
        rounded.graph.inputs.append(target)
        error = editor.insert(None, "Sub", [target, _mean(editor, layer, value)], f"{layer.name}/error")
        moved = editor.insert(None, "Add", [value, error], f"{layer.name}/corrected")
        for node, index in uses:
            node.replace_input_with(index, moved)
        errors[layer.name], targets[name_of(target)] = name_of(error), means[layer.name]
    if not errors:
        return dict(recipe.biases)
    rounded.graph.sort()
    # Each run has one thread, since sums that are shared between the cores depend on their number.
    first, second = (
        OnnxRunner(workload.runnable(model), list(wanted.values()), thread_count())
        for model, wanted in ((exact, means), (rounded, errors))
    )

    def run(batch: Batch) -> Arrays:
        wanted = first.run(batch.feed)
        return second.run({**batch.feed, **{target: wanted[mean] for target, mean in targets.items()}})

    runs, corrections = [], dict(recipe.biases)
    with progress.track("Measuring biases", len(data), at_most=True) as advance:
        for result in map_ahead(run, data.batches(1), second.workers):
            runs.append(result)
            advance(1)
    for name, error_name in errors.items():
        rows = np.concatenate([each[error_name].reshape(-1, placement.layers[name].outputs) for each in runs])
        corrections[name] = corrections.get(name, 0) + _shrunk(rows)
    return corrections


def _results(model: ir.Model, layers: Mapping[str, WeightedLayer]) -> Iterator[tuple[WeightedLayer, ir.Value]]:
    """Yield the layers that can have a bias, each with its result after that."""
    for node in list(model.graph):
        if node.name in layers and (slot := bias_slot(node)):
            yield layers[name_of(node)], slot[0].outputs[0]


def _mean(editor: Editor, layer: WeightedLayer, value: ir.Value) -> ir.Value:
    """Add the nodes that give a result's mean by channel, in a shape that broadcasts against it."""
    name = f"{layer.name}/mean"
    if layer.is_convolution:
        return editor.insert(None, "GlobalAveragePool", [value], name)
    rows = editor.insert(None, "Reshape", [value, editor.constant(name, np.array([1, -1, layer.outputs]))], name)
    mean = editor.insert(
        None, "GlobalAveragePool", [editor.insert(None, "Transpose", [rows], name, perm=[0, 2, 1])], name
    )
    return editor.insert(None, "Reshape", [mean, editor.constant(name, np.array([-1]))], name)


def _shrunk(errors: Array) -> Array:
    """Return the mean over the runs, less the part that their scatter explains, so that no luck is corrected."""
    errors = errors[np.isfinite(errors).all(1)].astype(np.float64)  # an empty result has no mean
    if len(errors) < 2:
        return np.zeros(errors.shape[1], np.float32)
    mean, luck = errors.mean(0), errors.var(0) / (len(errors) - 1)
    return np.asarray(mean * np.maximum(1 - luck / (mean**2 + 1e-300), 0), np.float32)
