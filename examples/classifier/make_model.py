"""Train a small CNN on handwritten digits, and write it with its images: python make_model.py DIR

DIR gets digits.onnx, and the folders calibration/ and evaluation/ with a subfolder of PNG files for each digit.
The evaluation images play no part in training or calibration.

The digits are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak, from
the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

CHANNELS = (1, 16, 32, 32)
EPOCHS, BATCH, RATE = 10, 32, 0.004
EVALUATION, CALIBRATION = 400, 200

GRAPH = """<ir_version: 8, opset_import: ["": 17]>
digits (float[batch, 1, 8, 8] image) => (float[batch, 10] logits) {
    conv0 = Conv (image, weight0, bias0)
    relu0 = Relu (conv0)
    conv1 = Conv (relu0, weight1, bias1)
    relu1 = Relu (conv1)
    conv2 = Conv (relu1, weight2, bias2)
    relu2 = Relu (conv2)
    flat = Flatten (relu2)
    logits = Gemm <transB = 1> (flat, weight3, bias3)
}"""


def gradients(weights, biases, images, labels):
    """Of the cross-entropy. The classifier is a convolution whose kernel covers all that is left of the image."""
    inputs, patches, x = [], [], images
    for weight, bias in zip(weights, biases, strict=True):
        inputs.append(np.maximum(x, 0))
        patches.append(sliding_window_view(inputs[-1], weight.shape[2:], axis=(1, 2)))
        x = np.tensordot(patches[-1], weight, ([3, 4, 5], [1, 2, 3])) + bias
    scores = np.exp(x - x.max(-1, keepdims=True))
    slope = (scores / scores.sum(-1, keepdims=True) - np.eye(10, dtype=np.float32)[labels, None, None]) / len(x)
    of_weights, of_biases = [], []
    for weight, x, patch in reversed(list(zip(weights, inputs, patches, strict=True))):
        of_weights.insert(0, np.tensordot(slope, patch, ([0, 1, 2], [0, 1, 2])))
        of_biases.insert(0, slope.sum((0, 1, 2)))
        earlier, side = np.zeros_like(x), slope.shape[1]
        of_patch = np.tensordot(slope, weight, 1)
        for row, column in np.ndindex(weight.shape[2:]):
            earlier[:, row : row + side, column : column + side] += of_patch[..., row, column]
        slope = earlier * (x > 0)
    return of_weights + of_biases


def train(images, labels, random):
    """Adam, with a rate that falls to zero. `images` is N x 8 x 8 x 1, from 0 to 1."""
    shapes = [(CHANNELS[i + 1], CHANNELS[i], 3, 3) for i in range(3)] + [(10, CHANNELS[-1], 2, 2)]
    weights = [np.float32(random.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))) for shape in shapes]
    biases = [np.zeros(shape[0], np.float32) for shape in shapes]
    means, squares = ([np.zeros_like(array) for array in weights + biases] for _ in range(2))
    steps = EPOCHS * len(images) // BATCH
    for step in range(1, steps + 1):
        batch = random.choice(len(images), BATCH)
        slopes = gradients(weights, biases, images[batch], labels[batch])
        rate = RATE * (1 - step / steps) * (1 - 0.999**step) ** 0.5 / (1 - 0.9**step)
        for array, slope, mean, square in zip(weights + biases, slopes, means, squares, strict=True):
            mean += 0.1 * (slope - mean)
            square += 0.001 * (slope**2 - square)
            array -= rate * mean / (np.sqrt(square) + 1e-8)
    return weights, biases


def to_onnx(weights, biases):
    model = onnx.parser.parse_model(GRAPH)
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    for index, (weight, bias) in enumerate(zip([*weights[:-1], weights[-1].reshape(10, -1)], biases, strict=True)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"weight{index}"))
        model.graph.initializer.append(onnx.numpy_helper.from_array(bias, f"bias{index}"))
    return model


def main(folder):
    digits, random = load_digits(), np.random.default_rng(0)
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)
    evaluation, training = np.split(random.permutation(len(pixels)), [EVALUATION])
    for name, indices in (("evaluation", evaluation), ("calibration", training[:CALIBRATION])):
        for index in indices:
            path = folder / name / str(digits.target[index]) / f"{index:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[index]).save(path)
    images = pixels[training, :, :, None].astype(np.float32) / 255
    with threadpool_limits(1):  # on matrices this small, more threads only wait for each other
        onnx.save(to_onnx(*train(images, digits.target[training], random)), folder / "digits.onnx")
    print(f"Trained {folder / 'digits.onnx'} on {len(training)} images.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
