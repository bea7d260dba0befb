"""The rule for a contraction: register tiles, each of which walks down a packed panel of columns.

With a register tile of 6 x 16 and the loop order "panels", `c[i, j] = sum of a[i, k] * b[k, j]` becomes:

    parallel for each panel of 16 columns:
        parallel for each block of rows:
            for each tile of 6 rows in the block:
                for k:
                    sums[0:6, 0:16] += a[the tile's rows, k] * packed_b[panel, k, 0:16]
                apply the epilogue to the sums, and store them

`matmul_plan.py` makes the choices, and this module takes the steps.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.ir.contraction import stride
from tilewright.ir.expr import ONE
from tilewright.ir.integers import round_up
from tilewright.ir.ragged import contraction_within_bounds, ragged_axes
from tilewright.schedule.cost.loop_nests import Counts
from tilewright.schedule.cost.packed_operands import packed_counts
from tilewright.schedule.cost.stages import MIN_PACKED_ROWS
from tilewright.schedule.cpu.matmul_plan import MatmulPlan
from tilewright.schedule.cpu.packing import pack_panels
from tilewright.schedule.cpu.stage_groups import StageGroup, TileLoops
from tilewright.schedule.cpu.strided_weights import pack_strided_weights
from tilewright.schedule.cpu.tiling import space_of
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

MIN_VECTOR_FILL = 0.85
UNROLLED_TAP_COUNTS = (2, 3, 4)  # the widths of a convolution's window that may be unrolled whole


def is_matmul(group: StageGroup) -> bool:
    """Returns whether a group is a contraction whose last axis is a column axis, so that vectors can run along it."""
    compute = group.anchor.compute
    contraction = contraction_within_bounds(compute)
    return contraction is not None and contraction.columns[-1] is compute.axes[-1]


def estimate_matmul(group: StageGroup, target: Target) -> Counts:
    """Counts the rule as the tiling that it comes to over a packed operand, plus the work of packing that."""
    plan = MatmulPlan(replace(group, knobs=Knobs()), target)
    space = space_of(group, target)
    tile = [1] * len(space.sizes)
    tile[space.rank - 1] = plan.tile.columns
    tile[-1] = math.gcd(space.sizes[-1], plan.k_unrolling)
    if plan.row_axes:
        tile[plan.row_axes[-1]] = plan.tile.rows
    is_copied = not plan.contraction.has_weights and (plan.is_packed_once or _repays_packing(group, plan))
    copied = {group.anchor.compute.loads.index(plan.contraction.right): space.rank - 1} if is_copied else {}
    return packed_counts(space, tile, copied, is_copied_by_panel=not plan.is_packed_once)


def is_plain_matmul(group: StageGroup, target: Target) -> bool:
    """Whether the rule packs an operand, fills its vectors and has a long innermost loop. No other then does better."""
    plan = MatmulPlan(replace(group, knobs=Knobs()), target)
    columns = group.sizes[-1]
    fills_vectors = columns >= MIN_VECTOR_FILL * round_up(columns, group.vector_lanes(target))
    is_packed = plan.is_packed_once or plan.height >= MIN_PACKED_ROWS
    return is_packed and fills_vectors and not plan.rows_overlap


def has_matrix_instruction(group: StageGroup, target: Target) -> bool:
    compute = group.anchor.compute
    contraction = contraction_within_bounds(compute)
    return contraction is not None and intrinsic_for(compute, contraction, target.fast_intrinsics) is not None


def schedule_matmul(group: StageGroup, target: Target) -> None:
    plan = MatmulPlan(group, target)
    consumer = group.consumer
    batch = [loop for n, loop in enumerate(group.loops[:-1]) if n not in plan.row_axes]
    panels, tile_columns = consumer.split(group.loops[-1], plan.tile.columns)
    row_blocks, row_tiles, tile = _split_rows(group, plan)
    tile[len(group.loops) - 1] = tile_columns

    if plan.order == "panels":
        outer, inner = [*batch, panels, *row_blocks], row_tiles
    elif plan.order == "blocks":
        outer, inner = [*batch, *row_blocks, panels], row_tiles
    else:
        outer, inner = [*batch, *row_blocks], [*row_tiles, panels]

    k_block = plan.choose_k_block()
    if k_block is None:
        may_unroll = not plan.has_dynamic_rows and not plan.uses_tile_registers
        group.place_register_tile(outer + inner, tile, may_unroll_epilogue=may_unroll)
        each_panel = Level(consumer, panels)
    else:
        k_blocks = group.place_k_blocks(outer, row_tiles[0], tile, k_block)
        each_panel = Level(group.anchor, k_blocks)
    group.parallelize(outer)
    _schedule_k_loop(group, plan)

    if consumer is not group.anchor:
        pack_strided_weights(consumer)
    if plan.is_packed_once:
        _pack_once(group, plan, each_panel, target)
    else:
        task = outer[-1] if group.threads > 1 and outer else panels
        _pack_in_each_task(group, plan, Level(consumer, task), target)


def _split_rows(group: StageGroup, plan: MatmulPlan) -> tuple[list[Axis], list[Axis], TileLoops]:
    """Returns the loops over blocks of rows, over the tiles in a block, and within a tile. Any may be empty."""
    if not plan.row_axes:
        return [], [], {}
    *outer_axes, tiled_axis = plan.row_axes
    blocks = [group.loops[n] for n in outer_axes]
    tile: TileLoops = {}
    if plan.stacked_rows > 1:
        blocks[-1], tile[outer_axes[-1]] = group.consumer.split(blocks[-1], plan.stacked_rows)
    rows = group.loops[tiled_axis]
    if plan.joins_rows:
        rows = group.anchor.fuse(blocks.pop(), rows)
        for stage in (plan.left_stage, group.anchor):
            stage.store_densely(stage.axes[-2])
    tiles, tile[tiled_axis] = group.consumer.split(rows, plan.tile.rows)
    tiles_per_block = plan.choose_tiles_per_block()
    if tiles_per_block is not None:
        block, tiles = group.consumer.split(tiles, tiles_per_block)
        blocks.append(block)
    return blocks, [tiles], tile


def _schedule_k_loop(group: StageGroup, plan: MatmulPlan) -> None:
    """Gives the innermost steps of the sum to a matrix instruction, or unrolls them."""
    anchor = group.anchor
    k = anchor.reduce_axes[-1]
    if plan.intrinsic:
        _, steps = anchor.split(k, plan.k_step)
        *others, vector = anchor.loops
        others.remove(steps)
        anchor.reorder(*others, steps, vector)
        anchor.dot(steps)
    elif plan.k_group > 1:
        _, steps = anchor.split(k, plan.k_group)
        anchor.unroll(steps)
    elif len(anchor.reduce_axes) > 1 and k.extent in UNROLLED_TAP_COUNTS and plan.choose_to_unroll_taps():
        anchor.unroll(k)

    group.unroll_reduction(preferred=plan.k_unrolling)


def _pack_once(group: StageGroup, plan: MatmulPlan, each_panel: Level, target: Target) -> None:
    """Packs all of the right operand beforehand, and prefetches each panel while the one before is in use."""
    packed = pack_panels(
        group.anchor,
        plan.contraction,
        target,
        width=plan.tile.columns,
        k_group=plan.k_group,
        fusion_tile_width=group.sizes[-1] if group.is_tiled[-1] else None,
    )
    walks_whole_panels = plan.order != "tiles" and not ragged_axes(group.anchor.compute)
    if group.switch("prefetch", default=walks_whole_panels and group.around_l1_tiles is None):
        group.anchor.prefetch(packed, each_panel.stage, each_panel.axis)


def _pack_in_each_task(group: StageGroup, plan: MatmulPlan, task: Level, target: Target) -> None:
    """Has each task pack the columns that it reads, if enough rows use the copy to repay it."""
    right = plan.contraction.right
    serves_many_l1_tiles = (
        group.around_l1_tiles is not None
        and right.value not in group.in_l1_tiles
        and bool(plan.row_axes)
        and group.is_tiled[plan.row_axes[-1]]
    )
    is_repaid = serves_many_l1_tiles or _repays_packing(group, plan)
    if group.switch("pack", default=plan.intrinsic is not None or is_repaid):
        level = group.around_l1_tiles if serves_many_l1_tiles else task
        pack_panels(group.anchor, plan.contraction, target, width=plan.tile.columns, k_group=plan.k_group, level=level)


def _repays_packing(group: StageGroup, plan: MatmulPlan) -> bool:
    is_strided = stride(plan.contraction.right, group.anchor.compute.axes[-1]) is not ONE
    return plan.height >= MIN_PACKED_ROWS or (plan.height > 1 and is_strided)
