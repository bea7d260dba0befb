"""The default schedule for a GPU.

Stages that can share a launch are cut into bands, one for each block, with their values in shared memory. Otherwise
each reduction, with its epilogue, is a launch. Within a block a product gets tiles, and anything else is spread over
the threads. Each choice is a knob whose first option is the analytic one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.gpu import spreading
from tilewright.schedule.gpu.fusion import BlockTile, block_tiles_of, cut, feeders_in, stage_group_count
from tilewright.schedule.gpu.matmul import Roles, matmul_problem, roles_in, schedule_block_matmul
from tilewright.schedule.gpu.spreading import power_above, spread_elements, spread_reduction, vector_width
from tilewright.schedule.gpu.tiles import MatmulProblem, MatmulTile, choose_tile
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.schedule import Axis, Schedule, Stage
from tilewright.target import Gpu

BUSY_THREADS = 256  # for each multiprocessor
SHORT_DEPTH = 32  # of a reduction that one thread takes
PART_DEPTH = 1024  # the least of a reduction that a block takes, if several share it


def gpu_schedule(kernel: Kernel, gpu: Gpu, knobs: Knobs) -> Schedule:
    rules = _Rules(schedule := Schedule(kernel), gpu, knobs, feeders_in(kernel))
    if stage_group_count(kernel) > 1 and (block_tiles := block_tiles_of(kernel, gpu)):
        rules.in_block_tiles(block_tiles[knobs.choice("band", range(len(block_tiles)))])
        return schedule
    finished = epilogues(kernel)
    for buffer, _ in kernel.stages:
        if buffer not in finished.values() and buffer not in rules.feeders:
            rules.alone(schedule[buffer.name], schedule[finished.get(buffer, buffer).name])
    for stage in [stage for stage in schedule.stages if stage.buffer in rules.feeders]:  # of products with no tile
        stage.compute_inline()
    return schedule


@dataclass
class _Rules:
    schedule: Schedule
    gpu: Gpu
    knobs: Knobs
    feeders: Sequence[Buffer]

    def in_block_tiles(self, block_tile: BlockTile) -> None:
        schedule = self.schedule
        for buffer in block_tile.inlined:
            schedule[buffer.name].compute_inline()
        regions = {
            stage: block_tile.regions[stage.buffer] for stage in schedule.stages if stage.buffer not in self.feeders
        }
        consumer = schedule.stages[-1]
        if consumer.compute.reducer:
            regions[consumer.cache_write()] = regions[consumer]
        has_products = any(roles_in(stage.compute) for stage in regions)
        largest = max(math.prod(map(typical, region + stage.compute.reduce_shape)) for stage, region in regions.items())
        threads = self._threads(consumer, 256 if has_products else largest // 4)
        level = self._blocks(consumer, block_tile.sizes, regions.pop(consumer), threads)
        room = self.gpu.shared_bytes - block_tile.held_bytes
        share = room // max(sum(bool(roles_in(stage.compute)) for stage in regions), 1)
        for stage, region in regions.items():
            stage.compute_at(consumer, level)
            roles = roles_in(stage.compute)
            product = roles and matmul_problem(stage.compute, roles, region, self.gpu)
            if product:
                has_tensor_cores = product.has_tensor_cores and product.rows >= 16
                product = product._replace(shared_bytes=share, threads=threads, has_tensor_cores=has_tensor_cores)
            if roles and product and (tile := self._tile(stage, product)):
                schedule_block_matmul(stage, roles, product, tile, threads, self.feeders)
            elif stage.compute.reducer:
                spread_reduction(stage, region, threads)
            else:
                spread_elements(stage, stage.axes, region, threads)
        for stage in [stage for stage in schedule.stages if stage.buffer in self.feeders]:
            stage.compute_inline()

    def alone(self, consumer: Stage, anchor: Stage, may_split: bool = True) -> None:
        """`anchor` is the reduction that `consumer` is the epilogue of, or else `consumer` itself."""
        if not anchor.compute.reducer:
            self._by_threads(consumer, anchor)
        elif not self._product(consumer, anchor, may_split):
            self._reduction(consumer, anchor, may_split)

    def _product(self, consumer: Stage, anchor: Stage, may_split: bool) -> bool:
        compute = anchor.compute
        if (roles := roles_in(compute)) is None:
            return False
        product = matmul_problem(compute, roles, list(map(typical, compute.shape)), self.gpu)
        product = product._replace(may_split=may_split and isinstance(compute.reduce_shape[0], int))
        if (tile := self._tile(anchor, product)) is None:
            return False
        if tile.parts > 1:
            consumer = anchor = self._in_parts(consumer, anchor, product.length // tile.parts)
            roles = Roles(roles.row + 1, roles.column + 1)
        anchor = anchor.cache_write() if anchor is consumer else anchor
        tiled = {roles.row: tile.rows, roles.column: tile.columns}
        sizes = [tiled.get(n, 1) for n in range(len(consumer.axes))]
        # The blocks that read one panel of weights are neighbours.
        order = sorted(range(len(sizes)), key=lambda n: (n == roles.row, n == roles.column))
        anchor.compute_at(consumer, self._blocks(consumer, sizes, sizes, tile.threads, order))
        schedule_block_matmul(anchor, roles, product, tile, tile.threads, self.feeders)
        return True

    def _reduction(self, consumer: Stage, anchor: Stage, may_split: bool) -> None:
        """The fewer the results, the more threads share each: those of a warp, of a block, or of several blocks."""
        compute = anchor.compute
        shape, depth = list(map(typical, compute.shape)), math.prod(map(typical, compute.reduce_shape))
        is_row, wanted = spreading.runs_along_memory(compute), BUSY_THREADS * self.gpu.multiprocessors
        is_apart = depth <= SHORT_DEPTH or (not is_row and math.prod(shape) >= wanted)
        if self._choice(anchor, "shared", [not is_apart, *[is_apart][: depth >= SHORT_DEPTH // 2]]) is False:
            self._by_threads(consumer, anchor)
            return
        threads = self._threads(anchor, 256)
        usual = max(threads // max(power_above(depth // 16), 32), 1) if is_row else 8 + 8 * (math.prod(shape) > 2048)
        width = self._choice(anchor, "results", [usual, *(1 << n for n in range(7))]) if shape else 1
        sizes = [*[1] * (len(shape) - 1), *(min(width, power_above(size)) for size in shape[-1:])]
        blocks = math.prod(shape) // math.prod(sizes)
        length = next(axis.extent for axis in anchor.reduce_axes if axis.extent != 1) if depth > 1 else 1
        most = min(2 * self.gpu.multiprocessors // max(blocks, 1), depth * math.prod(sizes) // (8 * PART_DEPTH))
        parts = self._choice(anchor, "parts", [max(most, 1), 1, max(most // 4, 1)]) if may_split else 1
        if parts > 1 and isinstance(length, int):
            partial = self._in_parts(consumer, anchor, -(-length // parts), is_shared=True)
            self._reduction(partial, partial, False)
        elif not shape:
            spread_reduction(anchor, [], threads)
            if consumer is not anchor:
                self._by_threads(consumer, consumer)
        else:
            anchor = anchor.cache_write() if anchor is consumer else anchor
            spreading.pack_weights(anchor)
            anchor.compute_at(consumer, self._blocks(consumer, sizes, sizes, threads))
            spread_reduction(anchor, sizes, threads)

    def _in_parts(self, consumer: Stage, anchor: Stage, length: int, is_shared: bool = False) -> Stage:
        """Returns a stage of partial results, having scheduled what combines them."""
        axis = next(axis for axis in anchor.reduce_axes if axis.extent != 1)
        partial = anchor.rfactor(anchor.split(axis, length)[0])
        if is_shared:
            self._reduction(consumer, anchor, False)
        else:
            self._by_threads(consumer, anchor)
        return partial

    def _by_threads(self, consumer: Stage, anchor: Stage) -> None:
        """Each thread computes one element, or one vector of them, from start to finish."""
        if not consumer.axes:
            return
        count, compute = typical(consumer.buffer.size), anchor.compute
        widest = vector_width(compute, compute.axes[-1], spreading.VECTOR_BYTES)
        usual = widest if count >= widest * BUSY_THREADS * self.gpu.multiprocessors // 4 else 1
        width = self._choice(consumer, "vector", [usual, widest, 1])
        if compute.reducer:
            spreading.pack_weights(anchor)
        loops, vector = list(consumer.axes), list[Axis]()
        if width > 1:
            loops[-1], *vector = consumer.split(loops[-1], width)
        every = consumer.fuse(*loops) if len(loops) > 1 else loops[0]
        blocks, threads = consumer.split(every, self._threads(consumer, min(count // width, 128)))
        consumer.reorder(blocks, threads, *consumer.reduce_axes, *vector)
        consumer.bind(blocks, "block")
        spreading.mark(consumer, [threads], (), vector)
        if anchor is not consumer:
            anchor.compute_at(consumer, threads)
            anchor.reorder(*anchor.axes[:-1], *anchor.reduce_axes, anchor.axes[-1])
            spreading.mark(anchor, (), (), anchor.axes[-1:] if vector else ())
        depth = anchor.compute.reduce_shape
        if all(isinstance(size, int) and size for size in depth) and math.prod(map(typical, depth)) <= SHORT_DEPTH:
            spreading.mark(anchor, (), anchor.reduce_axes, ())

    def _blocks(
        self,
        consumer: Stage,
        sizes: Sequence[int | None],
        region: Sequence[int],
        threads: int,
        order: Sequence[int] = (),
    ) -> Axis:
        """Cuts a stage among the blocks, and spreads the rest. Returns the loop that a block is one step of."""
        blocks, inner = cut(consumer, sizes)
        blocks = [blocks[n] for n in order] or blocks
        spread_elements(consumer, inner, region, threads, blocks)
        for loop in blocks:
            consumer.bind(loop, "block")
        return blocks[-1]

    def _tile(self, stage: Stage, product: MatmulProblem) -> MatmulTile | None:
        return choose_tile(product, self.gpu, lambda name, options: self._choice(stage, name, options))

    def _threads(self, stage: Stage, wanted: int) -> int:
        counts = [n for n in (32, 64, 128, 256, 512) if n <= self.gpu.max_threads] or [
            power_above(self.gpu.max_threads + 1) // 2
        ]
        return self._choice(
            stage, "threads", sorted(counts, key=lambda n: abs(math.log2(n / min(max(wanted, 1), 256)) - 0.3))
        )

    def _choice(self, stage: Stage, name: str, options: Sequence[int]) -> int:
        return self.knobs.choice(f"{stage}.{name}", options)
