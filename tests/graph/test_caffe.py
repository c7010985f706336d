import random
import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from tests.support import models
from trtkit.core.errors import InputError
from trtkit.graph.caffe import network

SHAPE = (2, 4, 9, 8)


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    """Protobuf's wire format, written here so that the importer's schema is not checked against itself."""
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def blob(array, form="float"):
    shape = field(7, field(1, b"".join(map(varint, array.shape))))
    if form == "legacy":
        shape = b"".join(field(index, size) for index, size in enumerate((1, 1, 1, 1, *array.shape)[-4:], 1))
    number, dtype = {"double": (8, "<f8"), "raw": (12, "<f2")}.get(form, (5, "<f4"))
    return shape + field(number, array.astype(dtype).tobytes())


def caffemodel(weights, form="float", version=2):
    data = b""
    for name, arrays in weights.items():
        name_at, blobs_at = {2: (1, 7), 1: (4, 6), 0: (1, 50)}[version]
        body = field(name_at, name.encode()) + b"".join(field(blobs_at, blob(array, form)) for array in arrays)
        data += field(100, body) if version == 2 else field(2, body if version else field(1, body))
    return data


def layer(kind, settings="", bottoms="data", tops="out", name="it"):
    blobs = [f'bottom: "{bottom}"' for bottom in bottoms.split()] + [f'top: "{top}"' for top in tops.split()]
    return f'layer {{\n name: "{name}" type: "{kind}" {" ".join(blobs)}\n {settings}\n}}\n'


def write(folder, layers, weights=None, shape=SHAPE):
    dims = " ".join(f"dim: {size}" for size in shape)
    path = folder / "net.prototxt"
    path.write_text(layer("Input", f"input_param {{ shape {{ {dims} }} }}", "", "data", "data") + layers)
    (folder / "net.caffemodel").write_bytes(caffemodel(weights or {}))
    return path


def convert(path, weights=None, shapes=()):
    proto = ir.to_proto(network.convert(path, weights, shapes))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def dims(value):
    return [size.dim_value or size.dim_param for size in value.type.tensor_type.shape.dim]


def assert_matches_opencv(path, x, shapes=()):
    cv2 = pytest.importorskip("cv2")
    net = cv2.dnn.readNetFromCaffe(str(path), str(path.with_suffix(".caffemodel")))
    net.setInput(x)
    names = net.getUnconnectedOutLayersNames()
    results = [net.forwardAndRetrieve([name])[0] for name in names]
    got = models.run(convert(path, shapes=shapes), {"data": x})
    # OpenCV adds the indices of a max pooling to its outputs.
    wanted = [array for result in results for array in result][: len(got)]
    for mine, theirs in zip(got.values(), wanted, strict=True):
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, atol=1e-4, rtol=1e-4)


def assert_builds(proto):
    trt = pytest.importorskip("tensorrt_rtx")
    builder = trt.Builder(LOGGERS.setdefault("logger", trt.Logger(trt.Logger.INTERNAL_ERROR)))
    network, config = builder.create_network(), builder.create_builder_config()
    parser = trt.OnnxParser(network, builder.logger)
    assert parser.parse(proto.SerializeToString()), parser.get_error(0)
    config.builder_optimization_level = 0
    profile = builder.create_optimization_profile()
    batch, *rest = dims(proto.graph.input[0])
    if batch == "batch":
        profile.set_shape("data", (1, *rest), (2, *rest), (3, *rest))
        config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config) is not None


LOGGERS = {}
w = models.normal
STATISTICS = [w(4), np.abs(w(4, seed=1)) * 5, np.array([4.0])]
TANH = layer("TanH", tops="other", name="tanh")


def conv(settings, *shapes, kind="Convolution"):
    return layer(kind, f"convolution_param {{ num_output: 6 {settings} }}"), {"it": [w(*shape) for shape in shapes]}


