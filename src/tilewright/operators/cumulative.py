"""Running sums and the like."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.definitions import Backward
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Expr, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM, Reducer
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.sizes import normalize_axis
from tilewright.operators.views import reshape


class _Recurrence(NamedTuple):
    step: Callable[..., Expr]  # from the state and an element of each input, to the next state
    slopes: Callable[..., Sequence[Value]]  # its derivative by each of those, given its result and then its arguments


def cumulative(reducer: Reducer, x: Tensor, axis: int, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Each prefix along an axis, combined. An exclusive one omits its last element."""
    wide = FLOAT64 if x.dtype.is_float and reducer is SUM else x.dtype.working  # so that a long sum does not drift
    return _along(x, axis, _COMBINING[reducer], reducer.identity(wide), exclusive, reverse)


def log_cumulative_sum_exp(x: Tensor, axis: int) -> Tensor:
    # Late terms move a logarithm very little, so a float32 would drop most of their digits.
    return _along(x, axis, _LOG_SUM_EXP, scalar.const(-math.inf, FLOAT64), exclusive=False, reverse=False)


def _along(x: Tensor, axis: int, recurrence: _Recurrence, initial: Expr, exclusive: bool, reverse: bool) -> Tensor:
    axis = normalize_axis(axis, x.rank)
    data = reshape(x, [scalar.product(x.shape[:axis]), x.shape[axis], scalar.product(x.shape[axis + 1 :])])
    states = _scan(recurrence, initial, reverse, data)
    return reshape(_delayed(states, initial, reverse) if exclusive else states, x.shape)


def _scan(recurrence: _Recurrence, initial: Expr, reverse: bool, *inputs: Tensor) -> Tensor:
    """The state after each step along the middle of three axes."""
    r = RoutineBuilder(inputs)
    (outer, length, inner), dtype = inputs[0].type
    states = r.result((outer, length, inner), dtype)
    with r.loop(outer, parallel=True) as row:
        running = r.scratch([inner], initial.dtype)
        with r.loop(inner) as lane:
            running[lane] = initial
        with r.loop(length) as step, r.loop(inner) as lane:
            at = row, length - 1 - step if reverse else step, lane
            running[lane] = recurrence.step(running[lane], *(scalar.cast(x[at], initial.dtype) for x in inputs))
            states[at] = scalar.cast(running[lane], dtype)
    return r.finish(functools.partial(_scan_gradient, recurrence, initial, reverse))[0]


def _scan_gradient(recurrence: _Recurrence, initial: Expr, reverse: bool, given: Backward) -> list[Tensor]:
    """The gradients of the states follow a linear recurrence, the other way."""
    after, before = given.result, _delayed(given.result, initial, reverse)

    def slope(n: int, *i: Expr) -> Expr:
        return scalar.expression(recurrence.slopes(after[i], before[i], *(x[i] for x in given.inputs))[n], after.dtype)

    zero = scalar.const(0, after.dtype.working)
    factors = _delayed(compute(after.shape, functools.partial(slope, 0)), zero, not reverse)
    sums = _scan(_LINEAR, zero, not reverse, factors, given.seed)
    return [compute(after.shape, lambda *i, n=n: sums[i] * slope(n + 1, *i)) for n in range(len(given.inputs))]


def _delayed(x: Tensor, first: Expr, reverse: bool) -> Tensor:
    """`x` one step later along the middle axis."""

    def element(row: Expr, step: Expr, lane: Expr) -> Expr:
        earlier = step + 1 if reverse else step - 1
        return scalar.where(scalar.within(earlier, x.shape[1]), x[row, earlier, lane], scalar.cast(first, x.dtype))

    return compute(x.shape, element)


def _log_add_exp(a: Expr, b: Expr) -> Expr:
    gap = scalar.where(scalar.eq(a, b), 0, -scalar.absolute(a - b))  # equal infinities have no difference
    return scalar.maximum(a, b) + scalar.unary("log1p", scalar.exp(gap))


def _extremum_slopes(after: Expr, before: Expr, x: Expr) -> tuple[Expr, Expr]:
    """All to the last of equal elements, as in PyTorch."""
    is_new = scalar.eq(after, x)
    return scalar.cast(~is_new, x.dtype), scalar.cast(is_new, x.dtype)


_COMBINING = {
    SUM: _Recurrence(scalar.add, lambda after, before, x: (1, 1)),
    PRODUCT: _Recurrence(scalar.mul, lambda after, before, x: (x, before)),
    MINIMUM: _Recurrence(scalar.minimum, _extremum_slopes),
    MAXIMUM: _Recurrence(scalar.maximum, _extremum_slopes),
}
_LOG_SUM_EXP = _Recurrence(_log_add_exp, lambda after, *terms: [scalar.exp(term - after) for term in terms])
_LINEAR = _Recurrence(lambda state, a, b: state * a + b, lambda after, before, a, b: (a, before, 1))
