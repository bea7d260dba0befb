"""Estimates the register tiles of a contraction that uses tile registers, with the rates of Sapphire Rapids.

An instruction takes a cycle for each row of its sums, however many steps of K it has. Each step of a 32 x 32 tile thus
takes 64 cycles, and loads 4 KB. That is more than L2 gives, so the loads mostly set the pace.
"""

from __future__ import annotations

import numpy as np

from tilewright.ir.integers import ceil_div
from tilewright.ir.intrinsics import Intrinsic
from tilewright.schedule.cost.register_tiles import Counts, RegisterTile

SIDE = 2  # registers along each side of a register tile, whose operands take the other four
LATENCY = 36  # cycles between two instructions on the same sums
CYCLES_PER_LOADED_ROW = 1.3
CYCLES_PER_STORED_ROW = 1
TILE_OVERHEAD = 60  # cycles to fill and drain the unit
CONFIGURE_CYCLES = 200


def matrix_tiles(
    rows: int, columns: int, steps: int, intrinsic: Intrinsic, *, whole_panels: bool
) -> list[RegisterTile]:
    """Does what `register_tiles` does, for a matmul that takes `steps` instructions along K."""
    assert intrinsic.n is not None
    most, rows = SIDE * intrinsic.m, max(rows, 1)
    even_heights = (ceil_div(rows, count) for count in range(ceil_div(rows, most), ceil_div(rows, most) + 4))
    heights = dict.fromkeys(min(height, rows) for height in (most, *even_heights, intrinsic.m))
    is_narrow = columns <= intrinsic.n or (whole_panels and ceil_div(columns, intrinsic.n) % SIDE != 0)
    width = intrinsic.n * (1 if is_narrow else SIDE)
    tiles = [RegisterTile(height, width, float(_cycles(rows, columns, steps, intrinsic, height))) for height in heights]
    return sorted(tiles, key=lambda tile: tile.cycles)


def matrix_cycles(rows: Counts, columns: Counts, steps: int, intrinsic: Intrinsic) -> Counts:
    """Returns the cycles that such a matmul takes in tiles of even height."""
    return _cycles(rows, columns, steps, intrinsic, ceil_div(rows, ceil_div(rows, SIDE * intrinsic.m)))


def _cycles(rows: Counts, columns: Counts, steps: int, intrinsic: Intrinsic, height: Counts) -> Counts:
    assert intrinsic.n is not None
    full_tiles, last_height = np.divmod(rows, height)
    full_panels, last_width = np.divmod(ceil_div(columns, intrinsic.n), SIDE)

    def tile(height: Counts, width: int) -> Counts:
        loads = (height + width * intrinsic.m) * CYCLES_PER_LOADED_ROW
        step = np.maximum(np.maximum(height * width, loads), LATENCY)
        return steps * step + height * width * CYCLES_PER_STORED_ROW + TILE_OVERHEAD

    def panel(width: int) -> Counts:
        return full_tiles * tile(height, width) + (last_height > 0) * (tile(last_height, width) + 2 * CONFIGURE_CYCLES)

    return full_panels * panel(SIDE) + last_width * panel(1)