def plain(kind, block="", settings="", *arrays, **wiring):
    return layer(kind, block and f"{block}_param {{ {settings} }}", **wiring), {"it": arrays} if arrays else {}


def paired(kind, block, settings):
    return TANH + plain(kind, block, settings, bottoms="data other")[0], {}


def pool(settings):
    return plain("Pooling", "pooling", settings)


def normalized(top, bias=False):
    """Convolution, BatchNorm, Scale and ReLU, as in ResNet (all in place) or MobileNet (a new top)."""
    settings = f"convolution_param {{ num_output: 4 kernel_size: 1 bias_term: {str(bias).lower()} }}"
    return (
        layer("Convolution", settings, tops="c", name="conv")
        + layer("BatchNorm", "", "c", top, "bn")
        + layer("Scale", "scale_param { bias_term: true }", top, top, "scale")
        + layer("ReLU", "", top, top, "relu"),
        {"conv": [w(4, 4, 1, 1), w(4)][: 1 + bias], "bn": STATISTICS, "scale": [w(4, seed=2), w(4, seed=3)]},
    )


OPENCV_CASES = {
    "conv": conv('kernel_size: 3 pad: 1 stride: 2 engine: CAFFE weight_filler { type: "msra" }', (6, 4, 3, 3), (6,)),
    "conv per axis": conv("kernel_size: [3, 2] pad: 1 pad: 0 stride: 1 stride: 2", (6, 4, 3, 2), (6,)),
    "conv h and w": conv("kernel_h: 1 kernel_w: 3 pad_h: 0 pad_w: 1 stride_h: 2 stride_w: 1", (6, 4, 1, 3), (6,)),
    "conv groups": conv("kernel_size: 3 group: 2 dilation: 2 bias_term: false", (6, 2, 3, 3)),
    "deconv": conv("kernel_size: 4 stride: 2 pad: 1", (4, 6, 4, 4), (6,), kind="Deconvolution"),
    "deconv groups": conv("kernel_size: 2 stride: 2 group: 2 bias_term: false", (4, 3, 2, 2), kind="Deconvolution"),
    "max rounds up": pool("kernel_size: 3 stride: 2"),
    "max drops the window in the padding": pool("kernel_size: 2 stride: 2 pad: 1"),
    "max rounds down": pool("kernel_size: 3 stride: 2 ceil_mode: false"),
    "average overhangs": pool("pool: AVE kernel_size: 3 stride: 2"),
    "average pads and overhangs": pool("pool: AVE kernel_h: 4 kernel_w: 3 stride: 2 pad: 1"),
    "global average": pool("pool: AVE global_pooling: true"),
    "global max": pool("pool: MAX global_pooling: true"),
    "inner product": plain("InnerProduct", "inner_product", "num_output: 5", w(5, 288), w(5)),
    "inner product axis": plain("InnerProduct", "inner_product", "num_output: 5 axis: 2", w(5, 72), w(5)),
    "batch norm": plain("BatchNorm", "batch_norm", "eps: 0.01", *STATISTICS),
    "batch norm factor 0": plain("BatchNorm", "batch_norm", "eps: 0.5", *STATISTICS[:2], np.zeros(1)),
    "folded": normalized("c"),
    "folded with bias": normalized("c", bias=True),
    "half folded": normalized("d"),
    "scale": plain("Scale", "scale", "", w(4)),
    "scale two axes": plain("Scale", "scale", "axis: 2 num_axes: 2 bias_term: true", w(9, 8), w(9, 8, seed=1)),
    "relu": plain("ReLU"),
    "leaky": plain("ReLU", "relu", "negative_slope: 0.1"),
    "prelu": plain("PReLU", "prelu", "", w(4)),
    "prelu shared": plain("PReLU", "prelu", "channel_shared: true", w(1)),
    "sigmoid": plain("Sigmoid"),
    "tanh": plain("TanH"),
    "abs": plain("AbsVal"),
    "elu": plain("ELU"),
    "lrn": plain("LRN", "lrn", "local_size: 3 alpha: 0.5 beta: 0.6"),
    "lrn within": plain("LRN", "lrn", "local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL"),
    "concat": paired("Concat", "concat", "axis: -1"),
    "slice": plain("Slice", "slice", "axis: 2 slice_point: 2 slice_point: 3", tops="a b c"),
    "split": (layer("Split", tops="a b", name="split") + layer("Eltwise", bottoms="a b"), {}),
    "reshape": plain("Reshape", "reshape", "shape { dim: 0 dim: -1 dim: 0 dim: 2 }"),
    "reshape part": plain("Reshape", "reshape", "shape { dim: 2 dim: 2 } axis: 1 num_axes: 1"),
    "flatten": plain("Flatten"),
    "flatten part": plain("Flatten", "flatten", "axis: 1 end_axis: 2"),
    "permute": plain("Permute", "permute", "order: 0 order: 2 order: 3 order: 1"),
    "power": plain("Power", "power", "power: 2 scale: 0.5 shift: 1"),
    "sum": paired("Eltwise", "eltwise", "coeff: 1 coeff: -2"),
    "product": paired("Eltwise", "eltwise", "operation: PROD"),
    "max": paired("Eltwise", "eltwise", "operation: MAX"),
    "softmax": plain("Softmax"),
    "softmax axis": plain("Softmax", "softmax", "axis: 2"),
    "dropout": plain("Dropout", "dropout", "dropout_ratio: 0.3"),
    "crop": (
        layer("Pooling", "pooling_param { kernel_size: 4 }", tops="small", name="pool")
        + layer("Crop", "crop_param { offset: 1 offset: 2 }", "data small"),
        {},
    ),
}


