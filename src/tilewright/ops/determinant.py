"""Determinants."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.definitions import Backward
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.ops.sizes import (
    require_rank,
    same_size,
)


def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes, by elimination with partial pivoting."""
    require_rank(x, "the matrices", 2)
    n, batch = same_size(x.shape[-2], x.shape[-1], "the sides of a square matrix"), x.shape[:-2]
    r = RoutineBuilder([x])
    result = r.result(batch, x.dtype)
    with r.loop(scalar.product(batch), parallel=True) as matrix:
        at = unflatten(matrix, batch)
        a = r.scratch((n, n), x.dtype.working)
        with r.loop(n) as i, r.loop(n) as j:
            a[i, j] = scalar.cast(x[[*at, i, j]], x.dtype.working)
        product = r.variable(scalar.const(1, x.dtype.working))
        with r.loop(n) as k:
            best = r.variable(k)
            with r.loop(n - k) as i, r.when(scalar.absolute(a[k + i, k]) > scalar.absolute(a[best.value, k])):
                best.set(k + i)
            with r.loop(n) as j:
                displaced = r.let(a[k, j])
                a[k, j] = a[best.value, j]
                a[best.value, j] = displaced
            pivot = r.let(a[k, k])
            product.set(product.value * scalar.where(scalar.eq(best.value, k), pivot, -pivot))
            with r.when(scalar.ne(pivot, 0)), r.loop(n - k - 1) as i:
                factor = r.let(a[k + 1 + i, k] / pivot)
                with r.loop(n - k) as j:
                    a[k + 1 + i, k + j] -= factor * a[k, k + j]
        result[at] = scalar.cast(product.value, x.dtype)
    return r.finish(_determinant_gradient)[0]


def _determinant_gradient(given: Backward) -> list[Tensor]:
    """The cofactors, each from its own minor: unlike an inverse, that is right for a singular matrix too."""
    (x,) = given.inputs
    side = as_size(scalar.maximum(x.shape[-1] - 1, 0))

    def minor(*at: Expr) -> Expr:
        *batch, i, j, row, column = at
        return x[[*batch, row + scalar.cast(row >= i, INDEX), column + scalar.cast(column >= j, INDEX)]]

    minors = determinant(compute((*x.shape, side, side), minor))

    def element(*at: Expr) -> Expr:
        return scalar.where(scalar.eq((at[-2] + at[-1]) % 2, 0), minors[at], -minors[at]) * given.seed[at[:-2]]

    return [compute(x.shape, element)]
