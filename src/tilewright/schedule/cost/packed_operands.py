"""Estimates a contraction whose operands are first copied, at run time, into the order in which it reads them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.schedule.cost.iteration_spaces import IterationSpace
from tilewright.schedule.cost.loop_nests import Counts, counts_of
from tilewright.schedule.cost.tilings import best_blocks, unblocked


def packed_counts(
    space: IterationSpace, tile: Sequence[int], copied: Mapping[int, int], *, is_copied_by_panel: bool
) -> Counts:
    """Counts a register tile whose vectors run along the last spatial axis, and the copies. Weights are prefetched.

    Args:
        space: The contraction.
        tile: The steps of each axis in the register tile.
        copied: From the position of each read that is copied, to the axis that is innermost in its copy.
        is_copied_by_panel: Whether a copy takes one tile's width at a time, and so reads only short runs.
    """
    reads = [replace(read, is_packed=True) if n in copied else read for n, read in enumerate(space.reads)]
    packed = replace(space, reads=tuple(reads))
    tiling = unblocked(packed, space.rank - 1, tile, space.reduce_axes)
    counts = counts_of(packed, best_blocks(packed, tiling, may_block_k=len(copied) > 1))

    vectors = runs = transposed = 0.0
    for position, axis in copied.items():
        source = space.reads[position]
        elements = math.prod(space.sizes[n] for n in source.axes)
        if source.strides[axis] != 1:
            transposed += elements / space.lanes
            continue
        vectors += elements / space.lanes
        if is_copied_by_panel and not source.is_in_l2:
            runs += elements / max(tile[axis], space.lanes)
    core = counts.core._replace(cold_lines=0, copied_vectors=vectors, copied_runs=runs, transposed_vectors=transposed)
    return counts._replace(core=core)