def ranked(x, k):
    flat = x.reshape(len(x), -1)
    order = np.argsort(-flat)[:, :k]
    return np.stack([order, np.take_along_axis(flat, order, 1)], 1)[..., None]


def lrn_with_k(x):
    squares = np.pad(x**2, [(0, 0), (1, 1), (0, 0), (0, 0)])
    return x / (2 + (squares[:, :-2] + squares[:, 1:-1] + squares[:, 2:]) / 3) ** 0.75


FORMULA_CASES = {
    "padding": (
        plain("Padding", "padding", "pad_t: 1 pad_b: 2 pad_r: 3 val: 7"),
        lambda x: np.pad(x, [(0, 0), (0, 0), (1, 2), (0, 3)], constant_values=7),
    ),
    "argmax": (plain("ArgMax"), lambda x: ranked(x, 1)[:, :1]),
    "argmax pairs": (plain("ArgMax", "argmax", "top_k: 3 out_max_val: true"), lambda x: ranked(x, 3)),
    "argmax axis": (plain("ArgMax", "argmax", "axis: 1"), lambda x: x.argmax(1)[:, None]),
    "argmax values": (plain("ArgMax", "argmax", "axis: -1 out_max_val: true"), lambda x: x.max(-1, keepdims=True)),
    "round mode": (
        pool("kernel_size: 2 stride: 2 round_mode: FLOOR"),
        lambda x: x[:, :, :8].reshape(-1, 4, 4, 2, 4, 2).max((3, 5)),
    ),
    "transposed weights": (
        plain("InnerProduct", "inner_product", "num_output: 5 transpose: true bias_term: false", w(288, 5)),
        lambda x: x.reshape(-1, 288) @ w(288, 5),
    ),
    "lrn k": (plain("LRN", "lrn", "local_size: 3 k: 2"), lrn_with_k),
    "bias": (plain("Bias", "bias", "axis: 3", w(8)), lambda x: x + w(8)),
    "short permute": (plain("Permute", "permute", "order: 2"), lambda x: x.transpose(2, 0, 1, 3)),
    "rows": (plain("Reshape", "reshape", "shape { dim: -1 dim: 8 }"), lambda x: x.reshape(-1, 8)),
    "late dropout": (plain("Dropout", "dropout", "dropout_ratio: 0.25 scale_train: false"), lambda x: x * 0.75),
    "even slice and silence": (
        (layer("Slice", tops="out rest") + layer("Silence", "", "rest", "", "quiet"), {}),
        lambda x: x[:, :2],
    ),
    "squeeze and excite": (
        (
            layer("Pooling", "pooling_param { pool: AVE global_pooling: true }", tops="mean", name="mean")
            + layer("Flatten", "", "mean", "gate", "gate")
            + layer("Scale", "scale_param { axis: 0 }", "data gate"),
            {},
        ),
        lambda x: x * x.mean((2, 3), keepdims=True),
    ),
}
ALL_CASES = OPENCV_CASES | {name: case for name, (case, _) in FORMULA_CASES.items()}


