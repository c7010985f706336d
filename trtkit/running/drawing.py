"""Drawing an answer on its picture."""

import colorsys

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trtkit.core.arrays import Array
from trtkit.evaluation.task import View
from trtkit.running.answers import Answer

_PIXELS_PER_STROKE = 320  # of the longer side, for each pixel of a line's width


def colour_of(index: int) -> tuple[int, ...]:
    """Return a bright colour, far from those of the numbers around it."""
    return tuple(round(255 * value) for value in colorsys.hsv_to_rgb(index * 0.618 % 1, 0.7, 1))


def coloured(mask: Array) -> Image.Image:
    """Colour a mask. Class 0, which is mostly the background, and pixels with no class stay clear."""
    classes, places = np.unique(mask, return_inverse=True)
    colours = [(*colour_of(index), 140 * (index > 0)) for index in classes.tolist()]
    return Image.fromarray(np.array(colours, np.uint8)[places.reshape(mask.shape)])


def draw(picture: Image.Image, view: View, answer: Answer) -> Image.Image:
    """Draw a view on an RGB picture. Each box has the colour of its class, as its mask has."""
    size, classes = picture.size, [box["class"] for box in answer.get("boxes", ())]
    if view.mask is not None:
        layer = coloured(view.mask).resize(size, Image.Resampling.BILINEAR)
        picture.paste(layer, mask=layer)
    canvas, width = ImageDraw.Draw(picture), max(1, round(max(size) / _PIXELS_PER_STROKE))
    font = ImageFont.load_default(max(10, 7 * width))

    def write(text: str, x: float, bottom: float, background: tuple[int, ...]) -> None:
        right, height = canvas.textbbox((0, 0), text, font)[2:]
        x, y = max(0, min(x, size[0] - right - 2 * width)), max(0, bottom - height - width)
        canvas.rectangle((x, y, x + right + 2 * width, y + height + width), background)
        canvas.text((x + width, y), text, "black", font)

    for x1, y1, x2, y2 in (np.multiply(line, size * 2).tolist() for line in view.lines):
        if (x1, y1) == (x2, y2):
            canvas.circle((x1, y1), 1.5 * width, "white", "black")
        else:
            canvas.line((x1, y1, x2, y2), colour_of(0), width)
    # The captions lie over all the boxes, and the best box's over the others.
    outlines = [np.reshape(corners, (-1, 2)) * size for corners, _ in view.boxes]
    for points, index in zip(outlines, classes, strict=True):
        points = points if len(points) == 4 else points.ravel()[[0, 1, 2, 1, 2, 3, 0, 3]]
        canvas.polygon(points.ravel().tolist(), outline=colour_of(index + 1), width=width)
    for points, index, (_, caption) in reversed(list(zip(outlines, classes, view.boxes, strict=True))):
        x, y = points[points[:, 1].argmin()].tolist()
        write(caption, x, y, colour_of(index + 1))
    if view.text:
        write(view.text, 0, 0, (255, 255, 255))
    return picture
