"""The default schedule of a contraction whose operands both lie across its depth, as in the gradient of a weight.

Each step of such a sum is in another line of memory, so a register tile cannot stream down the whole depth. Instead a
block of the result stays in the second cache, and the operands pass through it a slice at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.contraction import Contraction, contraction_of, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO
from tilewright.ir.indexing import typical
from tilewright.schedule.cost.register_tiles import RegisterTile, register_tiles
from tilewright.schedule.cpu.matmul import is_matmul
from tilewright.schedule.cpu.packing import pack_panels
from tilewright.schedule.cpu.stage_groups import StageGroup, mark_tile
from tilewright.schedule.schedule import Axis, Level, Stage
from tilewright.target import Target

MIN_DEPTH = 128
BLOCK_SHARE = 0.3  # of the second cache
PANEL_SHARE = 0.25  # of the first, for a slice of a panel
COPY_COST = 8  # of an element, in multiplications
UNEVENNESS = 0.25  # of a block: how long the other threads wait for the last
MIN_COPIED_PANELS = 6  # fewer do not repay a copy of the rows
MAX_OPTIONS = 8


def is_transposed_a(compute: Compute, contraction: Contraction) -> bool:
    if contraction.has_weights or not contraction.rows or stride(contraction.left, contraction.rows[-1]) is not ONE:
        return False
    is_long = math.prod(map(typical, compute.reduce_shape)) >= MIN_DEPTH
    return is_long and stride(contraction.left, compute.reduce_axes[-1]) not in (ZERO, ONE)


def block_elements(compute: Compute, target: Target) -> int:
    return int(BLOCK_SHARE * target.l2_bytes) // compute.dtype.bytes


def is_transposed_a_matmul(group: StageGroup) -> bool:
    contraction = contraction_of(group.anchor.compute)
    if contraction is None or not is_matmul(group) or group.fusion_tile is not None:
        return False
    return is_transposed_a(group.anchor.compute, contraction)


def schedule_transposed_a(group: StageGroup, target: Target) -> None:
    contraction = contraction_of(group.anchor.compute)
    assert contraction is not None
    compute, consumer = group.anchor.compute, group.consumer
    rows, column = [compute.axes.index(axis) for axis in contraction.rows], len(compute.axes) - 1
    depth, lanes = math.prod(map(typical, compute.reduce_shape)), target.lanes(compute.dtype.bytes)
    tile = register_tiles(group.sizes[rows[-1]], group.sizes[column], min(depth, 256), lanes, target)[0]
    whole_rows, height, width = group.choice("block", *_blocks(group, rows, tile, target))

    anchor = consumer.cache_write() if consumer is group.anchor else group.anchor
    inner_rows = [group.loops[n] for n in rows[len(rows) - 1 - whole_rows : -1]]
    row_blocks, block_rows = consumer.split(group.loops[rows[-1]], height)
    column_blocks, block_columns = consumer.split(group.loops[column], width)
    outer = [loop for n, loop in enumerate(group.loops[:-1]) if n != rows[-1] and loop not in inner_rows]
    vectors, inner = consumer.split(block_columns, lanes)
    consumer.reorder(*outer, row_blocks, column_blocks, *inner_rows, block_rows, vectors, inner)
    consumer.vectorize(inner)
    for loop in (*outer, row_blocks, column_blocks) if group.threads > 1 else ():
        consumer.parallel(loop)
    anchor.compute_at(consumer, column_blocks)

    usual = int(PANEL_SHARE * target.l1_bytes) // (tile.columns * compute.dtype.bytes)
    passes, steps = _slices(anchor, group.choice("slice", usual, usual // 2, usual * 2))
    row_groups, group_rows = anchor.split(anchor.axes[rows[-1]], row_group := math.lcm(tile.rows, lanes))
    row_tiles, tile_rows = anchor.split(group_rows, tile.rows)
    panels, tile_columns = anchor.split(anchor.axes[column], tile.columns)
    batch = [axis for n, axis in enumerate(anchor.axes[:-1]) if n not in rows]
    other_rows = [anchor.axes[n] for n in rows[:-1]]
    anchor.reorder(*batch, *passes, panels, *other_rows, row_groups, row_tiles, *steps, tile_rows, tile_columns)
    mark_tile(anchor, [tile_rows, tile_columns], True)
    group.anchor = anchor
    group.unroll_reduction(8, 1 if target.isa.registers > 16 else 4)

    if group.switch("copy rows", width >= MIN_COPIED_PANELS * tile.columns):
        _copy_rows(anchor, contraction, row_group, passes[-1])
    pack_panels(anchor, contraction, (tile.columns, 1), Level(anchor, panels), None, target)


def _copy_rows(anchor: Stage, contraction: Contraction, row_group: int, level: Axis) -> None:
    """Lays a slice of the left operand out in groups of a few tiles, each of which is read straight through."""
    copy = anchor.cache_read(anchor.compute.loads.index(contraction.left))
    copy.compute_at(anchor, level)
    *others, row = copy.axes
    row_groups, rows = copy.split(row, row_group)
    copy.vectorize(rows)
    outer = sum(axis in contraction.left.variables for axis in anchor.compute.axes) - 1
    copy.store_as(*others[:outer], row_groups, *others[outer:], rows)


def _blocks(group: StageGroup, rows: Sequence[int], tile: RegisterTile, target: Target) -> list[tuple[int, int, int]]:
    """From the best: how many outer axes of rows a block takes whole, and its height and width."""
    most, costs = block_elements(group.anchor.compute, target), {}
    for whole_rows in range(len(rows)):
        repeats = math.prod(group.sizes[n] for n in rows[len(rows) - 1 - whole_rows : -1])
        for height in _even_cuts(group.sizes[rows[-1]], tile.rows):
            for width in _even_cuts(group.sizes[-1], tile.columns):
                area = repeats * height * width
                tasks = math.prod(group.sizes[:-1]) // max(repeats * group.sizes[rows[-1]], 1)
                tasks *= -(-group.sizes[rows[-1]] // height) * -(-group.sizes[-1] // width)
                rounds = -(-tasks // group.threads) + UNEVENNESS * (group.threads > 1)
                cost = rounds * (area + COPY_COST * (repeats * height + width))
                costs[whole_rows, height, width] = (max(area, most), cost)
    return sorted(costs, key=costs.__getitem__)[:MAX_OPTIONS]


def _even_cuts(extent: int, alignment: int) -> list[int]:
    aligned_steps = max(-(-extent // alignment), 1)
    return list(dict.fromkeys(-(-aligned_steps // count) * alignment for count in range(1, aligned_steps + 1)))


def _slices(anchor: Stage, depth: int) -> tuple[list[Axis], list[Axis]]:
    """The loops over slices of about that depth, and the loops within one."""
    axes, at = list(anchor.reduce_axes), len(anchor.reduce_axes) - 1
    while at and isinstance(extent := axes[at].extent, int) and 0 < extent <= depth:
        at, depth = at - 1, depth // extent
    if isinstance(extent := axes[at].extent, int):  # equal slices need no tail
        divisors = [n for n in range(depth // 2 + 1, depth * 3 // 2 + 1) if extent % n == 0]
        depth = min(divisors, key=lambda n: abs(n - depth), default=depth)
    passes, steps = anchor.split(axes[at], depth)
    return [*axes[:at], passes], [steps, *axes[at + 1 :]]
