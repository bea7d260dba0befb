"""Combines the rows of a tensor that share a segment number."""

from __future__ import annotations

from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, scatter
from tilewright.ir.control import require_of_data
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, Reducer
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, same_size


def reduce_segments(reducer: Reducer, x: Tensor, ids: Tensor, count: Size, initial: Expr | None = None) -> Tensor:
    """Returns `count` rows. `ids` has the first axes of `x`, and a row with a negative one is left out.

    Each segment starts from `initial`, or else from the reducer's identity.
    """
    require_rank(x, "the data", ids.rank)
    for size, wanted in zip(ids.shape, x.shape, strict=False):
        same_size(size, wanted, "the shapes of the segment ids and of the data")
    wide = cast(x, x.dtype.working)
    start = reducer.identity(wide.dtype) if initial is None else scalar.cast(initial, wide.dtype)

    def update(*i: Expr) -> tuple[list[Expr], Expr, Expr]:
        segment = scalar.cast(ids[i[: ids.rank]], INDEX)
        too_large = scalar.fail("a segment id is not below the number of segments", TRUE.dtype)
        return [segment, *i[ids.rank :]], wide[i], scalar.where(segment < count, segment >= 0, too_large)

    return cast(scatter(full((count, *x.shape[ids.rank :]), start), x.shape, update, reducer), x.dtype)


def sorted_segment_count(ids: Tensor) -> Size:
    """Returns one more than the last of some ids, which must rise from zero or more."""
    require_rank(ids, "the segment ids", 1, 1)
    in_order = compute(ids.shape, lambda n: ids[n] >= scalar.where(n > 0, ids[n - 1], 0))
    require_of_data(reduce(MINIMUM, in_order, [0])[()], "the segment ids must be sorted, and not negative")
    return bind_size(scalar.cast(scalar.maximum(reduce(MAXIMUM, ids, [0])[()], -1), INDEX) + 1)
