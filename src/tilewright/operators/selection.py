"""Operators whose data decides how many elements they return."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import bind_size, compute, constant, reduce_axis, scatter
from tilewright.ir.dtypes import BOOL, INDEX, INT64
from tilewright.ir.expr import Expr, Size, as_size, index, variable
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.interpret import constant_value
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast
from tilewright.operators.gathering import gather
from tilewright.operators.sizes import normalize_axis, require_rank
from tilewright.operators.sorting import lexical_order, sort_keys, top_k
from tilewright.operators.views import flatten_at, move_axis, reshape


def true_offsets(x: Tensor) -> Tensor:
    """The row-major offsets of the elements that are not zero."""
    if (known := constant_value(x)) is not None:
        return constant(np.flatnonzero(known != 0), INT64)
    length, flat = _count_true(x), reshape(x, [x.size])
    r = RoutineBuilder()
    offsets, count = r.result([length], INT64), r.variable(0)
    # A mask that is computed twice may round two ways, so the count is not trusted to keep the writes in range.
    with r.loop(length) as n:
        offsets[n] = 0
    with r.loop(x.size) as n, r.when(scalar.cast(flat[n], BOOL) & (count.value < length)):
        offsets[count.value] = n
        count.set(count.value + 1)
    return r.finish()[0]


def _count_true(x: Tensor) -> Size:
    if x.contents is not None:
        return as_size(sum(scalar.cast(scalar.cast(e, BOOL), INDEX) for e in x.contents))
    # With fixed names for the axes, all that one mask selects shares one size.
    axes = [variable(f"m{axis}", size) for axis, size in enumerate(x.shape)]
    return bind_size(builder.total(scalar.cast(scalar.cast(x[axes], BOOL), INT64), axes))


def nonzero(x: Tensor) -> Tensor:
    """A row for each axis, with the coordinates of the elements that are not zero."""
    offsets = true_offsets(x)

    def element(axis: Expr, n: Expr) -> Expr:
        return scalar.choose(axis, unflatten(scalar.cast(offsets[n], INDEX), x.shape or (1,)))

    return compute([x.rank, offsets.size], element)


def compress(x: Tensor, mask: Tensor, axis: int) -> Tensor:
    """The slices along an axis for which the mask holds. A short mask leaves out the rest."""
    require_rank(mask, "the condition", 1, 1)
    return gather(x, true_offsets(mask), axis)


class Unique(NamedTuple):
    values: Tensor
    first_positions: Tensor
    inverse: Tensor  # for each slice of the data, its position in `values`
    counts: Tensor


def unique(x: Tensor, axis: int, ascending: bool) -> Unique:
    """The distinct slices along an axis, ascending or else in order of appearance. NaN equals NaN."""
    axis = normalize_axis(axis, x.rank)
    keys = flatten_at(move_axis(sort_keys(x), axis, 0), 1)
    firsts, inverse, counts = _runs(keys, lexical_order(keys))
    if not ascending:
        firsts, appearance = top_k(firsts, firsts.size, 0, largest=False)
        counts, inverse = gather(counts, appearance, 0), gather(_inverted(appearance), inverse, 0)
    return Unique(gather(x, firsts, axis), firsts, inverse, counts)


def unique_runs(x: Tensor, axis: int) -> Unique:
    """One slice for each run of equal neighbours along an axis."""
    keys = flatten_at(move_axis(sort_keys(x), axis, 0), 1)
    firsts, inverse, counts = _runs(keys, compute(keys.shape[:1], lambda n: n))
    return Unique(gather(x, firsts, axis), firsts, inverse, counts)


def _runs(keys: Tensor, order: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal rows in some order: the first row of each, the run of each row, and their lengths."""
    opens_run = _differs_from_previous(keys, order)
    starts = true_offsets(opens_run)
    total = scalar.cast(index(order.size), INT64)
    counts = compute(starts.shape, lambda n: scalar.where(n + 1 < starts.size, starts[n + 1], total) - starts[n])
    runs, ranks = cumulative(SUM, cast(opens_run, INT64), 0), _inverted(order)
    return gather(order, starts, 0), compute(order.shape, lambda n: runs[ranks[n]] - 1), counts


def _differs_from_previous(keys: Tensor, order: Tensor) -> Tensor:
    column = reduce_axis(keys.shape[1])

    def element(n: Expr) -> Expr:
        differs = scalar.ne(keys[order[n], column], keys[order[scalar.maximum(n - 1, 0)], column])
        return scalar.eq(n, 0) | builder.reduce(MAXIMUM, differs, [column])

    return compute(order.shape, element)


def _inverted(permutation: Tensor) -> Tensor:
    blank = full(permutation.shape, scalar.const(0, INT64))
    return scatter(blank, permutation.shape, lambda n: ([permutation[n]], scalar.cast(n, INT64), True))
