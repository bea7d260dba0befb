"""Running sums and the like."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir import scalar
from tilewright.ir.builder import scan
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM, Reducer
from tilewright.operators.sizes import normalize_axis
from tilewright.operators.views import reshape

MAX_PLAIN_STEPS = 1024  # of a running sum in float32; a longer one is kept in float64

Combine = Callable[[Expr, Expr], Expr]  # from the state and an element, to the next state


def cumulative(reducer: Reducer, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Each prefix along an axis, combined. An exclusive one omits its last element."""
    may_drift = (
        x.dtype.is_float and reducer is SUM and index(x.shape[normalize_axis(axis, x.rank)]).hi > MAX_PLAIN_STEPS
    )
    wide = FLOAT64 if may_drift else x.dtype.working
    combine = _EXTREMA.get(reducer, reducer.combine) if x.dtype.is_float else reducer.combine
    return _along(x, axis, combine, reducer.identity(wide), exclusive, reverse)


def log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    # Late terms move a logarithm very little, so a float32 would drop most of their digits.
    return _along(x, axis, _log_add_exp, scalar.const(-math.inf, FLOAT64), exclusive=False, reverse=False)


def _along(x: Tensor, axis: int, combine: Combine, initial: Expr, exclusive: bool, reverse: bool) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    data = reshape(x, [scalar.product(x.shape[:axis]), x.shape[axis], scalar.product(x.shape[axis + 1 :])])
    delay = 0 if not exclusive else -1 if reverse else 1

    def step(state: Expr, row: Expr, position: Expr, lane: Expr) -> Expr:
        element = scalar.cast(data[row, position - delay, lane], initial.dtype)
        return combine(state, scalar.where(scalar.within(position - delay, data.shape[1]), element, initial))

    return reshape(scan(data.shape, 1, initial, step, x.dtype, reverse=reverse), x.shape)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = scalar.where(scalar.eq(a, b), 0, -scalar.absolute(a - b))  # equal infinities have no difference
    return scalar.maximum(a, b) + scalar.unary("log1p", scalar.exp(gap))


# As choices, so that the whole gradient goes to the last of equal elements, as in PyTorch.
_EXTREMA: dict[Reducer, Combine] = {
    MINIMUM: lambda least, x: scalar.where((x <= least) | scalar.is_nan(x), x, least),
    MAXIMUM: lambda most, x: scalar.where((x >= most) | scalar.is_nan(x), x, most),
}
