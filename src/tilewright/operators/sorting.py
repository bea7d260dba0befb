"""Stable sorting. NaN is above every number, and the two zeros are equal."""

from __future__ import annotations

import numpy as np

from tilewright.ir import control, scalar
from tilewright.ir.builder import compute, emit, host_call, reduce_axis, require, total
from tilewright.ir.definitions import Sort
from tilewright.ir.dtypes import INDEX, INT32, INT64, STRING, UINT64
from tilewright.ir.expr import TRUE, ZERO, Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import normalize_axis, replaced
from tilewright.operators.views import flatten_at, move_axis, reshape
from tilewright.runtime.text_functions import alphabetical_ranks


def sort_keys(x: Tensor, descending: bool = False) -> Tensor:
    """Signed integers that rise in the order wanted, so that one plain comparison serves every type."""
    if x.dtype is STRING:
        (x,) = host_call(alphabetical_ranks, [x], [(x.shape, INT64)])
    return elementwise(lambda v: ~rising_key(v) if descending else rising_key(v), x)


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

    def by_column(column: Expr, order: Tensor) -> Tensor:
        moves = _lowest_positions(compute((1, count), lambda _, n: keys[order[n], column]), count)
        return compute((count,), lambda n: order[moves[0, n]])

    def body(iteration: Tensor, carried: list[Tensor]) -> tuple[Expr, list[Tensor], list[Tensor]]:
        """The last column goes first, as each stable sort keeps the order of those before it among its ties."""
        return TRUE, [by_column(width - 1 - scalar.cast(iteration[()], INDEX), carried[0])], []

    unsorted = compute((count,), lambda n: n)
    if width == 1:
        return by_column(ZERO, unsorted)
    (order,), _ = control.loop(width, TRUE, [unsorted], body)
    return order


def search_sorted(edges: Tensor, x: Tensor, *, right: bool) -> Tensor:
    """Counts the edges below each value, and with `right` those equal to it. Rows of edges serve rows of values."""
    k = reduce_axis(edges.shape[-1])

    def element(*i: Expr) -> Expr:
        edge = edges[replaced(i[: edges.rank], edges.rank - 1, k)]
        is_beyond = edge > x[i] if right else edge >= x[i]
        return total(scalar.cast(~is_beyond, INT64), [k])

    return compute(x.shape, element)


def _lowest_positions(keys: Tensor, k: Size) -> Tensor:
    return emit(Sort(keys.type, as_size(k)), [keys]).output


def rising_key(value: Expr) -> Expr:
    if value.dtype is UINT64:
        return scalar.bitcast(value, INT64) ^ INT64.lowest
    if not value.dtype.is_float:
        return scalar.cast(value, INT32 if value.dtype.highest <= INT32.highest else INT64)
    value = scalar.cast(value, value.dtype.working)
    signed = INT32 if value.dtype.bits == 32 else INT64
    magnitude = scalar.bitcast(scalar.absolute(value), signed)
    return scalar.where(scalar.is_nan(value), signed.highest, scalar.where(value < 0, -magnitude, magnitude))


def rising_keys(values: np.ndarray) -> np.ndarray:
    """Returns what `rising_key` gives for stored values, which are signed integers, float32 or float64."""
    if values.dtype.kind != "f":
        return values
    signed = np.dtype(f"i{values.itemsize}")
    magnitudes = np.abs(values).view(signed)
    return np.where(np.isnan(values), np.iinfo(signed).max, np.where(values < 0, -magnitudes, magnitudes))
