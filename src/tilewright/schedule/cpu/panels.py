"""The rule for a product whose weights lie in panels already: register tiles that are one panel wide.

parallel for each block of rows, which stays in L2:
    parallel for each panel:
        for each tile of rows in the block:
            for each step: unpack the panel's weights once, and use them for every row of the tile
"""

from __future__ import annotations

import math

from tilewright.ir.contraction import is_weight
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.schedule.cpu.stage_groups import StageGroup, has_many_registers
from tilewright.schedule.schedule import Axis
from tilewright.target import Target

TILE_ROWS = (6, 4, 5, 3, 2)  # the default first
MANY_TILE_ROWS = (8, 6, 4, 12)
ROW_BLOCK_SHARE = 1 / 3  # of L2
PANELS_AHEAD = (1, 0, 2)
MAX_UNROLLED_STEPS = 8  # as a word has nibbles


def schedule_panels(group: StageGroup, width: int, target: Target) -> None:
    consumer, anchor = group.consumer, group.anchor
    *outer, columns = group.loops
    panels, tile_columns = consumer.split(columns, width)
    tile: dict[int, Axis] = {}
    row_tiles = []
    if outer:
        height = group.choice("rows", *(MANY_TILE_ROWS if has_many_registers(target) else TILE_ROWS))
        tiles, tile[len(outer) - 1] = consumer.split(outer[-1], height)
        outer[-1], within_block = consumer.split(tiles, ceil_div(_rows_per_block(group, target), height))
        row_tiles = [within_block]
    tile[len(outer)] = tile_columns
    has_fixed_rows = all(isinstance(size, int) for size in anchor.compute.shape)
    group.place_register_tile([*outer, panels, *row_tiles], tile, may_unroll_epilogue=has_fixed_rows)
    group.parallelize([*outer, panels])

    steps = anchor.reduce_axes[-1]
    if len(anchor.reduce_axes) > 1 and isinstance(steps.extent, int) and steps.extent <= MAX_UNROLLED_STEPS:
        anchor.unroll(steps)
    _prefetch_weights(group)


def _prefetch_weights(group: StageGroup) -> None:
    """Unpacking fills the processor's window with arithmetic, so that too few reads would be under way at once."""
    distance = group.choice("panels ahead", *PANELS_AHEAD)
    operands = group.anchor.schedule.kernel.operands
    in_panels = (load.value for load in group.anchor.compute.loads if is_weight(load) and len(load.args) > 2)
    for weights in dict.fromkeys(in_panels):
        if distance and weights in operands:
            group.anchor.prefetch_rows(weights, distance)


def _rows_per_block(group: StageGroup, target: Target) -> int:
    compute = group.anchor.compute
    steps = math.prod(map(typical, compute.reduce_shape))
    row_bytes = steps * sum(load.dtype.bytes for load in compute.loads if not is_weight(load))
    return max(int(ROW_BLOCK_SHARE * target.l2_bytes) // max(row_bytes, 1), 1)
