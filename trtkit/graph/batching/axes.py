"""Where each operator puts its operands' axes, and along which it works, written with labels as for an Einsum."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from trtkit.core.shapes import MAX_ELEMENTS
from trtkit.graph.batching.facts import NO_RULE, USES_BATCH_SIZE, Step, Unproven
from trtkit.graph.batching.symbols import Size, has_batch, is_symbolic, quotient, tidy

Labels = Sequence[Hashable]


@dataclass(frozen=True)
class Axes:
    """Axes of one label are walked together. An operand's axis is summed or searched if no output has its label.

    An operand beyond `inputs` must be the same for all samples. The operator also works along the `mixed` labels, and
    along those in `resized`, which has their new sizes. ONNX infers the size of a label that only an output has.
    """

    inputs: Sequence[Labels]
    outputs: Sequence[Labels]
    mixed: Collection[Hashable] = ()
    resized: Mapping[Hashable, Size] = field(default_factory=dict)
    broadcasts: bool = True


Rule = Callable[[Step], Axes]
RULES: dict[str, Rule] = {}


def _rule(operators: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators.split(), rule))
        return rule

    return register


def _own(name: Hashable, count: int) -> list[Hashable]:
    """Labels that are shared only with those of the same name."""
    return [(name, axis) for axis in range(count)]


def _ranks(step: Step) -> list[int]:
    return [step.operands[at].rank if at in step.operands else 0 for at in range(len(step.node.inputs))]


def _along(step: Step, mixed: Iterable[int] = (), resized: Mapping[Hashable, Size] | None = None) -> Axes:
    """An operator whose outputs have the axes of its first operand."""
    labels = range(step.data.rank)
    return Axes([labels], [labels] * len(step.node.outputs), set(mixed), resized or {})


@_rule(
    "Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Celu "
    "Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf IsNaN "
    "LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu Shrink "
    "Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"
)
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
_rule("LpNormalization")(lambda step: _along(step, [step.axis(-1)]))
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
    return Axes([labels], [kept], resized=dict.fromkeys(reduced, 1))


@_rule("TopK")
def _top_k(step: Step) -> Axes:
    return _along(step, resized={step.axis(-1): step.sizes(1, "k")[0]})


@_rule(
    "AveragePool Col2Im Conv ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool MaxPool "
    "SpaceToDepth"
)
def _layer(step: Step) -> Axes:
    """Only the first output is followed: MaxPool's indices count through the whole batch."""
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
    sizes: dict[Hashable, Size] = {"d": step.operands[2].shape[0], "h": step.operands[2].shape[2]}
    weights = [_own(name, rank) for name, rank in (("w", 3), ("r", 3), ("b", 2))]
    return Axes([x, *weights, "n", state, state], [y, state, state], "t", sizes, broadcasts=False)


@_rule("EfficientNMS_TRT BatchedNMSDynamic_TRT")
def _suppression(step: Step) -> Axes:
    """TensorRT's plugins, which give a count and a fixed number of boxes, scores and classes for each picture."""
    most = step.attribute("max_output_boxes") or step.attribute("keepTopK")
    operands = [["n", *_own(at, rank - 1)] for at, rank in enumerate(_ranks(step))]
    return Axes(operands, ["n1", "nk4", "nk", "nk"], resized={"1": 1, "k": most, "4": 4})


@_rule("Transpose")
def _transpose(step: Step) -> Axes:
    labels = range(step.data.rank)
    return Axes([labels], [step.attribute("perm") or labels[::-1]])


@_rule("Squeeze")
def _squeeze(step: Step) -> Axes:
    shape, axes = step.data.shape, step.axes(1)
    if not axes and (open_ended := [size for size in shape if size != 1 and not step.symbols.at_most(2, size)]):
        raise Unproven(USES_BATCH_SIZE if has_batch(open_ended) else NO_RULE)
    kept = [axis for axis, size in enumerate(shape) if (axis not in axes if axes else size != 1)]
    return Axes([range(len(shape))], [kept])


@_rule("Unsqueeze")
def _unsqueeze(step: Step) -> Axes:
    rank = step.data.rank + len(step.sizes(1, "axes"))
    added = step.axes(1, rank)
    return Axes([[axis for axis in range(rank) if axis not in added]], [range(rank)], resized=dict.fromkeys(added, 1))


