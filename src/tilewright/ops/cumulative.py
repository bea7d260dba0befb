"""Running sums and the like."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.routine import RoutineBuilder
from tilewright.ops.sizes import normalize_axis
from tilewright.ops.views import reshape


def cumulative(combiner: str, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Each prefix along an axis combined by "add", "mul", "min" or "max". An exclusive one omits its last element."""
    return _scan(x, axis, scalar.BINARY[combiner], scalar.identity(combiner, x.dtype.working), exclusive, reverse)


def log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    def log_add_exp(a: Expr, b: Expr) -> Expr:
        gap = scalar.where(scalar.eq(a, b), 0, -scalar.absolute(a - b))  # equal infinities have no difference
        return scalar.maximum(a, b) + scalar.unary("log1p", scalar.exp(gap))

    # Late terms move a logarithm very little, so a float32 would drop most of their digits.
    return _scan(x, axis, log_add_exp, scalar.const(-math.inf, FLOAT64), exclusive=False, reverse=False)


def _scan(
    x: Tensor, axis: int, combine: Callable[[Expr, Expr], Expr], initial: Expr, exclusive: bool, reverse: bool
) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    outer, length, inner = scalar.product(x.shape[:axis]), x.shape[axis], scalar.product(x.shape[axis + 1 :])
    data = reshape(x, [outer, length, inner])
    r = RoutineBuilder()
    prefixes = r.result(data.shape, x.dtype)
    with r.loop(outer, parallel=True) as row:
        running = r.scratch([inner], initial.dtype)
        with r.loop(inner) as lane:
            running[lane] = initial
        with r.loop(length) as step, r.loop(inner) as lane:
            at = row, length - 1 - step if reverse else step, lane
            before = r.let(running[lane])
            running[lane] = combine(before, scalar.cast(data[at], initial.dtype))
            prefixes[at] = scalar.cast(before if exclusive else running[lane], x.dtype)
    return reshape(r.finish()[0], x.shape)
