"""Packs a contraction's right operand into panels as wide as its register tile.

With panels of 16 columns, `b[k, j]` is stored at `[j // 16, k, j % 16]`, so a register tile reads its panel straight
through. For an instruction that sums 4 steps of K at once, it is stored at `[j // 16, k // 4, j % 16, k % 4]`.
"""

from __future__ import annotations

import itertools

from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import ONE
from tilewright.ir.indexing import typical
from tilewright.schedule.cpu.elementwise import schedule_elementwise
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level, Stage
from tilewright.target import Target

MIN_PARALLEL_ELEMENTS = 1 << 14  # of a copy that is worth sharing among the threads
ROWS_PER_TASK = 8


def pack_panels(
    anchor: Stage,
    contraction: Contraction,
    target: Target,
    *,
    width: int,
    k_group: int = 1,
    level: Level | None = None,
    fusion_tile_width: int | None = None,
) -> Stage:
    """Adds a stage that copies the right operand in the order that `anchor` reads it, and returns that stage.

    Args:
        anchor: The stage that computes the contraction.
        contraction: Its operands and axes.
        target: The processor.
        width: The columns in a panel.
        k_group: How many steps of K lie side by side in each column.
        level: Where the copy is made. Without one it is made before all else, which for weights is at compile time.
        fusion_tile_width: The columns in a fusion tile, if each such tile is to start a new panel.
    """
    packed = anchor.cache_read(anchor.compute.loads.index(contraction.right))
    if level is not None:
        packed.compute_at(level.stage, level.axis)

    *rows, column = packed.axes  # the rows are any batch axes, and then those of K
    fusion_tiles: list[Axis] = []
    if fusion_tile_width is not None:
        tiles, column = packed.split(column, fusion_tile_width)
        fusion_tiles = [tiles]
    panels, columns = packed.split(column, width)
    k_steps: list[Axis] = []
    if k_group > 1:
        rows[-1], steps = packed.split(rows[-1], k_group)
        k_steps = [steps]

    batch_rank = sum(axis in contraction.right.variables for axis in anchor.compute.axes[:-1])
    if level is not None or not contraction.has_weights:  # it is copied at run time
        # Several panels are best filled together, if that reads whole rows.
        is_by_rows = stride(contraction.right, anchor.compute.axes[-1]) is ONE and level is None
        if is_by_rows:
            row_blocks, block_rows = packed.split(rows[-1], ROWS_PER_TASK)
            outer, inner = [*rows[:-1], row_blocks], [block_rows, *fusion_tiles, panels]
        else:
            outer, inner = [*rows[:batch_rank], *fusion_tiles, panels], rows[batch_rank:]
        packed.reorder(*outer, *inner, *k_steps, columns)
        if k_steps:  # side by side in each vector of columns, so that they are stored as whole words
            vectors, lanes = packed.split(columns, target.lanes(INT32.bytes))
            packed.reorder(vectors, *k_steps, lanes)
            for loop in (vectors, *k_steps):
                packed.unroll(loop)
            packed.vectorize(lanes)
        elif is_by_rows:
            packed.vectorize(columns)
        else:
            _schedule_one_panel(packed, [*rows, columns], width, target)
        may_be_large = not isinstance(packed.buffer.size, int) or packed.buffer.size >= MIN_PARALLEL_ELEMENTS
        if level is None and target.threads > 1 and may_be_large:
            for loop in itertools.takewhile(lambda loop: loop.kind == "serial", packed.loops[: len(outer)]):
                packed.parallel(loop)

    layout = [*fusion_tiles, *rows[:batch_rank], panels, *rows[batch_rank:], columns, *k_steps]
    packed.store_as(*(leaf for axis in layout for leaf, _ in axis.leaves()))
    return packed


def _schedule_one_panel(packed: Stage, loops: list[Axis], width: int, target: Target) -> None:
    """Leaves the loops within a panel to the elementwise rule, which transposes in registers where that is needed."""
    sizes = [*map(typical, packed.buffer.shape[:-1]), width]
    group = StageGroup(packed, packed, loops, sizes, is_tiled=[True] * len(sizes), knobs=Knobs())
    schedule_elementwise(group, target)
