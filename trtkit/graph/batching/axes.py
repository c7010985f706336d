"""Where each operator puts its operands' axes, and along which it works, written with labels as for an Einsum."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trtkit.graph.batching.facts import NO_RULE, USES_BATCH_SIZE, Step, Unproven
from trtkit.graph.ops import ELEMENTWISE
from trtkit.graph.symbolic.shapes import END, slices

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Axes:
    """Axes of one label are walked together. An operand's axis is summed or searched if no output has its label.

    An operand beyond `inputs` must be the same for all samples. The operator also works `along` some labels.
    `sizes` is for a plugin, whose results' sizes cannot be inferred.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    along: Collection[Hashable] = ()
    sizes: Mapping[Hashable, int] = field(default_factory=dict)
    broadcasts: bool = True


Rule = Callable[[Step], Axes]
RULES: dict[str, Rule] = {}


def _rule(operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), rule))
        return rule

    return register


def _own(name: Hashable, count: int) -> list[Hashable]:
    """Return labels that are shared only with those of the same name."""
    return [(name, axis) for axis in range(count)]


def _ranks(step: Step) -> list[int]:
    return [step.operands[at].rank if at in step.operands else 0 for at in range(len(step.node.inputs))]


def _along(step: Step, axes: Iterable[int] = ()) -> Axes:
    """Return the labels of an operator whose outputs have the axes of its first operand."""
    labels = range(step.data.rank)
    return Axes([labels], [labels] * len(step.node.outputs), set(axes))


@_rule(" ".join(ELEMENTWISE))
def _elementwise(step: Step) -> Axes:
    if "axis" in step.node.attributes:  # the broadcasting of opset 6
        raise Unproven(NO_RULE)
    ranks = _ranks(step)
    return Axes([range(-rank, 0) for rank in ranks], [range(-max(ranks), 0)])


@_rule("Dropout")
def _dropout(step: Step) -> Axes:
    if any(training != 0 for training in step.sizes(2)):
        raise Unproven(NO_RULE)
    return _along(step)


@_rule("QuantizeLinear DequantizeLinear")
def _quantization(step: Step) -> Axes:
    scale = step.operands[1]
    return _along(step, range(scale.rank) if scale.rank > 1 else [step.axis(1)] * (scale.shape not in ((), (1,))))


@_rule("Softmax LogSoftmax Hardmax")
def _softmax(step: Step) -> Axes:
    return _along(step, [step.axis(-1)] if step.opset >= 13 else range(step.axis(1), step.data.rank))


_rule("CastLike")(_along)
_rule("LpNormalization TopK")(lambda step: _along(step, [step.axis(-1)]))
_rule("Split")(lambda step: _along(step, [step.axis(0)]))
_rule("CumSum")(lambda step: _along(step, step.axes(1)))
_rule("Trilu")(lambda step: _along(step, range(step.data.rank)[-2:]))
_rule("MeanVarianceNormalization")(lambda step: _along(step, step.axes(1) or (0, 2, 3)))
_rule("InstanceNormalization GroupNormalization LRN")(lambda step: _along(step, range(1, step.data.rank)))


@_rule("BatchNormalization")
def _batch_normalization(step: Step) -> Axes:
    training = step.attribute("training_mode") or len(step.node.outputs) > 1
    return _along(step, range(0 if training else 1, step.data.rank))


@_rule("LayerNormalization RMSNormalization")
def _layer_normalization(step: Step) -> Axes:
    rank = step.data.rank
    return Axes([range(rank - each, rank) for each in _ranks(step)], [range(rank)], range(step.axis(-1), rank))


@_rule(
    "ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum "
    "ReduceSumSquare ArgMax ArgMin"
)
def _reduction(step: Step) -> Axes:
    labels = range(step.data.rank)
    axes = [step.axis(0)] if step.node.op_type.startswith("Arg") else step.axes(1)
    reduced = axes if axes or step.attribute("noop_with_empty_axes") else labels
    kept = [label for label in labels if step.attribute("keepdims", 1) or label not in reduced]
    return Axes([labels], [kept], reduced)


