"""Reductions along axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, reduce_axis, require
from tilewright.ir.dtypes import INT32, INT64
from tilewright.ir.expr import Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM, CustomReducer, Reducer
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.elementwise import as_real, cast, elementwise
from tilewright.operators.sizes import broadcast_read, normalize_axes, normalize_axis
from tilewright.operators.sorting import rising_key
from tilewright.operators.views import reshape


def reduce_over(
    reducer: Reducer, shape: Sequence[Size], axes: Sequence[int], keep: bool, value: Callable[[list[Expr]], Expr]
) -> Tensor:
    """The `value` at each index of `shape`, combined along some axes. With `keep`, they stay, with size one."""
    over = {axis: reduce_axis(shape[axis]) for axis in sorted(normalize_axes(axes, len(shape)))}

    def element(*i: Expr) -> Expr:
        rest = iter(j for axis, j in enumerate(i) if not (keep and axis in over))
        at = [over[axis] if axis in over else next(rest) for axis in range(len(shape))]
        return builder.reduce(reducer, value(at), list(over.values()))

    return compute([1 if axis in over else n for axis, n in enumerate(shape) if keep or axis not in over], element)


def reduce(
    reducer: Reducer, x: Tensor, axes: Sequence[int], keep: bool = False, of: Callable[[Expr], Expr] = lambda v: v
) -> Tensor:
    """`of(x)` combined along some axes. With `keep`, the axes stay, with size one."""
    return reduce_over(reducer, x.shape, axes, keep, lambda at: of(x[at]))


def mean(x: Tensor, axes: Sequence[int], keep: bool = False, of: Callable[[Expr], Expr] = lambda v: v) -> Tensor:
    wide = INT64 if x.dtype.is_integer and x.dtype.bits < 64 else x.dtype.working
    sums = reduce(SUM, cast(x, wide), axes, keep, of)
    count = scalar.cast(scalar.product(x.shape[axis] for axis in axes), sums.dtype)
    return elementwise(lambda v: scalar.cast(v / count, x.dtype), sums)


def l1_norm(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    return reduce(SUM, x, axes, keep, scalar.absolute)


def sum_of_squares(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    return cast(reduce(SUM, cast(x, x.dtype.working), axes, keep, lambda v: v * v), x.dtype)


def l2_norm(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    return as_real(lambda real: elementwise(norm_from_sum, sum_of_squares(real, axes, keep)), x)


def norm_from_sum(total: Expr, order: float = 2) -> Expr:
    """The root of a sum of powers. Its derivative at zero is zero, where that of a bare root would make a NaN."""
    root = scalar.sqrt(total) if order == 2 else scalar.power(total, 1 / order)
    return scalar.where(scalar.eq(total, 0), 0, root) if order > 0 else root


def p_norm(x: Tensor, order: float, axes: Sequence[int], keep: bool = False) -> Tensor:
    """A norm of any order. That of order zero counts the elements that are not zero."""
    if math.isinf(order):
        return reduce(MAXIMUM if order > 0 else MINIMUM, x, axes, keep, scalar.absolute)
    if order == 0:
        return reduce(SUM, x, axes, keep, lambda v: scalar.cast(scalar.ne(v, 0), v.dtype))
    if order in (1, 2):
        return (l1_norm if order == 1 else l2_norm)(x, axes, keep)
    sums = reduce(SUM, x, axes, keep, lambda v: scalar.power(scalar.absolute(v), order))
    return elementwise(lambda total: norm_from_sum(total, order), sums)


def log_sum(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    return as_real(lambda real: elementwise(scalar.log, reduce(SUM, real, axes, keep)), x)


def log_sum_exp(x: Tensor, axes: Sequence[int], keep: bool = False) -> Tensor:
    def of_real(real: Tensor) -> Tensor:
        # Subtracting an infinite peak would make NaN of an answer that is that infinity.
        peak = elementwise(lambda v: scalar.where(is_finite(v), v, 0), reduce(MAXIMUM, real, axes, keep=True))
        logs = log_sum(elementwise(lambda v, p: scalar.exp(v - p), real, peak), axes, keep)
        return elementwise(scalar.add, logs, reshape(peak, logs.shape))

    return as_real(of_real, x)


def arg_extremum(reducer: Reducer, x: Tensor, axis: int, keep: bool = False, last: bool = False) -> Tensor:
    """Where the minimum or maximum is along an axis: the first of equals, or the last. NaN beats every number."""
    length = x.shape[normalize_axis(axis, x.rank)]
    require(scalar.lt(0, length), f"an empty axis has no {reducer.name.lower()}")
    return _position_of(reducer, x, [axis], keep, last)


def hardmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    """One at the first maximum along the axes, and zero elsewhere."""
    winner = _position_of(MAXIMUM, x, axes, keep=True, last=False)
    return compute(
        x.shape, lambda *i: scalar.cast(scalar.eq(broadcast_read(winner, i), _position(x, axes, i)), x.dtype)
    )


def _position_of(reducer: Reducer, x: Tensor, axes: Sequence[int], keep: bool, last: bool) -> Tensor:
    count = index(scalar.product(x.shape[axis] for axis in axes))
    position_type = INT32 if count.hi <= INT32.highest else INT64

    def candidate(at: list[Expr]) -> Expr:
        key = rising_key(x[at])
        key = key if reducer is MAXIMUM else scalar.where(scalar.is_nan(x[at]), key, ~key)
        return scalar.packed([key, scalar.cast(_position(x, axes, at), position_type)])

    def better(a: Expr, b: Expr) -> Expr:
        (a_key, a_position), (b_key, b_position) = scalar.fields(a), scalar.fields(b)
        a_wins = (b_key < a_key) | (
            scalar.eq(a_key, b_key) & (b_position < a_position if last else a_position < b_position)
        )
        return scalar.packed([scalar.maximum(a_key, b_key), scalar.where(a_wins, a_position, b_position)])

    key_type = rising_key(scalar.const(0, x.dtype)).dtype
    loser = scalar.packed([MAXIMUM.identity(key_type), (MAXIMUM if last else MINIMUM).identity(position_type)])
    best = reduce_over(CustomReducer.of("best", loser, better), x.shape, axes, keep, candidate)
    return elementwise(lambda pair: scalar.cast(scalar.field(pair, 1), INT64), best)


def _position(x: Tensor, axes: Sequence[int], at: Sequence[Expr]) -> Expr:
    return scalar.cast(flatten([at[axis] for axis in axes], [x.shape[axis] for axis in axes]), INT64)
