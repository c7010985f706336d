"""An exact detector of coloured squares, laid out as YOLOv8 is, and a picture for it."""

import numpy as np
from PIL import Image

from tests.support import models

NAMES = {0: "red", 1: "[b]green", 2: "blue"}
BOXES = [[32, 16, 48, 32], [96, 32, 112, 48]]  # a green and a blue one


def detector(path="squares.onnx", batch=1, named=True, extras=lambda x, y: []):
    """Each cell of 8 x 8 pixels is a candidate, whose score for a class is how much that colour outshines the rest."""
    rows, columns = np.divmod(np.arange(64), 8)
    centres = [8.0 * columns + 4, 8.0 * rows + 4]
    boxes = np.vstack([*centres, np.full((2, 64), 8), np.zeros((3, 64)), *extras(*centres)])
    proto = models.model(
        f"""(float[{batch}, 3, 64, 64] images) => (float[{batch}, {len(boxes)}, 64] output0) {{
            maps = Conv <strides = [8, 8]> (images, colours, bias)  cells = Reshape (maps, flat)
            scores = Sigmoid (cells)  padded = Pad (scores, pads)  output0 = Add (padded, boxes)
        }}""",
        colours=np.tile((2 * np.eye(3) - 1)[..., None, None], (8, 8)) / 8,
        bias=np.array([-4.0, -4.0, -5.0]),
        flat=[0, 3, 64],
        pads=[0, 4, 0, 0, len(boxes) - 7, 0],
        boxes=boxes,
    )
    for key, value in {"task": "detect", "names": str(NAMES)}.items() if named else ():
        proto.metadata_props.add(key=key, value=value)
    return models.save(proto, path)


def picture(path="a.png"):
    """128 x 64, so that a letterbox halves it and pads above and below."""
    pixels = np.zeros((64, 128, 3), np.uint8)
    for colour, (left, top, right, bottom) in enumerate(BOXES, 1):
        pixels[top:bottom, left:right, colour] = 255
    Image.fromarray(pixels).save(path)
    return pixels


def assert_found(answer, names=("[b]green", "blue")):
    assert [(box["class"], box["name"]) for box in answer["boxes"]] == [(1, names[0]), (2, names[1])]
    np.testing.assert_allclose([box["box"] for box in answer["boxes"]], BOXES, atol=0.1)
