"""The schedule of a product within a block: operands through shared memory, and a tile of sums in each thread."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.ir.contraction import contraction_of, is_weight
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.schedule import derived
from tilewright.schedule.gpu.spreading import (
    VECTOR_BYTES,
    can_pack,
    is_along_memory,
    main_load,
    mark,
    spread,
    vector_width,
)
from tilewright.schedule.gpu.tiles import MatmulProblem, MatmulTile
from tilewright.schedule.schedule import Axis, Stage
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Gpu

MIN_ROWS, MIN_COLUMNS, MIN_LENGTH = 4, 8, 8  # with fewer, too little is read twice to repay shared memory
RUN = 4  # neighbours that a thread reads from shared memory at once


class Roles(NamedTuple):
    """The positions of the axes that are tiled."""

    row: int
    column: int


def roles_in(compute: Compute) -> Roles | None:
    """None unless it is a product that is worth tiling."""
    found = contraction_of(compute)
    if found is None or not found.rows or len(compute.reduce_axes) != 1 or 0 in compute.shape:
        return None
    row, column = (max(axes[::-1], key=lambda axis: typical(axis.extent)) for axes in (found.rows, found.columns))
    sizes = (typical(axis.extent) for axis in (row, column, compute.reduce_axes[0]))
    is_large = all(size >= least for size, least in zip(sizes, (MIN_ROWS, MIN_COLUMNS, MIN_LENGTH), strict=True))
    return Roles(compute.axes.index(row), compute.axes.index(column)) if is_large else None


def matmul_problem(compute: Compute, roles: Roles, sizes: Sequence[int], gpu: Gpu) -> MatmulProblem:
    """Over a region of some sizes."""
    rows, columns = (sizes[n] for n in roles)
    dtypes = {load.dtype for load in compute.loads}
    contraction = contraction_of(compute)
    assert contraction is not None
    return MatmulProblem(
        math.prod(size for n, size in enumerate(sizes) if n not in roles),
        rows,
        columns,
        typical(compute.reduce_shape[0]),
        max(dtype.bytes for dtype in dtypes),
        compute.dtype.bytes,
        intrinsic_for(compute, contraction, gpu.intrinsics) is not None,
        gpu.shared_bytes,
    )


def schedule_block_matmul(
    stage: Stage, roles: Roles, product: MatmulProblem, tile: MatmulTile, threads: int, feeders: Collection[Buffer]
) -> None:
    """`feeders` are stages to compute on the way into shared memory."""
    packed = [_pack(stage, n, roles, tile, product.has_tensor_cores) for n in range(len(stage.compute.loads))]
    multiples = {roles.row: tile.rows, roles.column: tile.columns}
    stage.pad(*(multiples.get(n, 1) for n in range(len(stage.axes))), tile.step)
    copies = [_SharedCopy(stage, n, roles, is_packed) for n, is_packed in enumerate(packed)]
    for feeder in reversed(stage.schedule.stages):
        if feeder.buffer in feeders and any(copy.stage in stage.schedule.consumers(feeder) for copy in copies):
            feeder.compute_inline()
    steps, step = stage.split(stage.reduce_axes[0], tile.step)
    groups, length = stage.split(step, tile.step // tile.groups)
    (row_tiles, rows), (column_tiles, columns) = (stage.split(stage.axes[n], multiples[n]) for n in roles)
    outer = [*(axis for n, axis in enumerate(stage.axes) if n not in roles), row_tiles, column_tiles, steps]
    if product.has_tensor_cores:
        _for_tensor_cores(stage, outer, groups, length, rows, columns, tile)
    else:
        runs = {copy.role: 1 if copy.is_along_sum(product) else RUN for copy in copies}
        row_runs, down, row_run = _interleaved(stage, rows, tile.thread_rows, runs[roles.row])
        column_runs, across, column_run = _interleaved(stage, columns, tile.thread_columns, runs[roles.column])
        own = [length, row_runs, row_run, column_runs, column_run]
        stage.reorder(*outer, groups, down, across, *own)
        mark(stage, [groups, down, across], own, ())
    for copy in copies:
        copy.stage.compute_at(stage, steps)
        copy.spread(multiples[copy.role], product, tile, threads)


class _SharedCopy:
    """An operand in shared memory, where it lies the way that it came."""

    def __init__(self, product: Stage, number: int, roles: Roles, is_packed: bool) -> None:
        compute = product.compute
        used = derived.copy_of_load(compute, derived.with_padding(compute, compute.loads[number]))[1]
        self.role = next(n for n in roles if compute.axes[n] in used)
        self._own, self._summed = used.index(compute.axes[self.role]), _position(compute.reduce_axes[0], used)
        self.stage, self._is_packed = product.cache_read(number), is_packed

    def is_along_sum(self, product: MatmulProblem) -> bool:
        if self._is_packed:
            return product.has_tensor_cores
        load, own = main_load(self.stage.compute), self.stage.compute.axes[self._own]
        return self._summed is not None and (load is None or not is_along_memory(load, own))

    def spread(self, size: int, product: MatmulProblem, tile: MatmulTile, threads: int) -> None:
        stage, sizes = self.stage, {self._own: size} | ({} if self._summed is None else {self._summed: tile.step})
        order = list(sizes)[:: 1 if self.is_along_sum(product) else -1]
        others, loops = [axis for n, axis in enumerate(stage.axes) if n not in sizes], [stage.axes[n] for n in order]
        stage.store_as(*others, *loops)
        if self._is_packed:
            width = math.gcd(VECTOR_BYTES // stage.buffer.dtype.bytes, sizes[order[-1]])
        else:
            width = vector_width(stage.compute, stage.compute.axes[order[-1]], sizes[order[-1]])
        spread(stage, loops, [sizes[n] for n in order], threads, width, others)
        if tile.depth > 1:
            stage.pipeline(tile.depth)


def _position(axis: Expr, axes: Sequence[Expr]) -> int | None:
    return axes.index(axis) if axis in axes else None


def _pack(stage: Stage, number: int, roles: Roles, tile: MatmulTile, is_along_sum: bool) -> bool:
    """Puts a load in the order that it is read, if it is of weights. Tensor cores take neighbours along the sum."""
    compute = stage.compute
    load, k = compute.loads[number], compute.reduce_axes[0]
    if not is_weight(load) or k not in load.variables or not can_pack(compute, load):
        return False
    used = derived.copy_of_load(compute, load)[1]
    role, size = (roles.row, tile.rows) if compute.axes[roles.row] in used else (roles.column, tile.columns)
    packed, own, summed = stage.cache_read(number), used.index(compute.axes[role]), used.index(k)
    panels, columns = packed.split(packed.axes[own], size)
    steps, step = packed.split(packed.axes[summed], tile.step)
    others = (axis for n, axis in enumerate(packed.axes) if n not in (own, summed))
    packed.store_as(*others, panels, steps, *((columns, step) if is_along_sum else (step, columns)))
    return True


def _interleaved(stage: Stage, loop: Axis, count: int, run: int) -> tuple[Axis, Axis, Axis]:
    """Gives each thread `count` steps, in runs of neighbours: the loops over the runs, the threads and one run."""
    run = math.gcd(run, count)
    rest, inner = stage.split(loop, run)
    return *stage.split(rest, typical(loop.extent) // count), inner


def _for_tensor_cores(
    stage: Stage, outer: list[Axis], groups: Axis, length: Axis, rows: Axis, columns: Axis, tile: MatmulTile
) -> None:
    warps_down, rows = stage.split(rows, 8 * tile.thread_rows)
    row_tiles, rows = stage.split(rows, 16)
    row_pair, down = stage.split(rows, 8)
    warps_across, columns = stage.split(columns, 4 * tile.thread_columns)
    column_tiles, columns = stage.split(columns, 8)
    across, column_pair = stage.split(columns, 2)
    turns, dot = stage.split(length, 16)
    threads = [groups, warps_down, warps_across, down, across]
    stage.reorder(*outer, *threads, turns, row_tiles, column_tiles, dot, row_pair, column_pair)
    mark(stage, threads, [turns, row_tiles, column_tiles, row_pair, column_pair], ())
    stage.dot(dot)
