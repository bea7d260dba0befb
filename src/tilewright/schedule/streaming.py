"""Finds the kernels whose last reduction can take its producers a step at a time, as attention takes blocks of keys.

    for each tile of the result:
        for each step of the reduction:
            the other stages compute what that step needs
            the reduction combines it into the tile

Their memory then does not grow with the number of steps.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from tilewright.ir.expr import ZERO, index
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.ragged import contraction_within_bounds, without_bounds
from tilewright.ir.reducer import CustomReducer
from tilewright.ir.reductions import epilogues
from tilewright.ir.rewrite import renaming

MAX_FEW_ROWS = 32  # of a product, counting the heads that share its keys


@functools.lru_cache(maxsize=1024)
def streamed_reduction(kernel: Kernel) -> Buffer | None:
    """Returns the last reduction, if it merges blocks by a formula of its own, and each step reads a slice of them."""
    stages = dict(kernel.stages)
    last, last_compute = kernel.stages[-1]
    buffer = epilogues(kernel).get(last, last)
    compute = stages[buffer]
    if not isinstance(compute.reducer, CustomReducer) or len(compute.reduce_axes) != 1 or len(kernel.results) > 1:
        return None
    if not compute.axes or (buffer != last and any(b in stages and b != buffer for b in last_compute.operands)):
        return None
    reads = [load for load in compute.loads if load.value in stages]
    has_vectors_across = any(load.args[-1:] == compute.axes[-1:] for load in reads)
    return buffer if has_vectors_across and all(compute.reduce_axes[0] in load.args for load in reads) else None


def first_step(kernel: Kernel, streamed: Buffer) -> Kernel:
    """Returns the kernel as it would be with only one step, for the cost model."""
    compute = without_bounds(dict(kernel.stages)[streamed])
    term = renaming(compute.reduce_axes, [ZERO])(compute.body)
    operands = tuple(operand for operand in compute.operands if operand in term.sources)
    step = replace(compute, operands=operands, body=term, reduce_shape=(), reducer=None)
    return replace(kernel, stages=tuple((buffer, step if buffer == streamed else c) for buffer, c in kernel.stages))


def has_few_rows(kernel: Kernel) -> bool:
    """Whether its products are sure to have so few rows that the results of all the steps can be kept."""
    products = [found for _, compute in kernel.stages if (found := contraction_within_bounds(compute))]
    return bool(products) and all(
        math.prod(index(axis.extent).hi for axis in product.rows) <= MAX_FEW_ROWS for product in products
    )