@_rule("Concat")
def _concat(step: Step) -> Axes:
    axis, labels = step.axis(1), range(step.data.rank)
    size = tidy(sum(each.shape[axis] for each in step.operands.values()))
    return Axes([labels] * len(step.operands), [labels], resized={axis: size}, broadcasts=False)


@_rule("Split")
def _split(step: Step) -> Axes:
    axis, labels, count = step.axis(0), range(step.data.rank), len(step.node.outputs)
    sizes = step.sizes(1, "split") or [
        quotient(step.data.shape[axis], count) or step.symbols.new() for _ in range(count)
    ]
    parts = _own("part", count)
    results = [[part if label == axis else label for label in labels] for part in parts]
    return Axes([labels], results, resized=dict(zip(parts, sizes, strict=True)))


@_rule("Slice")
def _slice(step: Step) -> Axes:
    resized: dict[Hashable, Size] = {}
    for axis, start, end, stride in step.slices():
        size = step.data.shape[axis]
        end = size if step.symbols.at_most(MAX_ELEMENTS, end) else end
        if (start, stride) == (0, 1) and step.symbols.at_most(size, end):
            continue
        if has_batch([end]) and axis != step.data.axis:
            raise Unproven(USES_BATCH_SIZE)
        resized[axis] = _sliced_size(step, size, start, end, stride)
    return _along(step, resized=resized)


def _sliced_size(step: Step, size: Size, start: Size, end: Size, stride: Size) -> Size:
    if not any(map(is_symbolic, (size, start, end, stride))):
        return len(range(size)[start:end:stride])
    at_most = step.symbols.at_most
    first, last = (size + each if at_most(each, -1) else each for each in (start, end))
    if stride == 1 and at_most(0, first) and at_most(first, last) and at_most(last, size):
        return tidy(last - first)
    return step.symbols.new(key=("Slice", size, start, end, stride))


@_rule("Pad")
def _pad(step: Step) -> Axes:
    axes, pads = step.axes(3) or range(step.data.rank), step.sizes(1, "pads")
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    return _along(step, resized={axis: tidy(step.data.shape[axis] + a + b) for axis, a, b in sides if (a, b) != (0, 0)})


@_rule("Resize Upsample")
def _resize(step: Step) -> Axes:
    shape, axes = step.data.shape, step.axes(4) or range(step.data.rank)
    # These move values even along an axis that keeps its size.
    if step.attribute("coordinate_transformation_mode", "").startswith("tf_"):
        raise Unproven(NO_RULE)
    if sizes := step.sizes(3):
        wanted = dict(zip(axes, sizes, strict=True))
        if step.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
            return _along(step, resized={axis: step.symbols.new() for axis in axes})
        return _along(step, resized={axis: size for axis, size in wanted.items() if size != shape[axis]})
    scales = zip(axes, step.sizes(2 if step.opset >= 11 else 1, "scales"), strict=True)
    return _along(step, resized={axis: _scaled_size(step, shape[axis], by) for axis, by in scales if by != 1})


def _scaled_size(step: Step, size: Size, scale: Size) -> Size:
    return step.symbols.new() if is_symbolic(scale) or scale % 1 else tidy(size * int(scale))


@_rule("OneHot")
def _one_hot(step: Step) -> Axes:
    labels, depth = range(step.data.rank + 1), step.sizes(1)[0]
    axis = labels[step.attribute("axis", -1)]
    return Axes([[each for each in labels if each != axis]], [labels], resized={axis: _scaled_size(step, 1, depth)})


@_rule("Gather")
def _gather(step: Step) -> Axes:
    axis, labels, indices = step.axis(0), range(step.data.rank), _own("index", step.operands[1].rank)
    return Axes([labels, indices], [[*labels[:axis], *indices, *labels[axis + 1 :]]])


@_rule("GatherElements ScatterElements")
def _by_elements(step: Step) -> Axes:
    """The indices may be smaller than the data, so only the batch axis keeps a label's size."""
    axis, labels = step.axis(0), range(step.data.rank)
    shape = step.operands[int(step.node.op_type == "GatherElements")].shape
    batched = {each.axis for each in step.operands.values()} - {axis}
    resized: dict[Hashable, Size] = {label: shape[label] for label in labels if label not in batched}
    return Axes([labels] * len(step.operands), [labels], resized=resized, broadcasts=False)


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
