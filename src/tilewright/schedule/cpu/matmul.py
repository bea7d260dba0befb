"""The default schedule of a contraction: register tiles, which walk down a packed panel of columns."""

from __future__ import annotations

import math

from tilewright.ir import scalar
from tilewright.ir.contraction import Contraction, contraction_of, stride
from tilewright.ir.dtypes import BFLOAT16
from tilewright.ir.expr import ONE, TYPICAL_SIZE, ZERO
from tilewright.ir.indexing import typical
from tilewright.schedule.cost.register_tiles import MAX_ROWS, in_steps, register_tiles
from tilewright.schedule.cpu.packing import pack_panels
from tilewright.schedule.cpu.stage_groups import StageGroup
from tilewright.schedule.cpu.vectors import pack_strided_weights
from tilewright.schedule.schedule import Axis, Level
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

TASKS_PER_THREAD = 8
MIN_TASK_CYCLES = 8000
TILE_LEEWAY = 1.35  # tiles expected to be slower than the best by more than this are not offered
MIN_BLOCK_TILES = 8
MIN_PACKED_ROWS = 32  # fewer do not repay a copy of the other operand at run time
MIN_SHARED_COPIES = 3
LARGEST_PANEL = 1 / 3  # of the second cache
MAX_PASSES, MIN_PASS_DEPTH = 32, 64
CACHE_WAYS, WAY_BYTES = 8, 4096


def is_matmul(group: StageGroup) -> bool:
    """Whether a group is a contraction whose last axis is one of its columns, so that vectors can run along those."""
    compute = group.anchor.compute
    contraction = contraction_of(compute)
    return contraction is not None and contraction.columns[-1] is compute.axes[-1]


def schedule_matmul(group: StageGroup, target: Target) -> None:
    contraction = contraction_of(group.anchor.compute)
    assert contraction is not None
    product = _MatmulPlan(group, contraction, target)
    consumer = group.consumer
    panels, tile_columns = consumer.split(group.loops[-1], product.tile.columns)
    inside = {len(group.loops) - 1: tile_columns}
    blocks, tiles = [group.loops[n] for n in product.rows[:-1]], []
    if product.rows:
        row_tiles, tile_rows = consumer.split(group.loops[product.rows[-1]], product.tile.rows)
        inside, tiles = {product.rows[-1]: tile_rows, **inside}, [row_tiles]
        if (count := product.tiles_per_block()) is not None:
            row_blocks, tiles[0] = consumer.split(row_tiles, count)
            blocks.append(row_blocks)
    batch = [loop for n, loop in enumerate(group.loops[:-1]) if n not in product.rows]
    shared, private = {
        "panels": ([*batch, panels, *blocks], tiles),
        "blocks": ([*batch, *blocks, panels], tiles),
        "tiles": ([*batch, *blocks], [*tiles, panels]),
    }[product.order]
    if (depth := product.k_block_length()) is None:
        group.finish_tile(shared + private, inside, not product.is_dynamic)
        step = Level(consumer, panels)
    else:
        passes = group.finish_in_k_blocks(shared, tiles[0], inside, depth)
        step = Level(group.anchor, passes)
    anchor = group.anchor
    for loop in shared if group.threads > 1 else ():
        consumer.parallel(loop)
    if product.intrinsic:
        steps = anchor.split(anchor.reduce_axes[-1], product.intrinsic.k)[1]
        anchor.reorder(*(loop for loop in anchor.loops[:-1] if loop is not steps), steps, anchor.loops[-1])
        anchor.dot(steps)
    elif product.neighbours > 1:
        anchor.unroll(anchor.split(anchor.reduce_axes[-1], product.neighbours)[1])
    elif len(anchor.reduce_axes) > 1 and anchor.reduce_axes[-1].extent in (2, 3, 4) and product.unrolls_taps():
        anchor.unroll(anchor.reduce_axes[-1])
    # With few registers a step is short, and the loop's own instructions and its prefetch take a fair share of it.
    usual = 1 if target.isa.registers > 16 or product.intrinsic else 2 if product.is_dynamic else 4
    group.unroll_reduction(8, usual)
    if consumer is not anchor:
        pack_strided_weights(consumer)
    _pack(group, contraction, product, step, shared[-1] if group.threads > 1 and shared else panels, target)


