"""The pieces that the default schedule works with: a stage alone, or a reduction with its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from tilewright.ir.cost import arithmetic
from tilewright.ir.indexing import typical
from tilewright.ir.loops import Buffer
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Level, Stage

LIGHT = 8  # instructions in a body that is worth unrolling
HEAVY = 40  # and in one that is not worth even a second copy
T = TypeVar("T")


@dataclass
class StageGroup:
    consumer: Stage  # owns the outer loops
    anchor: Stage  # the reduction that `consumer` is the epilogue of, or else `consumer` itself
    loops: list[Axis]  # for each axis, the loop of `consumer` that is left to arrange
    sizes: list[int]  # and its typical extent
    is_cut: list[bool]  # and whether that is but a part of the axis
    knobs: Knobs
    threads: int = 1  # to share those loops among
    fusion_tile: Level | None = None  # the level around its strips, if it runs strip by strip
    in_l1_tiles: frozenset[Buffer] = frozenset()  # and the stages that do

    @staticmethod
    def whole(consumer: Stage, anchor: Stage, knobs: Knobs) -> StageGroup:
        return StageGroup(
            consumer,
            anchor,
            list(consumer.axes),
            list(map(typical, consumer.buffer.shape)),
            [False] * len(consumer.axes),
            knobs,
        )

    def choice(self, name: str, *options: T) -> T:
        return self.knobs.choice(f"{self.consumer.name}.{name}", options)

    def switch(self, name: str, default: bool) -> bool:
        return self.choice(name, default, not default)

    def narrow(self, sizes: Sequence[int]) -> None:
        self.is_cut = [was or bool(new < old) for was, new, old in zip(self.is_cut, sizes, self.sizes, strict=True)]
        self.sizes = list(map(int, sizes))

    def finish_tile(self, outer: list[Axis], tile: dict[int, Axis], may_unroll: bool = True) -> None:
        """Orders the host's loops, and has the anchor reduce one tile in registers, its last axis in vectors.

        `tile` holds the loop within a tile of some axes.
        """
        consumer, anchor = self.consumer, self.anchor
        inner = list(tile.values())
        consumer.reorder(*outer, *consumer.reduce_axes, *inner)
        if consumer is anchor:
            mark_tile(consumer, inner, True)
            return
        # A heavy epilogue gains nothing from staying in registers.
        cost = arithmetic(consumer.compute.body)
        mark_tile(consumer, inner, may_unroll and cost <= HEAVY and self.switch("unroll epilogue", cost <= LIGHT))
        anchor.compute_at(consumer, outer[-1])
        inner = [anchor.axes[n] for n in tile]
        anchor.reorder(*(axis for axis in anchor.axes if axis not in inner), *anchor.reduce_axes, *inner)
        mark_tile(anchor, inner, True)

    def finish_in_k_blocks(self, outer: list[Axis], tiles: Axis, tile: dict[int, Axis], depth: int) -> Axis:
        """Like `finish_tile`, but the anchor goes through all the `tiles` for each `depth` steps of its first
        reduction axis, and keeps their sums in memory between these passes. Returns the loop over the passes."""
        if self.consumer is self.anchor:
            self.anchor = self.consumer.cache_write()
        consumer, anchor, (row, column) = self.consumer, self.anchor, tile
        consumer.reorder(*outer, tiles, *tile.values())
        consumer.vectorize(tile[column])
        anchor.compute_at(consumer, outer[-1])
        row_tiles, rows = anchor.split(anchor.axes[row], typical(tile[row].extent))
        passes, steps = anchor.split(anchor.reduce_axes[0], depth)
        others = (axis for n, axis in enumerate(anchor.axes) if n not in tile)
        anchor.reorder(*others, passes, row_tiles, steps, *anchor.reduce_axes[1:], rows, anchor.axes[column])
        mark_tile(anchor, [rows, anchor.axes[column]], True)
        return passes

    def unroll_reduction(self, most_copies: int, usual: int = 1) -> None:
        """Offers a few steps of the innermost reduction loop in each turn, by default as near `usual` as divides it."""
        axis = next(
            (loop for loop in reversed(self.anchor.loops) if loop.is_reduction and not loop.tensorization), None
        )
        if axis is not None and axis.kind == "serial" and isinstance(axis.extent, int):
            counts = [n for n in (1, 2, 4, 8) if axis.extent % n == 0 and n <= max(most_copies, 1)]
            steps = self.choice("steps", max(n for n in counts if n <= usual), *counts)
            if steps > 1:
                self.anchor.unroll(self.anchor.split(axis, steps)[1])


def mark_tile(stage: Stage, loops: list[Axis], unrolled: bool) -> None:
    for loop in loops[:-1] if unrolled else ():
        stage.unroll(loop)
    stage.vectorize(loops[-1])