@pytest.mark.parametrize("name", OPENCV_CASES)
def test_layer_matches_opencv(name, tmp_path):
    assert_matches_opencv(write(tmp_path, *OPENCV_CASES[name]), w(*SHAPE))


@pytest.mark.parametrize("name", FORMULA_CASES)
def test_layer_matches_its_formula_at_another_batch(name, tmp_path):
    case, formula = FORMULA_CASES[name]
    x = w(3, *SHAPE[1:])
    got = models.run(convert(write(tmp_path, *case)), {"data": x})
    assert list(got) == ["out"] and got["out"].shape == formula(x).shape
    np.testing.assert_allclose(got["out"], formula(x), atol=1e-4, rtol=1e-4)


def test_every_layer_builds_on_rtx(tmp_path):
    layers, weights = "", {}
    for index, (text, arrays) in enumerate(ALL_CASES.values()):
        layers += re.sub(r'(name|bottom|top): "(?!data")', rf'\1: "{index}/', text)
        weights |= {f"{index}/{name}": value for name, value in arrays.items()}
    assert set(re.findall(r'" type: "(\w+)"', layers)) == set(network.CONVERTERS)
    assert_builds(convert(write(tmp_path, layers, weights)))


def test_pooling_matches_opencv_for_random_windows(tmp_path):
    rng = random.Random(0)
    for _ in range(40):
        settings = f"pool: {rng.choice(['MAX', 'AVE'])}"
        for side in "hw":
            kernel = rng.randint(2, 5)
            settings += f" kernel_{side}: {kernel} stride_{side}: {rng.randint(1, kernel)}"
            settings += f" pad_{side}: {rng.randrange(kernel)}"
        shape = (1, 2, rng.randint(5, 12), rng.randint(5, 12))
        assert_matches_opencv(write(tmp_path, *pool(settings), shape), w(*shape))


@pytest.mark.parametrize(("name", "size"), [("det1", 12), ("det2", 24), ("det3", 48)])
def test_mtcnn(shared, name, size):
    path = shared / "models" / "mtcnn" / f"{name}.prototxt"
    assert_matches_opencv(path, w(3, 3, size, size))
    assert_builds(convert(path))


def test_shape_reshapes_a_convolutional_network(shared):
    path = shared / "models" / "mtcnn" / "det1.prototxt"
    assert_matches_opencv(path, w(1, 3, 37, 50), ["data:1x3x37x50..2x3x37x50..4x3x37x50"])
    with pytest.raises(InputError, match="only the batch"):
        convert(path, shapes=["1x3x12x12..1x3x20x20..1x3x40x40"])
    with pytest.raises(InputError, match=r"'conv4' \(InnerProduct\) needs weights.*size"):
        convert(path.with_name("det2.prototxt"), shapes=["1x3x48x48"])


def test_names_follow_layers_and_blobs(tmp_path):
    graph = convert(write(tmp_path, *normalized("d"))).graph
    assert [node.name for node in graph.node] == ["conv", "bn", "relu"]
    assert [node.output[0] for node in graph.node] == ["c", "bn/output", "d"]
    assert dims(graph.output[0]) == ["batch", 4, 9, 8]


