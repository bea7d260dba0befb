"""The choices of the matmul rule: the register tile, the loop order, the blocks of rows and of K, and the packing."""

from __future__ import annotations

import math
from typing import Literal

from tilewright.ir import polynomial, scalar
from tilewright.ir.contraction import stride
from tilewright.ir.dtypes import BFLOAT16
from tilewright.ir.expr import TYPICAL_SIZE, ZERO, index
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.ir.ragged import contraction_within_bounds, ragged_axes
from tilewright.schedule.cost.joined_rows import may_join_rows
from tilewright.schedule.cost.matrix_tiles import SIDE, matrix_tiles
from tilewright.schedule.cost.register_tiles import (
    MAX_ROWS,
    RegisterTile,
    equivalent_float_matmul,
    register_tiles,
    suits_squares,
)
from tilewright.schedule.cost.stages import MIN_PACKED_ROWS
from tilewright.schedule.cpu.stage_groups import StageGroup, has_many_registers
from tilewright.schedule.schedule import Stage
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

TASKS_PER_THREAD = 8
MIN_TASK_CYCLES = 8000
MAX_TILE_SLOWDOWN = 1.35  # against the best register tile, for another to be offered to the tuner
ROW_BLOCK_SHARE = 1 / 4  # of L2, for a block of the left operand
MIN_TILES_PER_BLOCK = 8
ROW_BLOCK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # offered to the tuner
MIN_REPEATED_COPIES = 3  # of the right operand, by different tasks, for one shared copy to be better
PANEL_SHARE = 1 / 3  # of L2, for the part of the right operand that is to stay there
TALL_RATIO = 4  # rows for each column, above which the left operand is the one to read only once
MAX_K_BLOCKS = 32
MIN_K_BLOCK = 64
MAX_SHORT_STEP = 16  # multiply-adds of a register tile
L1_WAYS = 8
L1_WAY_BYTES = 4096

# What the outer loops step through:
#   "panels": for each panel, all the rows. The right operand is read once.
#   "blocks": for each block of rows that fits in L2, all the panels. The left operand is read once.
#   "tiles":  for each register tile of rows, all the panels, which stay in L2 together.
LoopOrder = Literal["panels", "blocks", "tiles"]
LOOP_ORDERS: tuple[LoopOrder, ...] = ("panels", "blocks", "tiles")


