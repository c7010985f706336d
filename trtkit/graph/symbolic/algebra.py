"""Integer arithmetic on sizes that are known only by their bounds.

A size is a polynomial over symbols. A result that is no polynomial, such as a quotient or a minimum, becomes a symbol
of its own. Equal expressions are therefore equal at every size, and unequal ones prove nothing.
"""

import math
from collections.abc import Hashable, Iterable
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any
"""An int, or a sympy expression that has symbols. A truth value is 0 or 1."""
Bounds = tuple[float, float]


class ShapeError(Exception):
    """A node cannot run on operands of these shapes."""


def tidy(size: Size) -> Size:
    """Return the one form in which equal polynomials compare equal."""
    if isinstance(size, int):
        return size
    size = sympy.expand(size)
    return int(size) if size.is_Integer else size


def is_whole(size: Size) -> bool:
    """Return whether an entry is certain to be a whole number. One of a float tensor need not be."""
    return isinstance(size, int) or (isinstance(size, sympy.Expr) and bool(size.is_integer))


def product(sizes: Iterable[Size]) -> Size:
    return tidy(math.prod(sizes))


@lru_cache(4096)
def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    """Return the quotient if the division never leaves a remainder."""
    if divisor == 0:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    numerator, denominator = sympy.fraction(sympy.cancel(dividend / divisor))
    whole = denominator == 1 and all(each.is_Integer for each in numerator.as_coefficients_dict().values())
    return tidy(numerator) if whole else None


class Algebra:
    """Makes symbols, and keeps their bounds."""

    def __init__(self) -> None:
        self._bounds: dict[Size, Bounds] = {}
        self._symbols: dict[Hashable, Size] = {}
        self._broadcast: dict[Size, frozenset[Size]] = {}
        self._capped: dict[Size, Size] = {}  # the size behind each minimum of a size and a number over 1
        self._sources: dict[Size, set[Size]] = {}

    def symbol(self, low: float = 0, high: float = math.inf, key: Hashable = None) -> Size:
        """Return a number within these bounds. One `key` always gives the same, and no key a new one."""
        if low == high:
            return int(low)
        if key is None or key not in self._symbols:
            self._symbols[key] = self.variable(low, high, key)
        return self._symbols[key]

    def variable(self, low: float, high: float, computed_from: Hashable = None, whole: bool = True) -> Size:
        """Return a new symbol, even if its bounds leave it one value."""
        made = sympy.Symbol(f"s{len(self._bounds)}", integer=whole or None)
        self._bounds[made], self._sources[made] = (low, high), {made, *self.sources(computed_from)}
        return made

    def sources(self, sizes: object) -> set[Size]:
        """Return the symbols in a size or in nested collections of sizes, with those that they were computed from."""
        if isinstance(sizes, tuple | list | frozenset):
            return set().union(*map(self.sources, sizes))
        return set().union(*(self._sources[each] for each in getattr(sizes, "free_symbols", ())))

    def bounds(self, size: Size) -> Bounds:
        if isinstance(size, int) or size.is_Integer:
            return int(size), int(size)
        if size.is_Symbol:
            return self._bounds[size]
        parts = [self.bounds(each) for each in ([size.base] * size.exp if size.is_Pow else size.args)]
        if size.is_Add:
            return sum(low for low, _ in parts), sum(high for _, high in parts)
        ends: Bounds = 1, 1
        for part in parts:
            corners = [a * b if a and b else 0 for a in ends for b in part]
            ends = min(corners), max(corners)
        return ends

    def at_most(self, a: Size, b: Size) -> bool:
        """Return whether `a` is certain not to exceed `b`."""
        return self.bounds(tidy(b - a))[0] >= 0

    def less(self, a: Size, b: Size) -> Size:
        low, high = self.bounds(difference := tidy(a - b))
        return self.symbol(high < 0, low < 0, ("less", difference))

    def equal(self, a: Size, b: Size) -> Size:
        low, high = self.bounds(difference := tidy(a - b))
        return self.symbol(low == high == 0, low <= 0 <= high, ("equal", difference))

    def minimum(self, a: Size, b: Size) -> Size:
        low, high = self.bounds(tidy(a - b))
        if high <= 0 or low >= 0:
            return a if high <= 0 else b
        least, most = map(min, self.bounds(a), self.bounds(b))
        result = self.symbol(least, most, ("minimum", frozenset((a, b))))
        for size, cap in ((a, b), (b, a)):
            if isinstance(cap, int) and cap > 1:
                self._capped[result] = size
        return result

    def maximum(self, a: Size, b: Size) -> Size:
        return tidy(-self.minimum(tidy(-a), tidy(-b)))

    def where(self, condition: Size, a: Size, b: Size) -> Size:
        if isinstance(condition, int) or a == b:
            return b if condition == 0 else a
        return self._either((a, b), ("where", condition, a, b))

    def floor_divide(self, a: Size, b: Size) -> Size:
        if (quotient := exact_quotient(a, b)) is not None:
            return quotient
        (low, high), (least, most) = self.bounds(a), self.bounds(b)
        if least <= 0:
            return self.symbol(-math.inf, math.inf, ("floor", a, b))
        corners = [end if math.isinf(end) else end // by for end in (low, high) for by in (least, most)]
        return self.symbol(min(corners), max(corners), ("floor", a, b))

    def divide(self, a: Size, b: Size) -> Size:
        """Divide as ONNX divides integers, towards zero."""
        if isinstance(a, int) and isinstance(b, int) and b:
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        if self.bounds(a)[0] >= 0 or exact_quotient(a, b) is not None:
            return self.floor_divide(a, b)
        return self.symbol(-math.inf, math.inf, ("truncated", a, b))

    def remainder(self, a: Size, b: Size) -> Size:
        """Return the remainder that has the divisor's sign."""
        if isinstance(quotient := self.floor_divide(a, b), int) or exact_quotient(a, b) is not None:
            return tidy(a - quotient * b)
        least, most = self.bounds(b)
        low, high = (0, most - 1) if least > 0 else (-math.inf, math.inf)
        return self.symbol(low, high, ("remainder", a, b))

    def broadcast(self, sizes: Iterable[Size]) -> Size:
        """Return the size that these broadcast to, wherever they can be broadcast at all."""
        members = frozenset(each for size in sizes if size != 1 for each in self._broadcast.get(size, [size]))
        # A table of positions that is cut to a sequence's length broadcasts with it only where it is long enough.
        members = frozenset(each for each in members if isinstance(each, int) or self._capped.get(each) not in members)
        if len(numbers := sorted(each for each in members if isinstance(each, int))) > 1:
            raise ShapeError(f"it cannot broadcast the sizes {numbers[0]} and {numbers[1]}")
        if numbers or len(members) <= 1:
            return next(iter(numbers or members), 1)
        if never_one := [each for each in members if self.at_most(2, each)]:
            return min(never_one, key=str)
        result = self._either(members, ("broadcast", members))
        self._broadcast[result] = members
        return result

    def _either(self, sizes: Iterable[Size], key: Hashable) -> Size:
        lows, highs = zip(*map(self.bounds, sizes), strict=True)
        return self.symbol(min(lows), max(highs), key)
