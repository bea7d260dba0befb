"""The classical orthogonal polynomials, whose degree may differ from one element to the next."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.operators.sizes import broadcast_read, broadcast_shapes


class Family(NamedTuple):
    """P(0) is 1. `first(x)` is P(1), and `following(x, k, P(k), P(k - 1))` is P(k + 1)."""

    first: Callable[[Expr], Expr]
    following: Callable[[Expr, Expr, Expr, Expr], Expr]


def _chebyshev(first: Callable[[Expr], Expr]) -> Family:
    return Family(first, lambda x, k, last, before: 2 * x * last - before)


CHEBYSHEV = {
    "t": _chebyshev(lambda x: x),
    "u": _chebyshev(lambda x: 2 * x),
    "v": _chebyshev(lambda x: 2 * x - 1),
    "w": _chebyshev(lambda x: 2 * x + 1),
}
HERMITE = Family(lambda x: 2 * x, lambda x, k, last, before: 2 * (x * last - k * before))
PROBABILISTS_HERMITE = Family(lambda x: x, lambda x, k, last, before: x * last - k * before)
LAGUERRE = Family(lambda x: 1 - x, lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1))
LEGENDRE = Family(lambda x: x, lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1))


def evaluate(family: Family, x: Tensor, degrees: Tensor) -> Tensor:
    """A degree is truncated to a whole number, and a negative one gives zero."""
    shape = broadcast_shapes(x.shape, degrees.shape)
    r = RoutineBuilder()
    result = r.result(shape, x.dtype)
    with r.loop(scalar.product(shape), parallel=True) as element:
        at = unflatten(element, shape)
        point, degree = r.let(broadcast_read(x, at)), r.let(scalar.cast(broadcast_read(degrees, at), INT64))
        before, last = r.variable(scalar.const(1, x.dtype)), r.variable(family.first(point))
        with r.loop(scalar.cast(scalar.maximum(degree, 1) - 1, INDEX)) as step:
            following = r.let(family.following(point, scalar.cast(step + 1, x.dtype), last.value, before.value))
            before.set(last.value)
            last.set(following)
        result[at] = scalar.where(degree > 0, last.value, scalar.cast(scalar.eq(degree, 0), x.dtype))
    return r.finish()[0]
