"""Says which matrix instruction a contraction can be scheduled for."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.ir import scalar
from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO
from tilewright.ir.intrinsics import Intrinsic, select_intrinsic
from tilewright.ir.ragged import ragged_axes


def intrinsic_for(compute: Compute, contraction: Contraction, available: Iterable[Intrinsic]) -> Intrinsic | None:
    """Returns the instruction for a contraction's types, if a schedule can lay its operands out to suit."""
    intrinsic = select_intrinsic(available, [contraction.left.dtype], [contraction.right.dtype])
    if intrinsic is None or intrinsic.accumulator is not compute.dtype:
        return None
    if intrinsic.scope == "warp":  # both operands are rearranged and padded on their way into shared memory
        return intrinsic
    if ragged_axes(compute):  # a run may end in the middle of an instruction's steps
        return None
    # Only the right operand is packed, so the left must run along the sum already.
    k = compute.reduce_axes[-1]
    is_laid_out = stride(contraction.left, k) is ONE and k in contraction.right.variables
    return intrinsic if is_laid_out and scalar.mod(k.extent, intrinsic.k) is ZERO else None
