"""Matrix products."""

from __future__ import annotations

from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast
from tilewright.ops.sizes import broadcast_indices, broadcast_shapes, require_rank, same_size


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
