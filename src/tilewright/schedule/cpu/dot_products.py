"""The rule for a long sum with very few filters, such as a convolution down to three colours or to one waveform.

Vectors across the filters would be mostly empty. So they run along K instead, and each result is a dot product:

    for each tile of 4 rows:
        for k, a vector at a time:
            sums[0:4, 0:3, lanes] += data[the tile's rows, k] * packed_weights[k, 0:3, lanes]
        add up the lanes of each sum, and apply the epilogue
"""

from __future__ import annotations

from tilewright.ir.contraction import stride
from tilewright.ir.expr import ONE
from tilewright.schedule.cost.dot_products import DotProducts, dot_products_of
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.schedule import Stage
from tilewright.target import Target

MAX_ROWS = 8
MAX_DYNAMIC_ROWS = 4  # as each possible length of the last tile needs its own code


def is_dot_products(group: StageGroup) -> bool:
    return dot_products_of(group.anchor.compute) is not None


def schedule_dot_products(group: StageGroup, target: Target) -> None:
    consumer, anchor = group.consumer, group.anchor
    found = dot_products_of(anchor.compute)
    assert found is not None
    lanes = target.lanes(anchor.compute.dtype.bytes)
    row = found.row_axis
    row_tiles, rows = consumer.split(group.loops[row], _tile_rows(group, found, target))
    outer = [*group.loops[:row], row_tiles]
    tile = [rows, *group.loops[row + 1 :]]
    *taps, k = anchor.reduce_axes
    k_steps, k_lanes = anchor.split(k, lanes)

    if consumer is anchor:
        anchor.reorder(*outer, *taps, k_steps, *tile, k_lanes)
    else:
        consumer.reorder(*outer, *tile)
        consumer.vectorize(tile[-1])
        anchor.compute_at(consumer, row_tiles)
        tile = list(anchor.axes[row:])
        anchor.reorder(*anchor.axes[:row], *taps, k_steps, *tile, k_lanes)
    for loop in tile:
        anchor.unroll(loop)
    anchor.vectorize(k_lanes)
    group.parallelize_outermost(outer)
    _pack_weights(anchor, found, lanes)


def _tile_rows(group: StageGroup, found: DotProducts, target: Target) -> int:
    # Each filter takes a register for its weights and one in each row, and the data takes one more.
    fitting = (target.isa.registers - 1) // found.filters - 1
    is_dynamic = not isinstance(group.anchor.compute.shape[found.row_axis], int)
    most = max(min(fitting, group.sizes[found.row_axis], MAX_DYNAMIC_ROWS if is_dynamic else MAX_ROWS), 1)
    return group.choice("rows", most, *range(1, most))


def _pack_weights(anchor: Stage, found: DotProducts, lanes: int) -> None:
    """Stores the weights in the order that they are read: a vector along K for each filter in turn."""
    if found.filters == 1 and stride(found.weights, anchor.compute.reduce_axes[-1]) is ONE:
        return
    packed = anchor.cache_read(anchor.compute.loads.index(found.weights))
    if found.filters > 1:
        *taps, k, filters = packed.axes
        k_steps, k_lanes = packed.split(k, lanes)
        packed.store_as(*taps, k_steps, filters, k_lanes)
