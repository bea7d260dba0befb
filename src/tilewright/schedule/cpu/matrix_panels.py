"""The rule for a product of four-bit weights on a matrix unit: each panel is unpacked once for many rows.

round all the data to bfloat16
parallel for each block of rows:
    parallel for each panel:
        unpack the panel to bfloat16, which stays in cache
        for each tile of rows in the block: multiply
"""

from __future__ import annotations

from tilewright.ir.integers import ceil_div
from tilewright.ir.intrinsics import Intrinsic
from tilewright.schedule.cost.matrix_tiles import SIDE
from tilewright.schedule.cpu.elementwise import schedule_elementwise
from tilewright.schedule.cpu.stage_groups import StageGroup, keep_in_registers
from tilewright.schedule.schedule import Axis, Stage
from tilewright.target import Target

BLOCK_ROWS = (256, 128, 512)  # the default first


def schedule_matrix_panels(group: StageGroup, intrinsic: Intrinsic, target: Target) -> None:
    assert intrinsic.n is not None
    consumer, anchor = group.consumer, group.anchor
    is_weights_first = anchor.compute.axes[-1] in anchor.compute.body.args[0].variables
    factors = [anchor.cache_factor(position) for position in (0, 1)]
    data, weights = reversed(factors) if is_weights_first else factors
    schedule_elementwise(StageGroup.whole(data, data, group.knobs, group.threads), target)

    *outer, columns = group.loops
    height = SIDE * intrinsic.m
    panels, tile_columns = consumer.split(columns, SIDE * intrinsic.n)
    tiles, tile_rows = consumer.split(outer[-1], height)
    outer[-1], row_tiles = consumer.split(tiles, ceil_div(group.choice("block", *BLOCK_ROWS), height))
    tile = {len(outer) - 1: tile_rows, len(outer): tile_columns}
    group.place_register_tile([*outer, panels, row_tiles], tile, may_unroll_epilogue=False)
    group.parallelize([*outer, panels])

    steps = anchor.reduce_axes[-1]
    *others, vector = (loop for loop in anchor.loops if loop is not steps)
    anchor.reorder(*others, steps, vector)
    anchor.dot(steps)
    weights.compute_at(consumer, panels)
    _unpack(weights, intrinsic)


def _unpack(weights: Stage, intrinsic: Intrinsic) -> None:
    """Unrolls the steps of a block, so that each nibble's shift is a constant."""
    assert intrinsic.n is not None
    *blocks, steps, columns = weights.axes
    vectors, lanes = weights.split(columns, intrinsic.n)
    groups, members = weights.split(steps, intrinsic.k_group)
    within_block: list[Axis] = [groups, members, lanes]
    weights.reorder(vectors, *blocks, *within_block)
    weights.store_as(*blocks, groups, vectors, lanes, members)
    keep_in_registers(weights, within_block)
    for source in weights.compute.operands:
        if source.shape:
            weights.prefetch_rows(source, SIDE)
