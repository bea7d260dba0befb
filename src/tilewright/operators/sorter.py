"""A merge sort for routines to use."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.dtypes import INDEX, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.routine import RoutineBuilder


class Sorter:
    """A list of positions with their keys, inside a routine."""

    def __init__(self, r: RoutineBuilder, capacity: Size, key_type: DType) -> None:
        self._r = r
        self._keys = r.scratch([2, capacity], key_type)  # each pass of the sort moves the list to the other side
        self._positions = r.scratch([2, capacity], INDEX)
        self._side = r.variable(0)
        self.length = r.variable(0)

    def key(self, n: Size) -> Expr:
        return self._keys[self._side.value, n]

    def position(self, n: Size) -> Expr:
        return self._positions[self._side.value, n]

    def set_key(self, n: Size, key: Expr) -> None:
        self._keys[self._side.value, n] = key

    def append(self, key: Expr, position: Expr) -> None:
        self.set_key(self.length.value, key)
        self._positions[self._side.value, self.length.value] = position
        self.length.set(self.length.value + 1)

    def sort(self) -> None:
        """A bottom-up merge sort by rising key."""
        r, length = self._r, self.length.value
        width = r.variable(1)
        with r.repeat_while(width.value < length):
            start = r.variable(0)
            with r.repeat_while(start.value < length):
                middle = r.let(scalar.minimum(start.value + width.value, length))
                end = r.let(scalar.minimum(middle + width.value, length))
                self._merge(start.value, middle, end)
                start.set(end)
            self._side.set(1 - self._side.value)
            width.set(2 * width.value)

    def _merge(self, start: Expr, middle: Expr, end: Expr) -> None:
        r, other = self._r, 1 - self._side.value
        left, right = r.variable(start), r.variable(middle)
        with r.loop(end - start) as n:
            # Reading at a clamped position, and not under a condition, leaves the loop without branches.
            in_order = self.key(scalar.minimum(left.value, end - 1)) <= self.key(scalar.minimum(right.value, end - 1))
            from_left = r.let((left.value < middle) & (in_order | (right.value >= end)))
            source = r.let(scalar.where(from_left, left.value, right.value))
            self._keys[other, start + n] = self.key(source)
            self._positions[other, start + n] = self.position(source)
            left.set(left.value + scalar.cast(from_left, INDEX))
            right.set(right.value + scalar.cast(~from_left, INDEX))
