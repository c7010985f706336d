"""Drawing "dead leaves": overlapping shapes of power-law sizes, with the edges and the spectrum of photographs."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from trtkit.core.arrays import Array

SHAPES = 20, 1500  # in a picture, from a few objects to clutter
RADII = 0.01, 0.5  # of the picture's side
COLOURS = 12
MOST_GRAIN = 40  # of 255


def draw_picture(random: np.random.Generator, height: int, width: int) -> Image.Image:
    """Return an RGB picture. Pictures differ in clutter, colour, sharpness and grain, so that some excite any layer."""
    grey, tint = random.random((COLOURS, 1)), random.random((COLOURS, 3))
    saturation = random.random()
    palette = np.clip((grey + saturation * (tint - grey) - 0.5) * random.uniform(0.8, 2) + 0.5, 0, 1)
    colours = [tuple(each) for each in (255 * palette).astype(int).tolist()]
    picture = Image.new("RGB", (width, height), colours[0])
    count, side = int(np.exp(random.uniform(*np.log(SHAPES)))), (height * width) ** 0.5
    # Few shapes are large, and their areas add up alike at every size. The large ones lie behind.
    radii = np.sort(side / random.uniform(1 / RADII[1], min(count / 4 + 5, 1 / RADII[0]), count))[::-1]
    centres = random.random((count, 1, 2)) * (width, height)
    corners = centres + radii[:, None, None] * random.uniform(-1, 1, (count, 4, 2))
    extents = radii[:, None] * random.uniform(0.3, 1, (count, 2))
    boxes = np.concatenate([centres[:, 0] - extents, centres[:, 0] + extents], 1).tolist()
    pen = ImageDraw.Draw(picture)
    kinds, fills = random.choice(4, count, p=random.dirichlet((2, 1, 1, 1))), random.integers(COLOURS, size=count)
    for kind, fill, box, points in zip(kinds, fills, boxes, corners.reshape(count, -1).tolist(), strict=True):
        if kind == 0:
            pen.ellipse(box, colours[fill])
        elif kind == 1:
            pen.rectangle(box, colours[fill])
        elif kind == 2:
            pen.polygon(points[:6], colours[fill])
        else:
            pen.line(points, colours[fill], 1 + int(box[2] - box[0]) // 24)
    picture = picture.filter(ImageFilter.BoxBlur(random.uniform(0, 1)))
    grain = _pink_noise(random, height, width) * np.float32(MOST_GRAIN * random.random() ** 2)
    return Image.fromarray(np.clip(np.asarray(picture) + grain[..., None], 0, 255).astype(np.uint8))


def _pink_noise(random: np.random.Generator, height: int, width: int) -> Array:
    """Return noise of about unit variance, with as much of it in every octave."""
    octaves = max(min(height, width).bit_length() - 2, 1)
    total = np.zeros((1, 1), np.float32)
    for octave in reversed(range(octaves)):
        rows, columns = max(height >> octave, 1), max(width >> octave, 1)
        coarser = Image.fromarray(total).resize((columns, rows), Image.Resampling.BILINEAR)
        total = np.asarray(coarser) + random.standard_normal((rows, columns), np.float32)
    return np.asarray(total / np.float32(octaves**0.5))
