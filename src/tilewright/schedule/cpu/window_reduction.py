"""The rule for any other reduction, such as pooling or a depthwise convolution: vectors across its results.

A register tile takes several neighbouring positions at once, since those share their weights and much of their input.
Its rows are those positions, along the last axis but one, and its columns are vectors along the last.
"""

from __future__ import annotations

import math

from tilewright.ir.cost import arithmetic
from tilewright.ir.integers import ceil_div
from tilewright.schedule.cpu.stage_groups import LIGHT_BODY, StageGroup, TileLoops, has_many_registers
from tilewright.schedule.cpu.strided_weights import pack_strided_weights
from tilewright.target import Target

INDEPENDENT_VECTORS = 4  # enough to hide the latency of an addition
TILE_OVERHEAD_ROWS = 3  # what a tile costs beyond its own rows
MAX_DEFAULT_ROWS_WITH_FEW_REGISTERS = 7
MAX_ROWS = 14
# Along a dynamic axis, each possible length of the last tile needs its own code.
DYNAMIC_ROWS = 4
MAX_DYNAMIC_ROWS = 6
MAX_UNROLLED_VECTORS = 256
SMALL_WINDOW = 9  # taps, as in 3 x 3, which are unrolled by default
# The threads share out the columns too, where rows are longer or fewer than these.
LONG_ROW = 512
FEW_ROWS = 16


def is_reduction(group: StageGroup) -> bool:
    return group.anchor.compute.reducer is not None


def schedule_window_reduction(group: StageGroup, target: Target) -> None:
    consumer, anchor = group.consumer, group.anchor
    lanes = group.vector_lanes(target)
    outer = group.loops[:-1]
    column = len(outer)
    row_length = group.sizes[column]

    tile: TileLoops = {}
    rows = 1
    if outer and group.sizes[-2] > 1:
        rows = _tile_rows(group, target)
        outer[-1], tile[column - 1] = consumer.split(outer[-1], rows)
    vectors = _tile_vectors(group, rows, lanes, target)
    column_tiles, tile[column] = consumer.split(group.loops[column], vectors * lanes)

    loops = [*outer, column_tiles]
    if outer and row_length > vectors * lanes and group.switch("vectors outside rows", default=False):
        loops = [*outer[:-1], column_tiles, outer[-1]]
    group.place_register_tile(loops, tile)
    if arithmetic(anchor.compute.body) <= LIGHT_BODY:
        _unroll_window(group, max_copies=MAX_UNROLLED_VECTORS // (rows * vectors))

    shares_columns = not outer or row_length > LONG_ROW or math.prod(group.sizes[:-1]) <= FEW_ROWS
    group.parallelize_outermost(loops if shares_columns or loops[-1] is not column_tiles else outer)
    pack_strided_weights(anchor)
    if consumer is not anchor:
        pack_strided_weights(consumer)


def _tile_rows(group: StageGroup, target: Target) -> int:
    length = group.sizes[-2]
    if not isinstance(group.consumer.axes[-2].extent, int):
        return group.choice("rows", DYNAMIC_ROWS, *range(1, min(length, MAX_DYNAMIC_ROWS) + 1))
    most = target.isa.registers // 4 if has_many_registers(target) else MAX_DEFAULT_ROWS_WITH_FEW_REGISTERS
    tallest_first = range(min(most, length), 0, -1)
    cheapest = min(tallest_first, key=lambda rows: ceil_div(length, rows) * (rows + TILE_OVERHEAD_ROWS))
    return group.choice("rows", cheapest, *range(1, min(length, MAX_ROWS) + 1))


def _tile_vectors(group: StageGroup, rows: int, lanes: int, target: Target) -> int:
    row_vectors = ceil_div(group.sizes[-1], lanes)
    # Each vector of the width takes a register in each row, and one more for its weights.
    fitting = [n for n in (1, 2, 3, 4, 6, 8) if n <= row_vectors and (rows + 1) * n < target.isa.registers]
    return group.choice("vectors", max(1, INDEPENDENT_VECTORS // rows), *fitting)


def _unroll_window(group: StageGroup, max_copies: int) -> None:
    """Unrolls some reduction axes whole, from the innermost, and offers to unroll the next in part."""
    innermost_first = group.anchor.reduce_axes[::-1]
    small_axes = possible_axes = 0
    taps = 1
    for axis in innermost_first:
        if not isinstance(axis.extent, int):
            break
        taps *= max(axis.extent, 1)
        if taps <= SMALL_WINDOW:
            small_axes += 1
        if taps <= max(max_copies, SMALL_WINDOW):
            possible_axes += 1
    count = group.choice("unrolled taps", small_axes, *range(possible_axes + 1))  # the knob counts axes
    for axis in innermost_first[:count]:
        group.anchor.unroll(axis)
    group.unroll_reduction(max_copies=max_copies)
