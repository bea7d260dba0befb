"""Stable sorting. NaN is above every number, and the two zeros are equal."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import compute, host_call, reduce, reduce_axis, require
from tilewright.ir.dtypes import INDEX, INT32, INT64, STRING, UINT64, DType
from tilewright.ir.expr import Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MINIMUM
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import normalize_axis, replaced
from tilewright.operators.views import flatten_at, move_axis, reshape
from tilewright.runtime.text_functions import alphabetical_ranks

SPARE_CANDIDATES = 16  # so that a tiny k does not sort after every find
BLOCK_LENGTH = 16  # keys that a search for the lowest can pass over at once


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


def sort_keys(x: Tensor, descending: bool = False) -> Tensor:
    """Signed integers that rise in the order wanted, so that one plain comparison serves every type."""
    if x.dtype is STRING:
        (x,) = host_call(alphabetical_ranks, [x], [(x.shape, INT64)])
    return elementwise(lambda v: ~_key(v) if descending else _key(v), x)


def top_k(x: Tensor, k: Size, axis: int, largest: bool) -> tuple[Tensor, Tensor]:
    """The `k` largest or smallest elements along an axis, in order, and their positions."""
    axis = normalize_axis(axis, x.rank)
    require(scalar.le(k, x.shape[axis]), "cannot take the top {} of {} elements", k, x.shape[axis])
    keys = move_axis(sort_keys(x, largest), axis, -1)
    found = _lowest_positions(flatten_at(keys, -1), k)
    positions = move_axis(reshape(found, [*keys.shape[:-1], k]), -1, axis)
    return compute(positions.shape, lambda *i: x[replaced(i, axis, positions[i])]), positions


def lexical_order(keys: Tensor) -> Tensor:
    """The positions of the rows of a matrix of keys, in rising order."""
    count, width = keys.shape
    r = RoutineBuilder()
    order = r.result([count], INT64)
    rows = Sorter(r, count, keys.dtype)
    with r.loop(count) as n:
        rows.append(scalar.const(0, keys.dtype), n)
    with r.loop(width) as column:  # last column first: each stable sort keeps the order of those before among its ties
        with r.loop(count) as n:
            rows.set_key(n, keys[rows.position(n), width - 1 - column])
        rows.sort()
    with r.loop(count) as n:
        order[n] = rows.position(n)
    return r.finish()[0]


def _lowest_positions(keys: Tensor, k: Size) -> Tensor:
    """Collects what beats the k-th best so far; whenever the list is full, sorts it and keeps the best k.

    That takes n log k steps at worst, and just one sort if k is large. If k is small, the least key of each block,
    which vectors find, shows that most blocks hold nothing to collect.
    """
    rows, length = keys.shape
    capacity = scalar.minimum(index(length), 2 * k + SPARE_CANDIDATES)
    least = _block_minima(keys)
    r = RoutineBuilder()
    positions = r.result([rows, k], INT64)
    with r.loop(rows, parallel=True) as row:
        best = Sorter(r, capacity, keys.dtype)
        cursor, bar = r.variable(0), r.variable(scalar.const(0, keys.dtype))
        with r.repeat_while(cursor.value < length):
            with r.repeat_while((cursor.value < length) & (best.length.value < capacity)):
                is_first_pass, block = cursor.value < capacity, cursor.value // BLOCK_LENGTH
                is_promising = r.let(is_first_pass | (least[row, block] < bar.value))
                with r.when(is_promising & (is_first_pass | (keys[row, cursor.value] < bar.value))):
                    best.append(keys[row, cursor.value], cursor.value)
                cursor.set(scalar.where(is_promising, cursor.value + 1, (block + 1) * BLOCK_LENGTH))
            best.sort()
            best.length.set(k)
            bar.set(best.key(scalar.maximum(index(k) - 1, 0)))
        with r.loop(k) as n:
            positions[row, n] = best.position(n)
    return r.finish()[0]


def _block_minima(keys: Tensor) -> Tensor:
    rows, length = keys.shape
    step = reduce_axis(BLOCK_LENGTH)

    def least(row: Expr, block: Expr) -> Expr:
        at = block * BLOCK_LENGTH + step
        return reduce(MINIMUM, scalar.where(at < length, keys[row, at], keys.dtype.highest), [step])

    return compute((rows, as_size(scalar.ceildiv(length, BLOCK_LENGTH))), least)


def _key(value: Expr) -> Expr:
    if value.dtype is UINT64:
        return scalar.bitcast(value, INT64) ^ INT64.lowest
    if not value.dtype.is_float:
        return scalar.cast(value, INT32 if value.dtype.highest <= INT32.highest else INT64)
    value = scalar.cast(value, value.dtype.working)
    signed = INT32 if value.dtype.bits == 32 else INT64
    magnitude = scalar.bitcast(scalar.absolute(value), signed)
    return scalar.where(scalar.is_nan(value), signed.highest, scalar.where(value < 0, -magnitude, magnitude))