@_rule(
    "AveragePool Col2Im Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool "
    "SpaceToDepth"
)
def _layer(step: Step) -> Axes:
    """Label only the first output, since MaxPool's indices count through the whole batch."""
    rank = 2 + len(step.sizes(1)) if step.node.op_type == "Col2Im" else step.data.rank
    return Axes([["n", *_own("in", step.data.rank - 1)]], [["n", *_own("out", rank - 1)]])


@_rule("DeformConv")
def _deformable_convolution(step: Step) -> Axes:
    x, offsets, mask, y = (["n", *_own(name, step.data.rank - 1)] for name in ("x", "offsets", "mask", "y"))
    return Axes([x, _own("weights", step.data.rank), offsets, _own("bias", 1), mask], [y], broadcasts=False)


@_rule("GridSample")
def _grid_sample(step: Step) -> Axes:
    read, written = (_own(name, step.data.rank - 2) for name in ("in", "out"))
    return Axes([["n", "c", *read], ["n", *written, "xy"]], [["n", "c", *written]], broadcasts=False)


@_rule("MatMul")
def _matmul(step: Step) -> Axes:
    left, right = _ranks(step)
    rows, columns = ["m"] * (left > 1), ["n"] * (right > 1)
    operands: list[Labels] = [[*range(2 - left, 0), *rows, "k"], [*range(2 - right, 0), "k", *columns]]
    return Axes(operands, [[*range(2 - max(left, right), 0), *rows, *columns]])


@_rule("Gemm")
def _gemm(step: Step) -> Axes:
    bias = "mn"[2 - step.operands[2].rank :] if 2 in step.operands else ""
    return Axes(["km" if step.attribute("transA") else "mk", "nk" if step.attribute("transB") else "kn", bias], ["mn"])


@_rule("Einsum")
def _einsum(step: Step) -> Axes:
    def labels(term: str, unnamed: int) -> Labels:
        before, dots, after = term.partition("...")
        return [*before, *range(-unnamed if dots else 0, 0), *after]

    given, arrow, result = step.attribute("equation").replace(" ", "").partition("->")
    terms = given.split(",")
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, _ranks(step), strict=True)]
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    return Axes(list(map(labels, terms, unnamed)), [labels(result, max(unnamed))])


@_rule("Attention")
def _attention(step: Step) -> Axes:
    ranks = _ranks(step)
    operands = [["n", *_own(at, rank - 1)] for at, rank in enumerate(ranks)]
    if 3 in step.operands and ranks[3] < 4:  # a mask that is broadcast to every sample
        operands[3] = _own("mask", ranks[3])
    results = [["n", *_own(("out", at), rank - 1)] for at, rank in enumerate((ranks[0], 4, 4, 4))]
    return Axes(operands, results)


@_rule("RotaryEmbedding")
def _rotary_embedding(step: Step) -> Axes:
    labels = range(step.data.rank)
    table = _own("table", 2) if 3 in step.operands else [0, *_own("table", 2)]
    return Axes([labels, table, table, [0, "position"]], [labels], labels[1:])


@_rule("LSTM GRU RNN")
def _recurrence(step: Step) -> Axes:
    x, state, y = ("nti", "ndh", "ntdh") if step.attribute("layout") else ("tni", "dnh", "tdnh")
    weights = [_own(name, rank) for name, rank in (("w", 3), ("r", 3), ("b", 2))]
    return Axes([x, *weights, "n", state, state], [y, state, state], set("tdh"), broadcasts=False)


@_rule("EfficientNMS_TRT BatchedNMSDynamic_TRT")
def _suppression(step: Step) -> Axes:
    """Label TensorRT's plugins, which give each picture a count and a fixed number of boxes, scores and classes."""
    most = step.attribute("max_output_boxes") or step.attribute("keepTopK")
    operands = [["n", *_own(at, rank - 1)] for at, rank in enumerate(_ranks(step))]
    return Axes(operands, ["n1", "nk4", "nk", "nk"], sizes={"1": 1, "k": most, "4": 4})


@_rule("Transpose")
def _transpose(step: Step) -> Axes:
    labels = range(step.data.rank)
    return Axes([labels], [step.attribute("perm") or labels[::-1]])


