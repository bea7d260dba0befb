"""The rule for a reduction that runs only where an unlikely condition, its gate, holds.

Winograd's direct fallback is one. It seldom runs, so short code matters most: it gets one small register tile, within
which the gate is the same.
"""

from __future__ import annotations

from tilewright.ir.cost import gate_of
from tilewright.schedule.cpu.stage_groups import StageGroup, TileLoops
from tilewright.target import Target

TILE_ROWS = 4
TILE_VECTORS = 2


def is_gated(group: StageGroup) -> bool:
    return gate_of(group.anchor.compute) is not None


def schedule_gated(group: StageGroup, target: Target) -> None:
    consumer, compute = group.consumer, group.anchor.compute
    gate = gate_of(compute)
    assert gate is not None
    outer = group.loops[:-1]
    column = len(outer)
    tile: TileLoops = {}
    if outer and compute.axes[-2] not in gate.variables:
        outer[-1], tile[column - 1] = consumer.split(outer[-1], TILE_ROWS)
    column_tiles, tile[column] = consumer.split(group.loops[column], TILE_VECTORS * group.vector_lanes(target))
    group.place_register_tile([*outer, column_tiles], tile)
    group.parallelize_outermost(outer)