def test_folding_leaves_an_earlier_reader_alone(tmp_path):
    layers, weights = normalized("c")
    layers = layers.replace('layer {\n name: "bn"', layer("Dropout", "", "c", "before") + 'layer {\n name: "bn"')
    got = models.run(convert(write(tmp_path, layers, weights)), {"data": w(*SHAPE)})
    want = np.einsum("oc,nchw->nohw", weights["conv"][0][..., 0, 0], w(*SHAPE))
    np.testing.assert_allclose(got["before"], want, atol=1e-5)


@pytest.mark.parametrize(
    "case",
    [
        plain("Reshape", "reshape", "shape { dim: 2 dim: 288 }"),
        plain("Reshape", "reshape", "shape { dim: -1 dim: 64 }"),
        plain("Slice", "slice", "axis: 0", tops="a b"),
    ],
)
def test_batch_stays_fixed_where_a_layer_depends_on_it(case, tmp_path):
    assert dims(convert(write(tmp_path, *case)).graph.input[0]) == list(SHAPE)


V1 = """name: "old" input: "data" input_dim: 10 input_dim: 4 input_dim: 9 input_dim: 8  # { a comment
layers { name: "feed" type: DATA top: "data" data_param { source: "a}b" } include: { phase: TRAIN } }
layers { name: "fc" type: INNER_PRODUCT bottom: "data" top: "fc" blobs_lr: 1 blobs_lr: 2
         inner_product_param { num_output: 5 bias_filler { type: 'constant' value: 0 } } }
layers { name: "relu" type: RELU bottom: "fc" top: "fc" include { phase: TRAIN } include { phase: TEST } }
layers { name: "staged" type: TANH bottom: "fc" top: "fc" include { stage: "other" } }
layers { name: "loss" type: SOFTMAX_LOSS bottom: "fc" bottom: "label" exclude { phase: TEST } }
"""


@pytest.mark.parametrize(
    ("form", "version", "encoding"),
    [("legacy", 1, "utf-8"), ("legacy", 0, "utf-8-sig"), ("double", 2, "utf-16"), ("raw", 2, "utf-8")],
)
def test_old_layers_phases_and_every_form_of_file(form, version, encoding, tmp_path):
    weight, bias = w(5, 288).astype(np.float16), w(5).astype(np.float16)
    (tmp_path / "deploy.prototxt").write_bytes(V1.replace("\n", " \t\r\n").encode(encoding))
    (tmp_path / "trained.caffemodel").write_bytes(caffemodel({"fc": [weight, bias]}, form, version))
    got = models.run(convert(tmp_path / "deploy.prototxt"), {"data": w(*SHAPE)})
    np.testing.assert_allclose(got["fc"], np.maximum(w(*SHAPE).reshape(2, -1) @ weight.T + bias, 0), atol=1e-4)