@_rule("Squeeze")
def _squeeze(step: Step) -> Axes:
    shape, axes = step.data.shape, step.axes(1)
    if not axes and (open_ended := [size for size in shape if size != 1 and not step.algebra.at_most(2, size)]):
        raise Unproven(USES_BATCH_SIZE if step.has_batch(open_ended) else NO_RULE)
    kept = [axis for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1)]
    return Axes([range(len(shape))], [kept])


@_rule("Unsqueeze")
def _unsqueeze(step: Step) -> Axes:
    rank = step.data.rank + len(step.sizes(1, "axes"))
    added = step.axes(1, rank)
    return Axes([[axis for axis in range(rank) if axis not in added]], [range(rank)])


@_rule("Concat")
def _concat(step: Step) -> Axes:
    labels = range(step.data.rank)
    return Axes([labels] * len(step.operands), [labels], [step.axis(1)], broadcasts=False)


@_rule("Slice")
def _slice(step: Step) -> Axes:
    cut, at_most = [], step.algebra.at_most
    for axis, (start, end, stride) in slices(step).items():
        if (start, stride) == (0, 1) and (at_most(END, end) or at_most(step.data.shape[axis], end)):
            continue
        if step.has_batch([end]) and axis != step.data.axis:
            raise Unproven(USES_BATCH_SIZE)
        cut.append(axis)
    return _along(step, cut)


@_rule("Pad")
def _pad(step: Step) -> Axes:
    axes, pads = step.axes(3) or range(step.data.rank), step.sizes(1, "pads")
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _along(step, [axis for axis, before, after in sides if (before, after) != (0, 0)])


@_rule("Resize Upsample")
def _resize(step: Step) -> Axes:
    axes = step.axes(4) or range(step.data.rank)
    # These move values even along an axis that keeps its size.
    if step.attribute("coordinate_transformation_mode", "").startswith("tf_"):
        raise Unproven(NO_RULE)
    if not (sizes := step.sizes(3)):
        scales = step.sizes(2 if step.opset >= 11 else 1, "scales")
        return _along(step, [axis for axis, scale in zip(axes, scales, strict=True) if scale != 1])
    stretches = step.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    resized = {
        axis: size for axis, size in zip(axes, sizes, strict=True) if size != step.data.shape[axis] or not stretches
    }
    if step.data.axis not in resized and step.has_batch(resized.values()):
        raise Unproven(USES_BATCH_SIZE)
    return _along(step, resized)


@_rule("OneHot")
def _one_hot(step: Step) -> Axes:
    labels = range(step.data.rank + 1)
    return Axes([[each for each in labels if each != labels[step.attribute("axis", -1)]]], [labels])


@_rule("Gather")
def _gather(step: Step) -> Axes:
    axis, labels, indices = step.axis(0), range(step.data.rank), _own("index", step.operands[1].rank)
    return Axes([labels, indices], [[*labels[:axis], *indices, *labels[axis + 1 :]]])


@_rule("GatherElements ScatterElements")
def _by_elements(step: Step) -> Axes:
    """Label it as working along all but the batch axis, since the indices may be smaller than the data."""
    labels, batched = range(step.data.rank), {each.axis for each in step.operands.values()} - {step.axis(0)}
    return Axes([labels] * len(step.operands), [labels], set(labels) - batched, broadcasts=False)


@_rule("GatherND")
def _gather_nd(step: Step) -> Axes:
    common, indices = step.attribute("batch_dims", 0), step.operands[1]
    labels, own = range(step.data.rank), _own("index", indices.rank - common - 1)
    result = [*labels[:common], *own, *labels[common + indices.shape[-1] :]]
    return Axes([labels, [*labels[:common], *own, "tuple"]], [result], broadcasts=False)


@_rule("ScatterND")
def _scatter_nd(step: Step) -> Axes:
    labels, indices = range(step.data.rank), step.operands[1]
    own, depth = _own("index", indices.rank - 1), indices.shape[-1]
    return Axes([labels, [*own, "tuple"], [*own, *labels[depth:]]], [labels], labels[:depth], broadcasts=False)
