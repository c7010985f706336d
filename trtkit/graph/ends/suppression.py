"""Greedy non-maximum suppression with fixed shapes."""

import math

from trtkit.graph.ends.tensors import FLOAT, INT32, Tensor

PASSES = 12  # YOLOv8n on 128 COCO pictures needs at most 2 from a score of 0.1, and 8 from 0.001
_FUSED_JUMPS = 4  # in one kernel, each doubles the reads: eleven took 127 µs on an H200
_TINY, _HUGE = 1e-6, 1e12


def best_candidates(
    scores: Tensor, classes: int, count: int, padding: int, several: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the best scores of a table, with their rows and classes. A row counts once, unless it may have `several`.

    `padding` adds rows of zeros, for a table that may have fewer than `count`.
    """
    scores = scores.padded(padding)
    best, rows = scores.reduce("Max", 2).top(count)
    if classes == 1:
        return best, rows, rows * 0
    table = scores.take(rows, classes)
    if not several:
        return best, rows, scores.op("ArgMax", table, axis=2, keepdims=0).cast(INT32)
    # The best pairs lie in the best rows, and in the best parts of those. A TopK's time grows with all that it reads.
    part = next(size for size in range(math.isqrt(classes), 0, -1) if classes % size == 0)
    table = table.reshape(0, count * classes // part, part)
    best, places = table.reduce("Max", 2).top(count)
    if part > 1:
        best, within = table.take(places, part).reshape(0, count * part).top(count)
        places = places.take(within / part) * part + within - within / part * part
    return best, rows.take(places / classes), places - places / classes * classes


def clashes(boxes: Tensor, classes: Tensor, count: int, overlap: float, angles: Tensor | None = None) -> Tensor:
    """Return a matrix with a 1 where the column's box is better than the row's, of its class, and overlaps it."""
    left, top, right, bottom = (boxes.slice(index, index + 1).reshape(0, count) for index in range(4))
    x, y, reach, rise = (left + right) / 2, (top + bottom) / 2, (right - left) / 2, (bottom - top) / 2
    if angles is None:
        across, down = (
            (_column(high).at_most(_row(high)) - _column(low).at_least(_row(low))).at_least(0)
            for low, high in ((x - reach, x + reach), (y - rise, y + rise))
        )
        shared = across * down
    else:
        shared = _shared_when_turned(x, y, reach, rise, angles.reshape(0, count))
    # A builder flag may put a comparison in FP16, so that gets a difference, which is too large to underflow.
    limit = reach * rise * (4 * overlap / (1 + overlap))
    return (((shared - (_column(limit) + _row(limit))) * _HUGE > 0) & rivals(classes, count)).cast(FLOAT)


def rivals(classes: Tensor, count: int) -> Tensor:
    """Return whether the column's box is better than the row's, and of its class."""
    ranks = classes.op.count(count)
    return _row(classes).equals(_column(classes)) & (ranks.unsqueeze(0, 1) < ranks.unsqueeze(0, 2))


def _row(numbers: Tensor) -> Tensor:
    """Lay each sample's numbers along a row. They must have been computed, and not only sliced out of a table.

    Where a sliced column met itself reshaped to a row, TensorRT 8.6 had all the boxes of a class overlap.
    """
    return numbers.unsqueeze(1)


def _column(numbers: Tensor) -> Tensor:
    return numbers.unsqueeze(2)


def _shared_when_turned(x: Tensor, y: Tensor, reach: Tensor, rise: Tensor, angles: Tensor) -> Tensor:
    """Return the area that each pair shares: that under the row's edges, pressed into the column's box."""
    op = x.op
    cos, sin, corners = op("Cos", angles), op("Sin", angles), []
    for along, aside in ((-1, -1), (1, -1), (1, 1), (-1, 1)):
        dx = _column(x + reach * cos * along - rise * sin * aside) - _row(x)
        dy = _column(y + reach * sin * along + rise * cos * aside) - _row(y)
        corners.append((dx * _row(cos) + dy * _row(sin), dy * _row(cos) - dx * _row(sin)))
    reach, rise, areas = _row(reach), _row(rise), []
    for (x0, y0), (x1, y1) in zip(corners, (*corners[1:], corners[0]), strict=True):
        start, end = x0.clip(0 - reach, reach), x1.clip(0 - reach, reach)
        run = (op("Abs", x1 - x0) - _TINY > 0).where(x1 - x0, 1)
        first, last = (y0 + (y1 - y0) * ((each - x0) / run) for each in (start, end))
        low, high = first.at_most(last), first.at_least(last)
        bottom, top = low.clip(0 - rise, rise), high.clip(0 - rise, rise)
        beyond = (high - low.at_least(rise)).at_least(0) - (high.at_most(0 - rise) - low).at_least(0)
        mean = (beyond * rise + (top - bottom + _TINY) * (top + bottom) / 2) / (high - low + _TINY)
        areas.append((end - start) * mean)
    return op("Abs", areas[0] + areas[1] + areas[2] + areas[3])


def survivors(clash: Tensor, count: int) -> Tensor:
    """Return which boxes greedy NMS keeps, from their `clashes`.

    A box stays if no box that stays suppresses it, and each pass of that rule settles one more link of a chain.
    It starts from a guess that is right for a simple chain of any length: each box does what its best rival does not.
    """
    op, ranks = clash.op, clash.op.count(count).unsqueeze(0)
    rival = count - (clash * (count - ranks).cast(FLOAT).unsqueeze(0)).reduce("Max", 2).cast(INT32)
    # An entry leads to a box further up its chain: into the other half of the table, if by an odd number of links.
    first = rival.equals(count)
    leads = op.join([first.where(ranks, rival + count), first.where(ranks + count, rival)])
    for step in range((count - 1).bit_length()):
        if step and not step % _FUSED_JUMPS:  # this reduction changes nothing, but ends a kernel
            leads = (leads.unsqueeze(2) - [0, 1]).reduce("Max", 2)
        leads = leads.take(leads)
    kept = (leads.slice(0, count) < count).cast(FLOAT)
    for _ in range(PASSES):
        kept = 1 - (clash * kept.unsqueeze(1)).reduce("Max", 2)
    return kept > 0.5


def confident(scores: Tensor, confidence: float) -> Tensor:
    return (scores - confidence >= 0) & (scores > 0)
