"""Sizes as integers or as polynomials of bounded symbols."""

import math
from collections.abc import Hashable, Iterable
from typing import Any

import sympy

Size = Any
"""A number, or a sympy expression in expanded form."""

BATCH = sympy.Symbol("batch", integer=True)


def is_symbolic(size: Size) -> bool:
    return isinstance(size, sympy.Expr)


def has_batch(sizes: Iterable[Size]) -> bool:
    return any(is_symbolic(size) and size.has(BATCH) for size in sizes)


def tidy(size: Size) -> Size:
    """The form in which equal sizes compare equal."""
    if not is_symbolic(size):
        return size
    size = size.expand() if size.has(sympy.Add) else size
    return int(size) if size.is_Integer else size


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


def quotient(size: Size, divisor: Size) -> Size | None:
    """The quotient, if it is a whole number whatever the symbols stand for."""
    if divisor == 0:
        return None
    ratio = sympy.sympify(size) / divisor
    if not ratio.is_integer and ratio.has(sympy.Add):
        ratio = sympy.cancel(ratio)
    return tidy(ratio) if ratio.is_integer else None


class Symbols:
    """The symbols of one graph, each with the least and the most that it can be."""

    def __init__(self, least_batch: int, most_batch: int) -> None:
        self._bounds: dict[Size, tuple[float, float]] = {BATCH: (least_batch, most_batch)}
        self._by_key: dict[Hashable, Size] = {}

    def new(self, low: float = 0, high: float = math.inf, key: Hashable = None, whole: bool = True) -> Size:
        """A number that does not depend on the batch. The same `key` gives the same symbol."""
        if low == high:
            return int(low)
        if key is None or key not in self._by_key:
            self._by_key[key] = symbol = sympy.Symbol(f"s{len(self._bounds)}", integer=whole or None)
            self._bounds[symbol] = (low, high)
        return self._by_key[key]

    def bounds(self, size: Size) -> tuple[float, float]:
        """The least and the most that a size can be, by interval arithmetic."""
        if not is_symbolic(size):
            return size, size
        if size.is_Integer:
            return int(size), int(size)
        if size.is_Add:
            lows, highs = zip(*map(self.bounds, size.args), strict=True)
            return sum(lows), sum(highs)
        if size.is_Mul:
            first, rest = map(self.bounds, size.as_two_terms())
            corners = [a * b if a and b else 0 for a in first for b in rest]
            return min(corners), max(corners)
        return self._bounds.get(size, (-math.inf, math.inf))

    def at_most(self, size: Size, limit: Size) -> bool:
        """Whether a size is certain not to exceed the limit."""
        return self.bounds(tidy(limit - size))[0] >= 0

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        """The size that these broadcast to. The caller sees to it that different ones are free of the batch."""
        distinct = [size for size in dict.fromkeys(sizes) if size != 1]
        if len(distinct) < 2:
            return distinct[0] if distinct else 1
        certain = [size for size in distinct if self.at_most(2, size)]
        return min(certain, key=is_symbolic) if certain else self.new(key=frozenset(distinct))
