"""The rule for a transposed-A matmul, `c[i, j] = sum of a[k, i] * b[k, j]`, as in the gradient of a weight.

Each step of K is in another line of memory for both operands, so a register tile cannot stream down all of K. Instead
a block of the result stays in L2, and the operands pass through it one K block at a time:

    parallel for each block of c:
        for each K block:
            copy its part of a
            for each panel of columns:
                pack its part of b, which stays in L1
                for each register tile of rows:
                    add the K block's terms to the tile
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.contraction import Contraction, contraction_of, stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.schedule.cost.fusion_tiles import LOAD_IMBALANCE
from tilewright.schedule.cost.loop_nests import Counts
from tilewright.schedule.cost.packed_operands import packed_counts
from tilewright.schedule.cost.register_tiles import RegisterTile, register_tiles
from tilewright.schedule.cpu.matmul import is_matmul
from tilewright.schedule.cpu.packing import pack_panels
from tilewright.schedule.cpu.stage_groups import StageGroup, has_many_registers, keep_in_registers
from tilewright.schedule.cpu.tiling import space_of
from tilewright.schedule.schedule import Axis, Level, Stage
from tilewright.target import Target

MIN_K = 128  # a shorter sum is left to the plain matmul rule
TYPICAL_K_BLOCK = 256  # for choosing the register tile, on which the real K block depends
BLOCK_SHARE = 0.3  # of L2, for a block of the result
PANEL_SHARE = 0.25  # of L1, for one K block of a panel
COPY_COST = 8  # of an element, in multiplications
MIN_PANELS_TO_COPY_ROWS = 6  # fewer do not repay a copy of the left operand
MAX_BLOCK_OPTIONS = 8

BlockShape = tuple[int, int, int]  # how many outer row axes a block takes whole, its height, and its width


def is_transposed_a(compute: Compute, contraction: Contraction) -> bool:
    """Returns whether a contraction has a long sum, no weights, and a left operand that is contiguous across rows."""
    if contraction.has_weights or not contraction.rows or stride(contraction.left, contraction.rows[-1]) is not ONE:
        return False
    is_long = math.prod(map(typical, compute.reduce_shape)) >= MIN_K
    return is_long and stride(contraction.left, compute.reduce_axes[-1]) not in (ZERO, ONE)


def block_elements(compute: Compute, target: Target) -> int:
    """Returns the most elements that a block of the result should have."""
    return int(BLOCK_SHARE * target.l2_bytes) // compute.dtype.bytes


def is_transposed_a_matmul(group: StageGroup) -> bool:
    contraction = contraction_of(group.anchor.compute)
    if contraction is None or not is_matmul(group) or group.around_l1_tiles is not None:
        return False
    return is_transposed_a(group.anchor.compute, contraction)


def estimate_transposed_a(group: StageGroup, target: Target) -> Counts:
    compute, space = group.anchor.compute, space_of(group, target)
    contraction = contraction_of(compute)
    assert contraction is not None
    row, column = compute.axes.index(contraction.rows[-1]), space.rank - 1
    tile = [1] * len(space.sizes)
    tile[row], tile[column], _ = _register_tile(group, row, target)
    copied = {compute.loads.index(contraction.left): row, compute.loads.index(contraction.right): column}
    return packed_counts(space, tile, copied, is_copied_by_panel=False)


def schedule_transposed_a(group: StageGroup, target: Target) -> None:
    compute = group.anchor.compute
    contraction = contraction_of(compute)
    assert contraction is not None
    rows = [compute.axes.index(axis) for axis in contraction.rows]
    lanes = target.lanes(compute.dtype.lane_bytes)
    tile = _register_tile(group, rows[-1], target)
    block = group.choice("block", *_block_shapes(group, rows, tile, target))
    _place_blocks(group, rows, block, lanes)

    anchor = group.anchor
    fitting = int(PANEL_SHARE * target.l1_bytes) // (tile.columns * compute.dtype.bytes)
    k_block = group.choice("slice", fitting, fitting // 2, fitting * 2)  # "slice" is the length of a K block
    k_blocks, k_steps = _split_into_k_blocks(anchor, k_block)
    group_height = math.lcm(tile.rows, lanes)  # whole register tiles, which can be copied as whole vectors
    row_groups, group_rows = anchor.split(anchor.axes[rows[-1]], group_height)
    row_tiles, tile_rows = anchor.split(group_rows, tile.rows)
    panels, tile_columns = anchor.split(anchor.axes[-1], tile.columns)
    batch = [axis for n, axis in enumerate(anchor.axes[:-1]) if n not in rows]
    outer_rows = [anchor.axes[n] for n in rows[:-1]]
    anchor.reorder(*batch, *k_blocks, panels, *outer_rows, row_groups, row_tiles, *k_steps, tile_rows, tile_columns)
    keep_in_registers(anchor, [tile_rows, tile_columns])
    group.unroll_reduction(preferred=1 if has_many_registers(target) else 4)

    _, _, block_width = block
    if group.switch("copy rows", default=block_width >= MIN_PANELS_TO_COPY_ROWS * tile.columns):
        _copy_rows(anchor, contraction, group_height, k_blocks[-1])
    pack_panels(anchor, contraction, target, width=tile.columns, level=Level(anchor, panels))


def _register_tile(group: StageGroup, row_axis: int, target: Target) -> RegisterTile:
    compute = group.anchor.compute
    k = min(math.prod(map(typical, compute.reduce_shape)), TYPICAL_K_BLOCK)
    return register_tiles(group.sizes[row_axis], group.sizes[-1], k, target.lanes(compute.dtype.lane_bytes), target)[0]


def _place_blocks(group: StageGroup, rows: Sequence[int], block: BlockShape, lanes: int) -> None:
    """Cuts the consumer into blocks, and has the anchor compute one block at a time in memory of its own."""
    whole_axes, height, width = block
    consumer = group.consumer
    if group.anchor is consumer:
        group.anchor = consumer.cache_write()
    whole_rows = [group.loops[n] for n in _taken_whole(rows, whole_axes)]
    row_blocks, block_rows = consumer.split(group.loops[rows[-1]], height)
    column_blocks, block_columns = consumer.split(group.loops[-1], width)
    outer = [loop for n, loop in enumerate(group.loops[:-1]) if n != rows[-1] and loop not in whole_rows]
    vectors, vector = consumer.split(block_columns, lanes)
    consumer.reorder(*outer, row_blocks, column_blocks, *whole_rows, block_rows, vectors, vector)
    consumer.vectorize(vector)
    group.parallelize([*outer, row_blocks, column_blocks])
    group.anchor.compute_at(consumer, column_blocks)


def _taken_whole(rows: Sequence[int], count: int) -> Sequence[int]:
    """Returns the `count` row axes just outside the last, which is the one that is cut into blocks."""
    outer = rows[:-1]
    return outer[len(outer) - count :]


def _copy_rows(anchor: Stage, contraction: Contraction, group_height: int, k_blocks: Axis) -> None:
    """Lays each K block of the left operand out in groups of rows, each of which is then read straight through."""
    copy = anchor.cache_read(anchor.compute.loads.index(contraction.left))
    copy.compute_at(anchor, k_blocks)
    *others, row = copy.axes
    row_groups, rows = copy.split(row, group_height)
    copy.vectorize(rows)
    outer_rank = sum(axis in contraction.left.variables for axis in anchor.compute.axes) - 1
    copy.store_as(*others[:outer_rank], row_groups, *others[outer_rank:], rows)


def _block_shapes(group: StageGroup, rows: Sequence[int], tile: RegisterTile, target: Target) -> list[BlockShape]:
    """Returns the best few shapes for a block. Those that fit in L2 come first, from the cheapest."""
    capacity = block_elements(group.anchor.compute, target)
    full_height, full_width = group.sizes[rows[-1]], group.sizes[-1]
    ranks: dict[BlockShape, tuple[int, float]] = {}
    for whole_axes in range(len(rows)):
        layers = math.prod(group.sizes[n] for n in _taken_whole(rows, whole_axes))
        outer_steps = math.prod(group.sizes[:-1]) // max(layers * full_height, 1)
        for height in _even_tile_sizes(full_height, tile.rows):
            for width in _even_tile_sizes(full_width, tile.columns):
                elements = layers * height * width
                tasks = outer_steps * ceil_div(full_height, height) * ceil_div(full_width, width)
                rounds = ceil_div(tasks, group.threads) + (LOAD_IMBALANCE if group.threads > 1 else 0)
                cost = rounds * (elements + COPY_COST * (layers * height + width))
                ranks[whole_axes, height, width] = (max(elements, capacity), cost)
    return sorted(ranks, key=lambda shape: ranks[shape])[:MAX_BLOCK_OPTIONS]


def _even_tile_sizes(extent: int, alignment: int) -> list[int]:
    """Returns the aligned sizes that cut an extent into nearly equal tiles, from the largest."""
    steps = max(ceil_div(extent, alignment), 1)
    return list(dict.fromkeys(ceil_div(steps, count) * alignment for count in range(1, steps + 1)))


def _split_into_k_blocks(anchor: Stage, length: int) -> tuple[list[Axis], list[Axis]]:
    """Returns the loops over K blocks of about `length` steps, and the loops within one block."""
    outer = list(anchor.reduce_axes)
    inner: list[Axis] = []
    axis = outer.pop()
    # A block takes the innermost axes whole, as far as they fit.
    while outer and isinstance(axis.extent, int) and 0 < axis.extent <= length:
        length //= axis.extent
        inner.insert(0, axis)
        axis = outer.pop()
    if isinstance(axis.extent, int):  # equal blocks need no tail
        divisors = [n for n in range(length // 2 + 1, length * 3 // 2 + 1) if axis.extent % n == 0]
        length = min(divisors, key=lambda n: abs(n - length), default=length)
    blocks, steps = anchor.split(axis, length)
    return [*outer, blocks], [steps, *inner]
