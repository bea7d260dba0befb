"""The default schedule of a contraction: register tiles, which walk down a packed panel of columns."""

from __future__ import annotations

import math

from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.cost import arithmetic
from tilewright.ir.expr import ONE, TYPICAL_SIZE, Expr
from tilewright.ir.indexing import typical
from tilewright.schedule.schedule import Axis, Stage
from tilewright.schedule.tiles import MAX_ROWS, Tile, register_tile
from tilewright.schedule.units import Unit
from tilewright.schedule.vectors import LIGHT, pack_strided_weights, schedule_vectors
from tilewright.target import Target

TASKS_PER_THREAD = 8
MIN_TASK_CYCLES = 8000
MIN_PACKED_ROWS = 32  # fewer do not repay a copy of the other operand at run time
CACHE_WAYS, WAY_BYTES = 8, 4096


def schedule_contraction(unit: Unit, contraction: Contraction, target: Target) -> None:
    host, anchor = unit.host, unit.anchor
    axes = anchor.compute.axes
    column = len(axes) - 1
    row = axes.index(contraction.rows[-1]) if contraction.rows else None
    other_rows = [axes.index(axis) for axis in contraction.rows[:-1]]
    batch = [unit.loops[n] for n in range(column) if n != row and n not in other_rows]
    is_open = row is not None and not isinstance(axes[row].extent, int)
    rows = (
        1
        if row is None
        else max(unit.sizes[row], TYPICAL_SIZE)
        if is_open and not unit.is_cut[row]
        else unit.sizes[row]
    )
    all_rows = rows * math.prod(unit.sizes[n] for n in other_rows)
    depth = math.prod(map(typical, anchor.compute.reduce_shape))
    tile = register_tile(
        rows,
        unit.sizes[column],
        depth,
        target.lanes(anchor.buffer.dtype.bytes),
        target,
        MAX_ROWS if row is None else _max_rows(contraction.left, axes[row], is_open),
        unit.is_cut[column],
    )

    panels, columns = host.split(unit.loops[column], tile.columns)
    blocks, tiles, inside = [unit.loops[n] for n in other_rows], [], {column: columns}
    if row is not None:
        row_tiles, tile_rows = host.split(unit.loops[row], tile.rows)
        tiles, inside = [row_tiles], {row: tile_rows, column: columns}
        if unit.threads > 1 or all_rows > unit.sizes[column]:
            row_blocks, tiles[0] = host.split(row_tiles, _tiles_per_block(unit, contraction, tile, rows, depth, target))
            blocks.append(row_blocks)
    # Whichever operand is larger is read once, each thread taking its own part of it.
    left_size, right_size = (typical(load.value.size) for load in (contraction.left, contraction.right))
    fits = right_size * contraction.right.dtype.bytes <= target.l2_bytes // 2
    by_panel = all_rows <= unit.sizes[column] if fits else right_size >= left_size or all_rows <= 4 * unit.sizes[column]
    shared = [*batch, panels, *blocks] if by_panel else [*batch, *blocks, panels]
    unit.finish_tile(shared + tiles, inside, not is_open and arithmetic(host.compute.body) <= LIGHT)
    for loop in shared if unit.threads > 1 else ():
        host.parallel(loop)
    if len(anchor.reduce_axes) > 1 and anchor.reduce_axes[-1].extent in (2, 3, 4):
        anchor.unroll(anchor.reduce_axes[-1])

    if host is not anchor:
        pack_strided_weights(host)
    read = anchor.compute.loads.index(contraction.right)
    if contraction.has_weights:
        batched = sum(axis in contraction.right.variables for axis in axes[:column])
        packed = anchor.cache_read(read)
        _pack_weights(packed, batched, unit.sizes[column] if unit.is_cut[column] else None, tile)
        if by_panel or not fits:
            anchor.prefetch(packed, host, panels)
    elif rows >= MIN_PACKED_ROWS or (rows > tile.rows and stride(contraction.right, axes[column]) is not ONE):
        packed = anchor.cache_read(read)
        packed.compute_at(host, shared[-1])
        sizes = [*map(typical, packed.buffer.shape[:-1]), tile.columns]
        schedule_vectors(Unit(packed, packed, list(packed.axes), sizes, [True] * len(sizes)), target)


def _max_rows(left: Expr, row: Expr, is_open: bool) -> int:
    """Rows a multiple of 4 KB apart share a set of the first cache, and rows an unknown way apart need a pointer each."""
    step = stride(left, row)
    if is_open or step is None or not step.is_const:
        return CACHE_WAYS
    return CACHE_WAYS if step.value * left.dtype.bytes % (WAY_BYTES // 2) == 0 else MAX_ROWS


def _tiles_per_block(unit: Unit, contraction: Contraction, tile: Tile, rows: int, depth: int, target: Target) -> int:
    """Few enough that a block of rows stays in cache and every thread has several tasks; then evened out."""
    row_tiles, panels = -(-rows // tile.rows), -(-unit.sizes[-1] // tile.columns)
    strips = (
        math.prod(unit.sizes[:-1]) // max(unit.sizes[unit.anchor.compute.axes.index(contraction.rows[-1])], 1) * panels
    )
    cached = target.l2_bytes // 4 // max(tile.rows * depth * contraction.left.dtype.bytes, 1)
    shared = row_tiles * strips // (TASKS_PER_THREAD * unit.threads) if unit.threads > 1 else row_tiles
    least = MIN_TASK_CYCLES * row_tiles * panels / max(tile.cycles, 1)
    if not contraction.has_weights:
        least = max(least, 2 * MIN_PACKED_ROWS / tile.rows)
    count = max(min(max(cached, 8), shared), math.ceil(least), 1)
    return -(-row_tiles // -(-row_tiles // count)) if row_tiles else 1


def _pack_weights(packed: Stage, batched: int, band: int | None, tile: Tile) -> None:
    """Stores the weights in the order that they are read, so that each panel is followed by the next."""
    *others, column = packed.axes
    bands: list[Axis] = []
    if band is not None:
        outer, column = packed.split(column, band)
        bands = [outer]
    panels, columns = packed.split(column, tile.columns)
    packed.store_as(*bands, *others[:batched], panels, *others[batched:], columns)
