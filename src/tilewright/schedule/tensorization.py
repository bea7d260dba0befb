"""Says which matrix instruction a contraction can be scheduled for."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from tilewright.ir import scalar
from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import BFLOAT16
from tilewright.ir.expr import ONE, ZERO, Expr, index
from tilewright.ir.intrinsics import Intrinsic, intrinsics_for, select_intrinsic
from tilewright.ir.ragged import ragged_axes
from tilewright.target import Target

MIN_FED_ROWS = 16  # of a product without weights, for tile registers to repay the packing of its right operand


def bfloat16_tiles(target: Target) -> Intrinsic | None:
    """Returns the instruction that multiplies bfloat16 in tile registers, if the target has one."""
    return select_intrinsic((row for row in target.fast_intrinsics if row.scope == "tile"), [BFLOAT16], [BFLOAT16])


def repays_packing(rows: Sequence[Expr], right_axes: Sequence[Expr]) -> bool:
    """Whether a product has many rows, or as many as its right operand is long, so that both are small together."""
    lengths = {axis.extent for axis in right_axes if not axis.is_const}
    return any(row.extent >= MIN_FED_ROWS if isinstance(row.extent, int) else row.extent in lengths for row in rows)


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
    most_rows = math.prod(index(row.extent).hi for row in contraction.rows)
    if intrinsic.scope == "tile" and not contraction.has_weights and most_rows < MIN_FED_ROWS:
        return False
    steps = intrinsic.k_multiple(k.extent)
    return intrinsic.takes(steps) and scalar.mod(k.extent, steps) is ZERO
