"""The rule for a matmul that has a launch of its own: each block computes one tile of the result."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.ragged import contraction_within_bounds
from tilewright.schedule.derived import can_pad
from tilewright.schedule.gpu.block_matmul import MatmulAxes, schedule_block_matmul, tile_shape
from tilewright.schedule.gpu.elementwise import schedule_per_thread
from tilewright.schedule.gpu.reductions import split_reduction
from tilewright.schedule.gpu.spreading import spread_over_blocks
from tilewright.schedule.gpu.stage_groups import GpuStageGroup
from tilewright.schedule.gpu.tiles import MatmulProblem, has_tile
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Gpu

MIN_ROWS, MIN_COLUMNS, MIN_K = 4, 8, 8  # with fewer, too little is read twice to repay shared memory


def matmul_axes(compute: Compute) -> MatmulAxes | None:
    """Returns the axes to tile, or None unless the compute is a matmul that is worth tiling."""
    contraction = contraction_within_bounds(compute)
    if contraction is None or not contraction.rows or len(compute.reduce_axes) != 1 or 0 in compute.shape:
        return None
    if not can_pad(compute):
        return None
    row, column = _longest(contraction.rows), _longest(contraction.columns)
    k = compute.reduce_axes[0]
    if typical(row.extent) < MIN_ROWS or typical(column.extent) < MIN_COLUMNS or typical(k.extent) < MIN_K:
        return None
    return MatmulAxes(compute.axes.index(row), compute.axes.index(column))


def _longest(axes: Sequence[Expr]) -> Expr:
    """Returns the longest axis, and the innermost of equals."""
    return max(reversed(axes), key=lambda axis: typical(axis.extent))


def matmul_problem(compute: Compute, axes: MatmulAxes, region: Sequence[int], gpu: Gpu) -> MatmulProblem:
    """Describes the matmul that computes a region of this shape."""
    contraction = contraction_within_bounds(compute)
    assert contraction is not None
    return MatmulProblem(
        batch=math.prod(size for position, size in enumerate(region) if position not in axes),
        rows=region[axes.row],
        columns=region[axes.column],
        k_extent=typical(compute.reduce_shape[0]),
        operand_bytes=max(load.dtype.bytes for load in compute.loads),
        accumulator_bytes=compute.dtype.bytes,
        has_tensor_cores=intrinsic_for(compute, contraction, gpu.intrinsics) is not None,
        shared_bytes=gpu.shared_bytes,
    )


def is_tiled_matmul(group: GpuStageGroup) -> bool:
    axes = matmul_axes(group.anchor.compute)
    return axes is not None and has_tile(_whole_problem(group, axes), group.gpu)


def schedule_tiled_matmul(group: GpuStageGroup) -> None:
    axes = matmul_axes(group.anchor.compute)
    assert axes is not None
    problem = _whole_problem(group, axes)
    tile = group.knobs.matmul_tile(group.anchor, problem)
    if tile.split_k > 1:
        partial = split_reduction(group.anchor, problem.k_extent // tile.split_k)
        schedule_per_thread(group)  # adds up the partial results, and runs the epilogue
        group = group.of(partial)
        axes = MatmulAxes(axes.row + 1, axes.column + 1)  # after the new first axis

    matmul = group.separate_anchor()
    shape = tile_shape(group.consumer, axes, tile)
    # Rows go innermost, so that the blocks which read one panel of weights are neighbours.
    batch = [position for position in range(len(shape)) if position not in axes]
    block_loop = spread_over_blocks(group.consumer, shape, shape, tile.threads, order=[*batch, axes.column, axes.row])
    matmul.compute_at(group.consumer, block_loop)
    schedule_block_matmul(matmul, axes, tile, tile.threads, group.feeders, tensor_cores=problem.has_tensor_cores)


def _whole_problem(group: GpuStageGroup, axes: MatmulAxes) -> MatmulProblem:
    compute = group.anchor.compute
    problem = matmul_problem(compute, axes, [typical(size) for size in compute.shape], group.gpu)
    return problem._replace(may_split_k=isinstance(compute.reduce_shape[0], int))