def _pack(
    group: StageGroup, contraction: Contraction, product: _MatmulPlan, step: Level, task: Axis, target: Target
) -> None:
    """Copies the columns into panels: all at once if many tasks read them, and otherwise where the rows repay it. Each
    `step` fetches the panel of the next."""
    anchor, right, shape = group.anchor, contraction.right, (product.tile.columns, product.neighbours)
    if product.is_packed_once:
        packed = pack_panels(anchor, contraction, shape, None, group.sizes[-1] if group.is_cut[-1] else None, target)
        if group.switch("prefetch", product.order != "tiles" and group.fusion_tile is None):
            anchor.prefetch(packed, step.stage, step.axis)
        return
    is_reused = (
        group.fusion_tile is not None
        and right.value not in group.in_l1_tiles
        and bool(product.rows)
        and group.is_cut[product.rows[-1]]
    )
    is_strided = stride(right, anchor.compute.axes[-1]) is not ONE
    if group.switch(
        "pack",
        bool(product.intrinsic)
        or is_reused
        or product.height >= MIN_PACKED_ROWS
        or (product.height > 1 and is_strided),
    ):
        level = group.fusion_tile if group.fusion_tile and is_reused else Level(group.consumer, task)
        pack_panels(anchor, contraction, shape, level, None, target)


