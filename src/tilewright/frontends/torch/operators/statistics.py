"""Order statistics, and the distinct elements of a tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from tilewright.frontends.torch.call import TorchCall, handles, number, size_of, with_axis
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM
from tilewright.operators import selection, views
from tilewright.operators.creation import full
from tilewright.operators.cumulative import cumulative
from tilewright.operators.gathering import gather
from tilewright.operators.quickselect import position_of_rank
from tilewright.operators.reduction import arg_extremum, reduce
from tilewright.operators.sizes import normalize_axis
from tilewright.operators.sorting import rising_key, top_k


def _is_nan(v: Expr) -> Expr:
    return scalar.is_nan(v) if v.dtype.is_float else number(False)


def _statistic(x: Tensor, dim: int, keep: bool, find: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """One element of each row, and its position. `find` takes the rows, and gives a position in each."""
    rows = views.move_axis(with_axis(x), dim, -1)
    require(scalar.lt(0, rows.shape[-1]), "an empty axis has no order statistics")
    positions = find(rows)
    return [views.unsqueeze(y, [dim]) if keep and x.rank else y for y in (_picked(rows, positions), positions)]


def _by_rank(rank_in: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    """Finds a position in each row. `rank_in` takes the sorted rows, and chooses a place in each."""
    ordered, positions = top_k(rows, rows.shape[-1], -1, largest=False)
    return _picked(positions, rank_in(ordered))


def _picked(rows: Tensor, positions: Tensor) -> Tensor:
    return compute(positions.shape, lambda *i: rows[[*i, scalar.cast(positions[i], INDEX)]])


@handles("kthvalue")
def kth_value(call: TorchCall, x: Tensor, k: Size, dim: int, keep: bool) -> list[Tensor]:
    rank, length = size_of(k) - 1, with_axis(x).shape[dim]
    require(scalar.within(rank, length), "k must be from 1 to {}, but is {}", length, rank + 1)
    return _statistic(x, dim, keep, lambda rows: position_of_rank(rows, rank))


@handles("median.dim", "nanmedian.dim")
def median(call: TorchCall, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """The lower of two middle elements. `median` gives the first NaN if there is one, and those are sorted last."""

    def middle(ordered: Tensor) -> Tensor:
        length = number(ordered.shape[-1], INT64)
        numbers = reduce(SUM, ordered, [-1], of=lambda v: scalar.cast(~_is_nan(v), INT64))

        def rank(*i: Expr) -> Expr:
            of_numbers = scalar.maximum(numbers[i] - 1, 0) >> 1
            return scalar.where(numbers[i] < length, numbers[i], of_numbers) if call.name == "median" else of_numbers

        return compute(numbers.shape, rank)

    return _statistic(x, dim, keep, functools.partial(_by_rank, middle))


@handles("median", "nanmedian")
def median_of_all(call: TorchCall, x: Tensor) -> Tensor:
    if x.size == 0 and x.dtype.is_float:
        return full((), number(math.nan, x.dtype))
    return median(call, views.reshape(x, [x.size]), 0, keep=False)[0]


@handles("mode")
def mode(call: TorchCall, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    """The lowest of the commonest values, where it last occurs."""

    def end_of_longest_run(ordered: Tensor) -> Tensor:
        def start_if_new(*i: Expr) -> Expr:
            previous = ordered[[*i[:-1], scalar.maximum(i[-1] - 1, 0)]]
            return scalar.where(scalar.ne(ordered[i], previous), scalar.cast(i[-1], INT64), 0)

        starts = cumulative(MAXIMUM, compute(ordered.shape, start_if_new), -1)
        return arg_extremum(MAXIMUM, compute(ordered.shape, lambda *i: scalar.cast(i[-1], INT64) - starts[i]), -1)

    return _statistic(x, dim, keep, functools.partial(_by_rank, end_of_longest_run))


@handles("cummax", "cummin")
def running_extremum(call: TorchCall, x: Tensor, dim: int) -> list[Tensor]:
    """Of equal elements, the position is that of the last."""
    data = with_axis(x)
    axis = normalize_axis(dim, data.rank)
    values = cumulative(MAXIMUM if call.name == "cummax" else MINIMUM, data, axis)

    def position_if_extreme(*i: Expr) -> Expr:
        return scalar.where(scalar.eq(data[i], values[i]) | _is_nan(data[i]), scalar.cast(i[axis], INT64), 0)

    positions = cumulative(MAXIMUM, compute(data.shape, position_if_extreme), axis)
    return [views.reshape(y, x.shape) for y in (values, positions)]


@handles("_unique2")
def unique(call: TorchCall, x: Tensor, *options: bool) -> Sequence[Tensor]:
    return _distinct(call, x, None, is_consecutive=False)


@handles("unique_dim")
def unique_slices(call: TorchCall, x: Tensor, dim: int, *options: bool) -> Sequence[Tensor]:
    return _distinct(call, x, dim, is_consecutive=False)


@handles("unique_consecutive")
def unique_consecutive(call: TorchCall, x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Sequence[Tensor]:
    return _distinct(call, x, dim, is_consecutive=True)


def _distinct(call: TorchCall, x: Tensor, dim: int | None, *, is_consecutive: bool) -> Sequence[Tensor]:
    """The values, the place of each element among them, and their counts."""
    data = views.reshape(x, [x.size]) if dim is None else x
    axis = normalize_axis(dim or 0, data.rank)

    def key(*i: Expr) -> Expr:
        """No NaN equals another, so each gets a key of its own, above that of infinity."""
        plain = scalar.cast(rising_key(data[i]), INT64)
        if not x.dtype.is_float:
            return plain
        highest = scalar.cast(rising_key(scalar.const(math.inf, x.dtype.working)), INT64)
        return scalar.where(scalar.is_nan(data[i]), highest + scalar.cast(i[axis] + 1, INT64), plain)

    keys = compute(data.shape, key)
    found = selection.unique_runs(keys, axis) if is_consecutive else selection.unique(keys, axis, ascending=True)
    inverse = views.reshape(found.inverse, x.shape) if dim is None else found.inverse
    results = (gather(data, found.first_positions, axis), inverse, found.counts)
    # A result that was not asked for is empty.
    return [
        full([0], number(0, y.dtype)) if _is_empty_vector(example.shape) else y
        for y, example in zip(results, call.node.meta["val"], strict=True)
    ]


def _is_empty_vector(shape: Sequence[object]) -> bool:
    return len(shape) == 1 and isinstance(shape[0], int) and shape[0] == 0
