"""Matrix products, and distances, which have the same loops."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import FLOAT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import cast, elementwise, onto
from tilewright.operators.sizes import broadcast_indices, broadcast_shapes, require_rank, same_size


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


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """From each row of `a` to each column of `b`."""
    k = reduce_axis(same_size(a.shape[1], b.shape[0], "the coordinates of two sets of points"))

    def element(row: Expr, column: Expr) -> Expr:
        difference = a[row, k] - b[k, column]  # as a matrix product, large coordinates would cancel
        return total(difference * difference, [k])

    return compute((a.shape[0], b.shape[1]), element)