class _MatmulPlan:
    """The sizes of a contraction within its unit, and the choices that follow from them."""

    def __init__(self, group: StageGroup, contraction: Contraction, target: Target) -> None:
        self._unit, self._contraction, self._target = group, contraction, target
        compute = group.anchor.compute
        self.rows = [compute.axes.index(axis) for axis in contraction.rows]  # the last of them is tiled
        self.is_dynamic = bool(self.rows) and not isinstance(compute.shape[self.rows[-1]], int)
        self.height = group.sizes[self.rows[-1]] if self.rows else 1
        if self.is_dynamic and not group.is_cut[self.rows[-1]]:
            self.height = max(self.height, TYPICAL_SIZE)
        self._all_rows = self.height * math.prod(group.sizes[n] for n in self.rows[:-1])
        self._depth, self._bytes = math.prod(map(typical, compute.reduce_shape)), contraction.right.dtype.bytes
        self._row_bytes = self._depth * contraction.left.dtype.bytes
        self.intrinsic, lanes = (
            intrinsic_for(compute, contraction, target.intrinsics),
            target.lanes(compute.dtype.bytes),
        )
        # Two bfloat16 in a word are each one shift or mask away from a float32.
        last = compute.reduce_axes[-1]
        is_paired = (
            contraction.has_weights and contraction.right.dtype is BFLOAT16 and last in contraction.right.variables
        )
        self.neighbours = (
            self.intrinsic.k if self.intrinsic else 2 if is_paired and scalar.mod(last.extent, 2) is ZERO else 1
        )
        steps, like = in_steps(self._depth, self.intrinsic, target)
        tiles = register_tiles(self.height, group.sizes[-1], steps, lanes, like, self._max_rows(), group.is_cut[-1])
        shapes = {tile[:2]: tile for tile in tiles if tile.cycles <= TILE_LEEWAY * tiles[0].cycles}
        self.tile = shapes[group.choice("tile", *shapes)]
        self.is_packed_once = contraction.has_weights or self._is_worth_packing_once()
        is_tiled_both_ways = self._all_rows > self.tile.rows and group.sizes[-1] > self.tile.columns
        others = ("panels", "blocks", "tiles") if self.is_packed_once and is_tiled_both_ways else ()
        self.order = group.choice("order", self._order(), *others)

    def tiles_per_block(self) -> int | None:
        """Few enough that every thread has several tasks and that a block stays in cache; then evened out."""
        group, tile = self._unit, self.tile
        row_tiles, panels = -(-self.height // tile.rows), -(-group.sizes[-1] // tile.columns)
        most = row_tiles
        if self.order == "blocks":
            most = max(self._target.l2_bytes // 4 // max(tile.rows * self._row_bytes, 1), MIN_BLOCK_TILES)
        if group.threads > 1:
            split_panels = 1 if self.order == "tiles" else panels
            strips = math.prod(size for n, size in enumerate(group.sizes[:-1]) if n != self.rows[-1]) * split_panels
            least = MIN_TASK_CYCLES * row_tiles * split_panels / max(tile.cycles, 1)
            if not self.is_packed_once:
                least = max(least, 2 * MIN_PACKED_ROWS / tile.rows)
            most = max(min(most, row_tiles * strips // (TASKS_PER_THREAD * group.threads)), math.ceil(least), 1)
        elif self.order != "blocks" or most >= row_tiles:
            return None
        sizes = (-(-row_tiles // blocks) for blocks in (-(-row_tiles // most), 1, 2, 3, 4, 6, 8, 12, 16, 32, 64))
        return group.choice("block", *sizes) if row_tiles else 1

    def k_block_length(self) -> int | None:
        """A panel too large to stay in cache beside the next and the rows is taken a slice at a time."""
        first = self._unit.anchor.compute.reduce_shape[:1]
        if (
            self.order == "tiles"
            or self.height <= self.tile.rows
            or self.neighbours > 1
            or not isinstance(first[0], int)
        ):
            return None
        panel, l1, l2 = self._depth * self.tile.columns * self._bytes, self._target.l1_bytes, self._target.l2_bytes
        counts = [n for n in range(2, min(MAX_PASSES, self._depth // MIN_PASS_DEPTH) + 1) if first[0] % n == 0]
        slices = (l1, l1 / 2, 2 * l1, l2 / 4) if counts else ()
        depths = [first[0] // min(counts, key=lambda n: abs(math.log(panel / n / size))) for size in slices]
        is_crowded = panel > LARGEST_PANEL * l2 and self.height * self._row_bytes > l2
        return self._unit.choice("depth", *depths[:is_crowded], None, *depths)

    def unrolls_taps(self) -> bool:
        """Rows that share elements across taps would hold them in registers, which a small set cannot spare."""
        tap, left = self._unit.anchor.compute.reduce_axes[-1], self._contraction.left
        is_shared = any({tap, *self._contraction.rows[-1:]} <= i.variables for i in left.args)
        return self._unit.switch("unroll taps", self._target.isa.registers > 16 or not is_shared)

    def _is_worth_packing_once(self) -> bool:
        """Whether the right operand is best treated as weights are, as many tasks would each make their own copy."""
        group, contraction = self._unit, self._contraction
        rows = math.prod(typical(axis.extent) for axis in contraction.rows)
        if contraction.right.value not in group.consumer.schedule.kernel.operands or rows < MIN_PACKED_ROWS:
            return False
        is_tall = rows > group.sizes[-1] and not contraction.batch
        return group.switch("pack once", is_tall or rows >= MIN_SHARED_COPIES * self.height)

    def _order(self) -> str:
        """What the outer loops step through. Whichever operand is larger is read once, each thread taking a part."""
        columns = self._unit.sizes[-1]
        if not self.is_packed_once or self._all_rows <= columns:
            return "panels"
        if self._depth * columns * self._bytes <= self._target.l2_bytes // 3:
            return "tiles"
        return "panels" if self._all_rows <= 4 * columns else "blocks"

    def _max_rows(self) -> int:
        """Rows a multiple of 2 KB apart crowd a set of the first cache, and rows an open way apart need pointers."""
        left = self._contraction.left
        step = stride(left, self._contraction.rows[-1]) if self.rows else None
        is_spread = step is not None and step.is_const and step.value * left.dtype.bytes % (WAY_BYTES // 2)
        return MAX_ROWS if is_spread and not self.is_dynamic else CACHE_WAYS
