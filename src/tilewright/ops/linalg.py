"""Matrix products and determinants."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.definitions import Backward
from tilewright.ir.dtypes import FLOAT64, INDEX
from tilewright.ir.expr import Expr, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import RoutineBuilder
from tilewright.ops.elementwise import cast, elementwise, onto
from tilewright.ops.sizes import (
    broadcast_indices,
    broadcast_shapes,
    require_rank,
    same_size,
)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """NumPy's matmul: the leading axes broadcast, and a vector loses its axis."""
    require_rank(a, "the first factor", 1)
    require_rank(b, "the second factor", 1)
    k = reduce_axis(same_size(a.shape[-1], b.shape[-min(b.rank, 2)], "the inner sizes of a matrix product"))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    x, y = cast(a, a.dtype.working), cast(b, b.dtype.working)

    def element(*i: Expr) -> Expr:
        outer, row, column = i[: len(batch)], i[len(batch) :][: len(rows)], i[len(batch) + len(rows) :]
        left = x[[*broadcast_indices(a.shape[:-2], outer), *row, k]]
        return total(left * y[[*broadcast_indices(b.shape[:-2], outer), k, *column]], [k])

    return cast(compute((*batch, *rows, *columns), element), a.dtype)


def gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float = 1, beta: float = 1) -> Tensor:
    """alpha * a @ b + beta * c, rounded once."""
    y = matmul(cast(a, a.dtype.working), cast(b, b.dtype.working))
    if not (float(alpha).is_integer() and float(beta).is_integer()) and y.dtype.is_integer:
        y = cast(y, FLOAT64)
    if alpha != 1:
        y = elementwise(lambda v: v * alpha, y)
    if c is not None and beta != 0:
        y = onto(lambda v, addend: v + scalar.cast(addend, v.dtype) * beta, y, c, what="the addend")
    return cast(y, a.dtype)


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
