"""The stage group, which is what a rule schedules: a stage alone, or a reduction together with its epilogue.

In `y = relu(a @ b + bias)`, the sum is the group's anchor, and the stage that adds the bias and clamps is its consumer.
The consumer owns the loops over tiles. In each step of those, the anchor sums one tile in registers, and the consumer
finishes and stores it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.ir.cost import arithmetic
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.ir.ragged import ragged_axes
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level, Stage
from tilewright.target import Target

LIGHT_BODY = 8  # the most instructions in a body that is worth unrolling
HEAVY_BODY = 40  # with more instructions, a body is not worth even a second copy
UNROLL_FACTORS = (1, 2, 4, 8)
TASKS_PER_THREAD = 16  # enough to keep the threads even
SMALL_REGISTER_FILE = 16  # vector registers, as AVX2 has

T = TypeVar("T")
TileLoops = dict[int, Axis]  # from the position of an axis to its loop within a register tile, outermost first


@dataclass(eq=False)
class StageGroup:
    """One or two stages that share their outer loops, and the part of their axes that is left to a rule."""

    consumer: Stage  # owns the outer loops
    anchor: Stage  # the reduction that `consumer` is the epilogue of, or else `consumer` itself
    loops: list[Axis]  # for each axis, the loop of `consumer` that is left to arrange
    sizes: list[int]  # the typical extent of each of those loops
    is_tiled: list[bool]  # whether each covers only a tile of its axis
    knobs: Knobs
    threads: int = 1  # to share those loops among
    around_l1_tiles: Level | None = None  # the level of the fusion tile, if the group runs once for each L1 tile in it
    in_l1_tiles: frozenset[Buffer] = frozenset()  # all the stages that run in those L1 tiles

    @staticmethod
    def whole(consumer: Stage, anchor: Stage, knobs: Knobs, threads: int) -> StageGroup:
        """Returns a group that covers all of its axes."""
        sizes = [typical(size) for size in consumer.buffer.shape]
        return StageGroup(consumer, anchor, list(consumer.axes), sizes, [False] * len(sizes), knobs, threads)

    def choice(self, name: str, *options: T) -> T:
        """Asks one of this group's knobs. The first option is the default."""
        return self.knobs.choice(f"{self.consumer.name}.{name}", options)

    def estimated_choice(self, name: str, options: Sequence[T], estimate: Callable[[], T]) -> T:
        """Asks one of this group's knobs, whose default is the option that the cost model gives."""
        return self.knobs._estimated_choice(f"{self.consumer.name}.{name}", options, estimate)

    def switch(self, name: str, *, default: bool) -> bool:
        """Asks a knob that is either on or off."""
        return self.choice(name, default, not default)

    def vector_lanes(self, target: Target) -> int:
        """Returns the elements in a vector of the widest type among the anchor's result and the floats it reads."""
        compute = self.anchor.compute
        floats = [load.dtype for load in compute.loads if load.dtype.is_float]
        return target.lanes(max(dtype.lane_bytes for dtype in (compute.dtype, *floats)))

    def restrict_to(self, tile: Sequence[int]) -> None:
        """Notes that the group computes only a tile of these sizes at a time."""
        for n, size in enumerate(tile):
            if size < self.sizes[n]:
                self.is_tiled[n] = True
        self.sizes = [int(size) for size in tile]

    def place_register_tile(self, outer: list[Axis], tile: TileLoops, *, may_unroll_epilogue: bool = True) -> None:
        """Puts the loops `outer` around a tile that the anchor reduces in registers, with its last axis in vectors."""
        consumer, anchor = self.consumer, self.anchor
        inner = list(tile.values())
        consumer.reorder(*outer, *consumer.reduce_axes, *inner)
        if consumer is anchor:
            keep_in_registers(consumer, inner)
            return
        # A heavy epilogue gains nothing from staying in registers.
        cost = arithmetic(consumer.compute.body)
        if may_unroll_epilogue and cost <= HEAVY_BODY and self.switch("unroll epilogue", default=cost <= LIGHT_BODY):
            keep_in_registers(consumer, inner)
        else:
            consumer.vectorize(inner[-1])
        anchor.compute_at(consumer, outer[-1])
        tile_axes = [anchor.axes[n] for n in tile]
        other_axes = [axis for axis in anchor.axes if axis not in tile_axes]
        anchor.reorder(*other_axes, *anchor.reduce_axes, *tile_axes)
        keep_in_registers(anchor, tile_axes)

    def place_k_blocks(self, outer: list[Axis], row_tiles: Axis, tile: TileLoops, k_block: int) -> Axis:
        """Does what `place_register_tile` does, but takes the first reduction axis `k_block` steps at a time.

        The anchor goes through all the `row_tiles` for each K block, and keeps their sums in memory from one block to
        the next. Returns the loop over the K blocks.
        """
        if self.consumer is self.anchor:
            self.anchor = self.consumer.cache_write()
        consumer, anchor = self.consumer, self.anchor
        row, column = tile
        consumer.reorder(*outer, row_tiles, *tile.values())
        consumer.vectorize(tile[column])

        anchor.compute_at(consumer, outer[-1])
        anchor_tiles, rows = anchor.split(anchor.axes[row], typical(tile[row].extent))
        columns = anchor.axes[column]
        k_blocks, k_steps = anchor.split(anchor.reduce_axes[0], k_block)
        other_axes = [axis for n, axis in enumerate(anchor.axes) if n not in tile]
        anchor.reorder(*other_axes, k_blocks, anchor_tiles, k_steps, *anchor.reduce_axes[1:], rows, columns)
        keep_in_registers(anchor, [rows, columns])
        return k_blocks

    def compute_anchor_inside(self, loops: Sequence[Axis]) -> None:
        """Has an epilogue's reduction computed in the last of some loops of the consumer."""
        consumer, anchor = self.consumer, self.anchor
        if consumer is anchor:
            return
        if loops:
            anchor.compute_at(consumer, loops[-1])
        elif consumer.compute_level is not None:  # a scalar has no loop of its own
            anchor.compute_at(consumer.compute_level.stage, consumer.compute_level.axis)

    def unroll_reduction(self, *, preferred: int = 1, max_copies: int = UNROLL_FACTORS[-1]) -> None:
        """Unrolls the innermost reduction loop by a factor that divides it: by default, the most up to `preferred`."""
        reductions = [loop for loop in self.anchor.loops if loop.is_reduction and not loop.tensorization]
        if not reductions:
            return
        loop = reductions[-1]
        if loop.kind != "serial" or not isinstance(loop.extent, int) or ragged_axes(self.anchor.compute):
            return
        factors = [n for n in UNROLL_FACTORS if loop.extent % n == 0 and n <= max(max_copies, 1)]
        factor = self.choice("steps", max(n for n in factors if n <= preferred), *factors)
        if factor > 1:
            _, steps = self.anchor.split(loop, factor)
            self.anchor.unroll(steps)

    def parallelize(self, loops: Sequence[Axis]) -> None:
        """Shares some loops of the consumer among the group's threads, if it has several."""
        if self.threads > 1:
            for loop in loops:
                self.consumer.parallel(loop)

    def parallelize_outermost(self, loops: Sequence[Axis]) -> None:
        """Shares out as many of the loops, from the outermost, as it takes to give each thread plenty of tasks."""
        if self.threads <= 1 or not loops:
            return
        enough, tasks = 1, 1
        for loop in loops[:-1]:
            if isinstance(loop.extent, int):
                tasks *= loop.extent
            if tasks < TASKS_PER_THREAD * self.threads:
                enough += 1
        count = self.choice("parallel loops", enough, *range(1, len(loops) + 1))
        self.parallelize(loops[:count])


def keep_in_registers(stage: Stage, loops: Sequence[Axis]) -> None:
    """Vectorises the last of a tile's loops and unrolls the others, so that each vector can have its own register."""
    for loop in loops[:-1]:
        stage.unroll(loop)
    stage.vectorize(loops[-1])


def has_many_registers(target: Target) -> bool:
    return target.isa.registers > SMALL_REGISTER_FILE