class MatmulPlan:
    """The sizes of a contraction within its stage group, and the choices that follow from them."""

    def __init__(self, group: StageGroup, target: Target) -> None:
        compute = group.anchor.compute
        contraction = contraction_within_bounds(compute)
        assert contraction is not None
        self._group = group
        self._target = target
        self.contraction = contraction

        self.row_axes = [compute.axes.index(axis) for axis in contraction.rows]  # positions; the last is tiled
        self.has_dynamic_rows = bool(self.row_axes) and not isinstance(compute.shape[self.row_axes[-1]], int)
        self.height = group.sizes[self.row_axes[-1]] if self.row_axes else 1  # along the tiled axis
        if self.has_dynamic_rows and not group.is_tiled[self.row_axes[-1]]:
            most = index(compute.shape[self.row_axes[-1]]).hi
            self.height = int(min(max(self.height, TYPICAL_SIZE), most))
        self._m = self.height * math.prod(group.sizes[n] for n in self.row_axes[:-1])
        self.joins_rows = self._choose_to_join_rows()
        if self.joins_rows:
            self.height *= group.sizes[self.row_axes[-2]]
        self._n = group.sizes[-1]
        self._k = math.prod(map(typical, compute.reduce_shape))
        self._row_bytes = self._k * contraction.left.dtype.bytes
        self._column_bytes = self._k * contraction.right.dtype.bytes

        self.intrinsic = intrinsic_for(compute, contraction, target.fast_intrinsics)
        self.k_group = self._k_group()
        self.k_step = self.intrinsic.k_multiple(compute.reduce_shape[-1]) if self.intrinsic else self.k_group
        self.uses_tile_registers = self.intrinsic is not None and self.intrinsic.scope == "tile"
        self.tile = self._choose_register_tile()
        self.stacked_rows = self._choose_stacked_rows()
        self.is_packed_once = contraction.has_weights or self._choose_to_pack_once()
        self.order = self._choose_order()

    def choose_tiles_per_block(self) -> int | None:
        """Returns how many register tiles make a block of rows, or None if the rows need no blocks.

        A block is small enough to stay in cache and to give every thread several tasks.
        """
        row_tiles = ceil_div(self.height, self.tile.rows)
        most = row_tiles
        if self.order == "blocks":
            tile_bytes = max(self.tile.rows * self._row_bytes, 1)
            most = max(int(ROW_BLOCK_SHARE * self._target.l2_bytes) // tile_bytes, MIN_TILES_PER_BLOCK)
        if self._group.threads > 1:
            most = self._tiles_per_task(row_tiles, most)
        elif most >= row_tiles:
            return None
        if row_tiles == 0:
            return 1
        block_counts = (ceil_div(row_tiles, most), *ROW_BLOCK_COUNTS)
        return self._group.choice("block", *(ceil_div(row_tiles, count) for count in block_counts))

    def choose_k_block(self) -> int | None:
        """Returns how many steps of the first reduction axis make a K block, or None to take K whole.

        K is cut by default where a panel is too large to stay in L2 beside the next panel and the rows.
        """
        extent = self._group.anchor.compute.reduce_shape[0]
        if self.order == "tiles" or self.height <= self.tile.rows or self.k_group > 1 or self.joins_rows:
            return None
        if not isinstance(extent, int) or ragged_axes(self._group.anchor.compute):
            return None
        l1, l2 = self._target.l1_bytes, self._target.l2_bytes
        panel_bytes = self.tile.columns * self._column_bytes
        counts = [n for n in range(2, min(MAX_K_BLOCKS, self._k // MIN_K_BLOCK) + 1) if extent % n == 0]

        def length_nearest(block_bytes: float) -> int:
            return extent // min(counts, key=lambda count: abs(math.log(panel_bytes / count / block_bytes)))

        lengths = [length_nearest(size) for size in (l1, l1 / 2, 2 * l1, l2 / 4)] if counts else []
        overflows_l2 = panel_bytes > PANEL_SHARE * l2 and self.height * self._row_bytes > l2
        default = lengths[0] if lengths and overflows_l2 else None
        return self._group.choice("depth", default, None, *lengths)  # "depth" is the length of a K block

    def choose_to_unroll_taps(self) -> bool:
        """Returns whether to unroll the innermost axis of a convolution's window."""
        return self._group.switch("unroll taps", default=has_many_registers(self._target) or not self.rows_overlap)

    @property
    def k_unrolling(self) -> int:
        """The steps of K that are best unrolled.

        Where a step is short, as it always is with few registers, the loop's own instructions take a fair share of it.
        """
        if self.intrinsic or self.rows_overlap:
            return 1
        if has_many_registers(self._target):
            vectors = ceil_div(self.tile.columns, self._group.vector_lanes(self._target))
            return 2 if self.tile.rows * vectors <= MAX_SHORT_STEP else 1
        return 2 if self.has_dynamic_rows else 4

    @property
    def left_stage(self) -> Stage:
        """The stage that computes the left operand, which must not be an input of the kernel."""
        return self._group.anchor.schedule[self.contraction.left.value.name]

    @property
    def rows_overlap(self) -> bool:
        """Whether rows share elements across the innermost taps. Unrolling those would hold them in registers."""
        if not self.contraction.rows:
            return False
        tap, row = self._group.anchor.compute.reduce_axes[-1], self.contraction.rows[-1]
        steps = [polynomial.terms(i) for i in self.contraction.left.args]
        return any(abs(step[tap]) < self.tile.rows * abs(step[row]) for step in steps if tap in step and row in step)

    def _k_group(self) -> int:
        """Returns how many steps of K lie side by side in each column of a panel."""
        if self.intrinsic:
            return self.intrinsic.k_group
        # Two bfloat16 in a word are each one shift or mask away from a float32.
        right, k = self.contraction.right, self._group.anchor.compute.reduce_axes[-1]
        has_bfloat16_weights = self.contraction.has_weights and right.dtype is BFLOAT16
        return 2 if has_bfloat16_weights and k in right.variables and scalar.mod(k.extent, 2) is ZERO else 1

    def _choose_register_tile(self) -> RegisterTile:
        group = self._group
        tiles = self._register_tiles()
        if not isinstance(group.anchor.compute.shape[-1], int):  # the last panel is half empty, on average
            tiles.sort(key=lambda tile: tile.cycles * (1 + tile.columns / 2 / max(self._n, 1)))
        slowest = MAX_TILE_SLOWDOWN * tiles[0].cycles
        by_shape = {(tile.rows, tile.columns): tile for tile in tiles if tile.cycles <= slowest}
        return by_shape[group.choice("tile", *by_shape)]

    def _register_tiles(self) -> list[RegisterTile]:
        group = self._group
        if self.intrinsic and self.uses_tile_registers:
            steps = self._k // self.k_step
            return matrix_tiles(self.height, self._n, steps, self.intrinsic, whole_panels=group.is_tiled[-1])
        lanes = self._target.lanes(group.anchor.compute.dtype.lane_bytes)
        k, target = equivalent_float_matmul(self._k, self.intrinsic, self._target)
        tiles = register_tiles(
            self.height, self._n, k, lanes, target, max_rows=self._max_tile_rows(), whole_panels=group.is_tiled[-1]
        )
        if self.intrinsic and self.intrinsic.scope == "square":
            return [tile for tile in tiles if suits_squares(tile, self.height, lanes, target.isa)]
        return tiles

    def _choose_to_join_rows(self) -> bool:
        """Returns whether to fuse the last two row axes, which `cost/joined_rows.py` explains."""
        group, anchor = self._group, self._group.anchor
        if anchor.compute_level is None or anchor.store_level is not None:
            return False
        computes = {stage.buffer: stage.compute for stage in anchor.schedule.stages}
        if not may_join_rows(anchor.buffer, computes, self._target) or group.sizes[self.row_axes[-2]] == 1:
            return False
        left = self.left_stage
        is_in_same_tile = left.compute_level == anchor.compute_level and left.store_level is None
        return is_in_same_tile and left.storage is None and group.switch("join rows", default=True)

    def _choose_stacked_rows(self) -> int:
        """Returns how many steps of the row axis before the last, such as an image's height, go in a register tile.

        It is two where a tile's rows fill only one tile register, as each load of weights then serves twice as many.
        """
        if not self.intrinsic or not self.uses_tile_registers or self.tile.rows > self.intrinsic.m:
            return 1
        has_more_rows = len(self.row_axes) > 1 and self._group.sizes[self.row_axes[-2]] > 1
        return self._group.choice("stacked rows", SIDE, 1) if has_more_rows else 1

    def _max_tile_rows(self) -> int:
        """Limits a tile whose rows are a multiple of 2 KB apart, as they crowd a set of L1, or a dynamic distance
        apart, as each then needs a pointer of its own."""
        if not self.row_axes or self.has_dynamic_rows:
            return L1_WAYS
        left = self.contraction.left
        row_stride = stride(left, self.contraction.rows[-1])
        if row_stride is None or not row_stride.is_const:
            return L1_WAYS
        rows_collide = row_stride.value * left.dtype.bytes % (L1_WAY_BYTES // 2) == 0
        return L1_WAYS if rows_collide else MAX_ROWS

    def _choose_to_pack_once(self) -> bool:
        """Returns whether to pack the right operand as weights are, since many tasks would each make a copy."""
        group, contraction = self._group, self.contraction
        all_rows = math.prod(typical(axis.extent) for axis in contraction.rows)
        is_kernel_input = contraction.right.value in group.consumer.schedule.kernel.operands
        if not is_kernel_input or all_rows < MIN_PACKED_ROWS:
            return False
        is_tall = all_rows > self._n and not contraction.batch
        return group.switch("pack once", default=is_tall or all_rows >= MIN_REPEATED_COPIES * self.height)

    def _choose_order(self) -> LoopOrder:
        is_tiled_both_ways = self._m > self.tile.rows and self._n > self.tile.columns
        alternatives = LOOP_ORDERS if self.is_packed_once and is_tiled_both_ways else ()
        return self._group.choice("order", self._default_order(), *alternatives)

    def _default_order(self) -> LoopOrder:
        """Returns the order that reads the larger operand once, with each thread taking a part of it."""
        if not self.is_packed_once or self._m <= self._n:
            return "panels"
        if self._n * self._column_bytes <= PANEL_SHARE * self._target.l2_bytes:
            return "tiles"
        return "panels" if self._m <= TALL_RATIO * self._n else "blocks"

    def _tiles_per_task(self, row_tiles: int, most: int) -> int:
        """Lowers `most` until each thread has several tasks, but keeps a task long enough to repay starting it."""
        group = self._group
        parallel_panels = 1 if self.order == "tiles" else ceil_div(self._n, self.tile.columns)
        other_steps = math.prod(size for n, size in enumerate(group.sizes[:-1]) if n != self.row_axes[-1])
        balanced = row_tiles * other_steps * parallel_panels // (TASKS_PER_THREAD * group.threads)
        least = MIN_TASK_CYCLES * row_tiles * parallel_panels / max(self.tile.cycles, 1)
        if not self.is_packed_once:  # the task must also repay its own copy of the panel
            least = max(least, 2 * MIN_PACKED_ROWS / self.tile.rows)
        return max(min(most, balanced), math.ceil(least), 1)
