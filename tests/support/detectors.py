"""A small detector with random weights, for tests of the front and back ends."""

import numpy as np
from PIL import Image

from tests.support import models


def detector(own_nms=False, batch="N"):
    """`images` is batch x 3 x 64 x 64. The head is YOLOv8's, with 3 classes, unless it ends in YOLOv7's NMS."""
    tail = """
        rows = Transpose <perm = [0, 2, 1]> (boxes)
        picked = NonMaxSuppression <center_point_box = 1> (rows, scores, most, overlap, confidence)
        place = Gather <axis = 1> (picked, first_last)
        centred = GatherND (rows, place)
        centre, size = Split <axis = 1> (centred)
        reach = Mul (size, half)
        low = Sub (centre, reach)
        high = Add (centre, reach)
        corners = Concat <axis = 1> (low, high)
        score = GatherND (scores, picked)
        column = Unsqueeze (score, one)
        numbers = Cast <to = 1> (picked)
        picture, class, row = Split <axis = 1> (numbers)
        output = Concat <axis = 1> (picture, corners, class, column)"""
    cells = np.mgrid[4:64:8, 4:64:8][::-1].reshape(2, 64)
    return models.model(
        f"""(float[{batch}, 3, 64, 64] images) => (float[{"M, 7" if own_nms else f"{batch}, 7, 64"}] output) {{
            stem = Conv <strides = [8, 8]> (images, w0)
            features = Relu (stem)
            head = Conv (features, w1)
            flat = Reshape (head, shape)
            offsets, logits = Split <axis = 1> (flat, parts)
            boxes = Add (offsets, anchors)
            scores = Sigmoid (logits)
            {tail if own_nms else "output = Concat <axis = 1> (boxes, scores)"}
        }}""",
        w0=models.weight(32, 3, 8, 8),
        w1=models.weight(7, 32, 1, 1),
        shape=[0, 7, 64],
        parts=[4, 3],
        anchors=np.vstack([cells, np.full((2, 64), 22.0)]),
        **(
            {"most": [9], "overlap": [0.3], "confidence": [0.5], "first_last": [0, 2], "one": [1], "half": 0.5}
            if own_nms
            else {}
        ),
    )


def frames(folder, count=8):
    """Write pictures of coloured patches, each of another size, and return their pixels."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for index in range(count):
        patches = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
        patches.resize(tuple(random.integers(50, 200, 2))).save(folder / f"{index}.png")
    return [np.asarray(Image.open(folder / f"{index}.png")) for index in range(count)]
