"""Copies of a contraction's right operand, in panels as wide as its register tile."""

from __future__ import annotations

from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.expr import ONE
from tilewright.ir.indexing import typical
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.cpu.vectors import schedule_elementwise
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level, Stage
from tilewright.target import Target

MIN_SHARED_ELEMENTS = 1 << 14  # of a copy that is worth sharing among the threads


def pack_panels(
    anchor: Stage,
    contraction: Contraction,
    shape: tuple[int, int],
    level: Level | None,
    fusion_tile: int | None,
    target: Target,
) -> Stage:
    """A copy in the order that it is read, each panel followed by the next, and starting afresh with each `fusion_tile` of
    columns. Without a level it is made before all else: for weights, at compile time.

    `shape` is a panel's width, and how many steps of the sum are neighbours in each of its columns.
    """
    width, neighbours = shape
    packed = anchor.cache_read(anchor.compute.loads.index(contraction.right))
    if level is not None:
        packed.compute_at(level.stage, level.axis)
    *others, column = packed.axes
    fusion_tiles: list[Axis] = []
    if fusion_tile is not None:
        *fusion_tiles, column = packed.split(column, fusion_tile)
    panels, columns = packed.split(column, width)
    steps: list[Axis] = []
    if neighbours > 1:
        others[-1], *steps = packed.split(others[-1], neighbours)
    if level is not None or not contraction.has_weights:
        # Several panels are best filled together, if that reads whole rows.
        is_by_rows = stride(contraction.right, anchor.compute.axes[-1]) is ONE and level is None
        outer = [*others, *fusion_tiles, panels] if is_by_rows else [*fusion_tiles, panels, *others]
        packed.reorder(*outer, *steps, columns)
        if steps or is_by_rows:
            packed.vectorize(columns)
        else:
            sizes = [*map(typical, packed.buffer.shape[:-1]), width]
            schedule_elementwise(
                StageGroup(packed, packed, [*others, columns], sizes, [True] * len(sizes), Knobs()), target
            )
        is_shared = level is None and target.threads > 1 and typical(packed.buffer.size) >= MIN_SHARED_ELEMENTS
        for loop in (others if is_by_rows else (*fusion_tiles, panels)) if is_shared else ():
            packed.parallel(loop)
    batched = sum(axis in contraction.right.variables for axis in anchor.compute.axes[:-1])
    order = [*fusion_tiles, *others[:batched], panels, *others[batched:], columns, *steps]
    packed.store_as(*(leaf for axis in order for leaf, _ in axis.leaves()))
    return packed
