"""Finds the kernels that deserve a second version, for when a dynamic number of rows turns out to be very small.

Attention over many queries packs its keys and values first, which is repaid by every query. For one new token, that
copy is most of the time, and dot products over the keys as they stand are three times as fast. So such a kernel is
compiled twice, and the host program chooses.

Products with weights need no second kernel. They read the same panels for any number of rows, and their register tile
has a version for each height. `ir/panels.py` describes the one exception.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.expr import Expr, symbol
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel, SizeRewriter
from tilewright.ir.ragged import contraction_within_bounds
from tilewright.ir.rewrite import substitute
from tilewright.schedule.cost.stages import MIN_PACKED_ROWS

MAX_FEW_ROWS = 4
MIN_OPERAND_ELEMENTS = 1024  # with one row; a smaller operand is soon packed


class FewRows(NamedTuple):
    """A kernel's version for when `rows` is at most `MAX_FEW_ROWS`."""

    kernel: Kernel
    rows: Expr  # a size parameter of the original
    parameter: Expr  # what stands for it in this version, and is typically 1


def few_rows_version(kernel: Kernel) -> FewRows | None:
    reads_weights = any(
        operand.scope == "constant" for _, compute in kernel.stages if compute.reducer for operand in compute.operands
    )
    rows = None if reads_weights else _rows_that_repay_packing(kernel)  # two versions would pack weights twice
    if rows is None:
        return None
    parameter = symbol(rows.name, typical=1)
    bounded = scalar.minimum(parameter, MAX_FEW_ROWS)
    return FewRows(SizeRewriter({rows: bounded}.get).kernel(kernel), rows, parameter)


def _rows_that_repay_packing(kernel: Kernel) -> Expr | None:
    for _, compute in kernel.stages:
        contraction = contraction_within_bounds(compute)
        if contraction is None or not contraction.rows:
            continue
        rows = contraction.rows[-1].extent
        if isinstance(rows, int) or rows.op != "symbol" or typical(rows) < MIN_PACKED_ROWS:
            continue
        size = contraction.right.value.size
        if typical(size if isinstance(size, int) else substitute(size, {rows: 1})) >= MIN_OPERAND_ELEMENTS:
            return rows
    return None
