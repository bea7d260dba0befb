"""Finds the element of a given rank in each row without sorting it, by Hoare's selection.

The pivot is the median of a range's first, middle and last keys. Among equal elements, this picks the one that
PyTorch's `kthvalue` does on a CPU.
"""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.sorting import sort_keys


def position_of_rank(rows: Tensor, rank: Size) -> Tensor:
    """Where the element that sorting the last axis would put at `rank` is now. The rank must be within the axis."""
    keys, batch, length = sort_keys(rows), rows.shape[:-1], rows.shape[-1]
    r = RoutineBuilder()
    found = r.result(batch, INT64)
    with r.loop(scalar.product(batch), parallel=True) as number:
        at = unflatten(number, batch)
        row = _Row(r, keys, at)
        first, last = r.variable(0), r.variable(length - 1)
        with r.repeat_while(last.value - first.value > 1):
            settled, upper_start = row.partition(first.value, last.value)
            with r.when(settled <= rank):
                first.set(upper_start)
            with r.when(settled >= rank):
                last.set(settled - 1)
        with r.when(first.value < last.value):
            row.order(first.value, last.value)
        found[at] = row.positions[rank]
    return r.finish()[0]


class _Row:
    """A copy of one row's keys, each with the position that it came from."""

    def __init__(self, r: RoutineBuilder, keys: Tensor, at: Sequence[Expr]) -> None:
        length = keys.shape[-1]
        self._r = r
        self.keys, self.positions = r.scratch([length], keys.dtype), r.scratch([length], INDEX)
        with r.loop(length) as n:
            self.keys[n], self.positions[n] = keys[[*at, n]], n

    def swap(self, a: Expr, b: Expr) -> None:
        for array in (self.keys, self.positions):
            self._r.swap(array[a], array[b])

    def order(self, a: Expr, b: Expr) -> None:
        with self._r.when(self.keys[a] > self.keys[b]):
            self.swap(a, b)

    def partition(self, first: Expr, last: Expr) -> tuple[Expr, Expr]:
        """Splits three keys or more about a pivot. Returns the pivot's final place, and where the upper part starts."""
        r, second = self._r, first + 1
        # The median goes first, and the other two then stop the scans at the ends of the range.
        self.swap(first + (last - first) // 2, second)
        self.order(second, last)
        self.order(first, last)
        self.order(second, first)
        pivot, up, down = r.let(self.keys[first]), r.variable(second), r.variable(last)
        with r.repeat_while(up.value <= down.value):
            up.set(up.value + 1)
            with r.repeat_while(self.keys[up.value] < pivot):
                up.set(up.value + 1)
            down.set(down.value - 1)
            with r.repeat_while(self.keys[down.value] > pivot):
                down.set(down.value - 1)
            with r.when(up.value < down.value):
                self.swap(up.value, down.value)
        self.swap(first, down.value)
        return down.value, up.value
