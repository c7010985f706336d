"""Small folders of pictures for tests."""

import numpy as np
from PIL import Image


def pixels(count=12, seed=0):
    """16 x 16 RGB noise, each picture with a tint of its own."""
    random = np.random.default_rng(seed)
    return (random.integers(0, 256, (count, 16, 16, 3)) * random.uniform(0.3, 1, (count, 1, 1, 3))).astype(np.uint8)


def folder(path, count=12, seed=0):
    path.mkdir(parents=True, exist_ok=True)
    for index, picture in enumerate(pixels(count, seed)):
        Image.fromarray(picture).save(path / f"{index:02}.png")
    return path


def tensor(count=12, seed=0):
    """What the `yolo` preset makes of that folder."""
    return np.ascontiguousarray(pixels(count, seed).transpose(0, 3, 1, 2) / np.float32(255))
