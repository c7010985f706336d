"""Write a toy detector of coloured squares, with pictures of them: python make_model.py DIR

Its output is laid out like YOLOv8's: a box in pixels and a score per class, for each cell of a grid. The backbone is
random, and the head is fitted to it by least squares.
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from PIL import Image

GRID, CELL, CLASSES = 8, 8, 3
SIDE, CELLS = GRID * CELL, GRID * GRID

BACKBONE = """
    conv0 = Conv <strides = [4, 4]> (images, weight0)
    gate0 = Sigmoid (conv0)
    silu0 = Mul (conv0, gate0)
    conv1 = Conv <strides = [2, 2]> (silu0, weight1)
    gate1 = Sigmoid (conv1)
    features = Mul (conv1, gate1)
"""
HEAD = """
    box_map = Conv (features, box_weight, box_bias)
    box_cells = Reshape (box_map, flat)
    box_grid = Add (box_cells, corners)
    boxes = Mul (box_grid, stride)
    class_map = Conv (features, class_weight, class_bias)
    class_cells = Reshape (class_map, flat)
    scores = Sigmoid (class_cells)
    output0 = Concat <axis = 1> (boxes, scores)
"""


def to_onnx(output, nodes, weights):
    body = "{" + nodes + "}"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> squares (float[1, 3, {SIDE}, {SIDE}] images) => ({output}) {body}'
    )
    for node in model.graph.node:
        node.name = f"/{node.output[0]}/{node.op_type}"
    for name, array in weights.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array if name == "flat" else np.float32(array), name)
        )
    return model


def draw(random):
    """A picture, with each cell's box in units of cells and its class as one-hot."""
    picture = random.integers(0, 40, (SIDE, SIDE, 3), np.uint8)
    boxes, classes = np.zeros((CELLS, 4)), np.zeros((CELLS, CLASSES))
    for cell in random.choice(CELLS, 6, replace=False):
        size, colour = random.integers(5, CELL + 1), random.integers(CLASSES)
        x, y = random.integers(0, CELL - size + 1, 2)
        top, left = cell // GRID * CELL + y, cell % GRID * CELL + x
        picture[top : top + size, left : left + size, colour] = 230
        boxes[cell], classes[cell, colour] = np.array([x + size / 2, y + size / 2, size, size]) / CELL, 1
    return picture, boxes, classes


def fit(name, features, targets):
    """A 1x1 convolution, by ridge regression. The penalty keeps the weights small enough to quantize well."""
    mean, offset = features.mean(0), targets.mean(0)
    centred = features - mean
    penalty = 0.002 * len(features) * np.eye(len(mean))
    weight = np.linalg.solve(centred.T @ centred + penalty, centred.T @ (targets - offset))
    return {f"{name}_weight": weight.T[:, :, None, None], f"{name}_bias": offset - mean @ weight}


def main(folder):
    random = np.random.default_rng(0)
    weights = {"weight0": random.normal(0, 0.4, (32, 3, 4, 4)), "weight1": random.normal(0, 0.12, (64, 32, 2, 2))}
    backbone = to_onnx(f"float[1, 64, {GRID}, {GRID}] features", BACKBONE, weights)
    session = onnxruntime.InferenceSession(backbone.SerializeToString(), providers=["CPUExecutionProvider"])
    pictures, boxes, classes = zip(*(draw(random) for _ in range(200)), strict=True)
    maps = (session.run(None, {"images": np.float32(picture.transpose(2, 0, 1)[None]) / 255}) for picture in pictures)
    features = np.concatenate([found.reshape(-1, CELLS).T for (found,) in maps])
    boxes, classes = np.concatenate(boxes), np.concatenate(classes)
    occupied = classes.any(1)
    weights |= fit("box", features[occupied], boxes[occupied]) | fit("class", features, 8 * classes - 4)
    rows, columns = np.divmod(np.arange(CELLS), GRID)
    weights |= {"corners": np.stack([columns, rows, 0 * rows, 0 * rows]), "stride": np.array(CELL)}
    weights["flat"] = np.array([1, -1, CELLS], np.int64)

    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    onnx.save(to_onnx(f"float[1, {4 + CLASSES}, {CELLS}] output0", BACKBONE + HEAD, weights), folder / "detector.onnx")
    for index in range(64):
        Image.fromarray(draw(random)[0]).save(folder / "pictures" / f"{index:02}.png")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