def test_weights_inside_the_prototxt(tmp_path):
    path = write(tmp_path, layer("Scale", "blobs { shape { dim: 2 } data: 2 data: 3 }"), shape=(1, 2))
    path.with_suffix(".caffemodel").unlink()
    assert models.run(convert(path), {"data": np.ones((1, 2), np.float32)})["out"].tolist() == [[2, 3]]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (plain("PriorBox", "prior_box", "min_size: 30"), "cannot convert"),
        (plain("SoftmaxWithLoss"), "deploy prototxt"),
        (conv("kernel_size: 3 kernel_h: 3 kernel_w: 3"), "Keep one form"),
        (conv("kernel_h: 3"), "both kernel_h and kernel_w"),
        (conv("kernel_size: 0"), "kernel_size above zero"),
        (conv("kernel_size: 1 stride: 0"), "stride above zero"),
        (conv("kernel_size: [1, 1, 1]"), "3 times"),
        (conv("kernel_size: 1 group: 3"), "must divide"),
        (conv("kernel_size: 11"), "leaves nothing"),
        (conv("kernel_size: 3 hole: 2"), "convolution_param.hole"),
        (conv("kernel_size: 3"), "no weights in .*net.caffemodel"),
        (conv("kernel_h: 3 kernel_w: 1", (6, 4, 1, 3), (6,)), "6x4x3x1 and 6, but .* 6x4x1x3 and 6"),
        (conv("kernel_size: 1 bias_term: false", (6, 4, 1, 1), (6,)), "needs weights"),
        (plain("PReLU", "prelu", "", np.full(4, np.nan)), "NaN"),
        (pool("kernel_size: 2 pad_h: 1"), "both pad_h and pad_w"),
        (pool("kernel_size: 2 pad: 2"), "smaller than its kernel"),
        (pool("kernel_size: 2 global_pooling: true"), "takes no kernel"),
        (pool("kernel_size: 1 stride: 2"), "round_mode: FLOOR"),
        (plain("BatchNorm", "batch_norm", "use_global_stats: false", *STATISTICS), "use_global_stats"),
        (plain("Reshape", "reshape", "shape { dim: -1 dim: -1 }"), "one dim of -1"),
        (plain("Reshape", "reshape", "shape { dim: -1 dim: 7 }"), "cannot give"),
        (plain("Slice", "slice", "slice_point: 1", tops="a b c"), "3 tops"),
        (plain("Softmax", "softmax", "axis: 4"), "axis 4"),
        (plain("Padding", "padding", "pad_t: 4000000000"), "A tensor holds"),
        (plain("ReLU", bottoms="dta"), "Did you mean data"),
    ],
)
def test_a_bad_layer_is_named_with_its_type(case, message, tmp_path):
    with pytest.raises(InputError, match=rf"^Layer 'it' \(\w+\) .*{message}"):
        convert(write(tmp_path, *case))


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".prototxt", b'net: "train.prototxt" base_lr: 0.1', "solver"),
        (".prototxt", b'layer { name: "a"\n type: ReLU }', "valid prototxt: 2:"),
        (".prototxt", b"a {" * 5000, "nests more than 32"),
        (".prototxt", b'input: "a" input_dim: 1 layer { type: "ReLU" }', "four input_dim"),
        (".caffemodel", caffemodel({"it": [w(4)]})[:-3], "cut short"),
        (".caffemodel", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_explained(suffix, content, message, tmp_path):
    path = write(tmp_path, layer("PReLU"))
    path.with_suffix(suffix).write_bytes(content)
    with pytest.raises(InputError, match=message):
        convert(path)


def test_weights_are_not_guessed_among_several(tmp_path):
    path = write(tmp_path, *plain("PReLU", "prelu", "", w(4)))
    chosen = path.with_suffix(".caffemodel").rename(tmp_path / "a.caffemodel")
    (tmp_path / "b.caffemodel").touch()
    with pytest.raises(InputError, match=r"a\.caffemodel, b\.caffemodel.*--weights"):
        convert(path)
    assert convert(path, chosen).graph.node[0].op_type == "PRelu"


def mutate(text, rng):
    words = text.split()
    for _ in range(rng.randint(1, 2)):
        numbers = [index for index, word in enumerate(words) if word.lstrip("-").isdigit()]
        if numbers and rng.random() < 0.7:
            words[rng.choice(numbers)] = rng.choice(["0", "1", "2", "3", "5", "-1", "-5", "4294967295"])
        else:
            start = rng.randrange(len(words))
            words[start : start + rng.randint(0, 2)] = words[rng.randrange(len(words)) :][: rng.randint(0, 2)]
    return " ".join(words)


def test_a_damaged_prototxt_gives_a_valid_model_or_an_input_error(tmp_path):
    rng, refused = random.Random(0), 0
    for case in list(ALL_CASES.values()) * 4:
        path = write(tmp_path, *case)
        path.write_text(mutate(path.read_text(), rng))
        try:
            convert(path)
        except InputError:
            refused += 1
    assert 0 < refused < 4 * len(ALL_CASES)
