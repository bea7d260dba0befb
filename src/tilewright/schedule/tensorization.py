"""Says which matrix instruction a contraction can be scheduled for."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.ir import scalar
from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO
from tilewright.ir.intrinsics import Intrinsic, intrinsics_for
from tilewright.ir.ragged import ragged_axes


def intrinsic_for(compute: Compute, contraction: Contraction, available: Iterable[Intrinsic]) -> Intrinsic | None:
    """Returns the fastest instruction for a contraction's types, for which a schedule can lay its operands out."""
    candidates = intrinsics_for(available, [contraction.left.dtype], [contraction.right.dtype])
    return next((row for row in candidates if _suits(row, compute, contraction)), None)


def _suits(intrinsic: Intrinsic, compute: Compute, contraction: Contraction) -> bool:
    if intrinsic.accumulator is not compute.dtype:
        return False
    if intrinsic.scope == "warp":  # both operands are rearranged and padded on their way into shared memory
        return True
    if ragged_axes(compute):  # a run may end in the middle of an instruction's steps
        return False
    # Only the right operand is packed, so the left must run along the sum already.
    k = compute.reduce_axes[-1]
    if stride(contraction.left, k) is not ONE or k not in contraction.right.variables:
        return False
    if intrinsic.scope == "tile" and contraction.rows and stride(contraction.left, contraction.rows[-1]) is None:
        return False
    steps = intrinsic.k_multiple(k.extent)
    return intrinsic.takes(steps) and scalar.mod(k.extent, steps) is ZERO
