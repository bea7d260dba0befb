"""Which stages can share a launch, and how.

A light stage is computed as a product copies it to shared memory. Otherwise stages share a launch if the result can
be cut so that one block holds all that its part needs, and no two blocks compute the same. That is what finds softmax,
the norms and attention.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.ir.contraction import is_weight
from tilewright.ir.cost import arithmetic
from tilewright.ir.expr import FAILURE, Expr, Size
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import epilogues
from tilewright.schedule.bounds import Bounds
from tilewright.schedule.gpu.matmul import roles_in
from tilewright.schedule.gpu.shared import shared_bytes
from tilewright.schedule.schedule import Axis, Schedule, Stage
from tilewright.target import Gpu

MAX_FEEDER_COST = 2
MAX_REPEATED = 1.25  # the work of all the blocks, against the kernel's
WORKING_BYTES = 24 << 10  # of shared memory, left for products' operands and partial results
MAX_HELD_BYTES = 96 << 10
MAX_LONE_ELEMENTS = 1 << 13  # for a block, if there are too few blocks to fill the GPU
MAX_BLOCK_ELEMENTS = 1 << 17
FULL_BLOCK = 512  # elements
PRODUCT_ROWS = 16


class BlockTile(NamedTuple):
    """A way to cut the result among blocks."""

    sizes: tuple[int | None, ...]  # None for an axis that stays whole
    regions: dict[Buffer, tuple[int, ...]]  # of each stage, at typical sizes
    held_bytes: int
    inlined: tuple[Buffer, ...]  # as their rows are too long to hold, or of open length


def feeders_in(kernel: Kernel) -> list[Buffer]:
    """The light stages that one product alone reads."""
    found, finishing = [], epilogues(kernel)
    for buffer, compute in kernel.stages:
        readers = [reader for _, reader in kernel.stages if buffer in reader.operands]
        is_light = not compute.reducer and arithmetic(compute.body) <= MAX_FEEDER_COST
        is_free = buffer not in finishing and buffer not in kernel.results and FAILURE not in compute.body.sources
        if is_light and is_free and len(readers) == 1 and roles_in(readers[0]):
            found.append(buffer)
    return found


def stage_group_count(kernel: Kernel) -> int:
    return len(kernel.stages) - len(epilogues(kernel)) - len(feeders_in(kernel))


def launches(kernel: Kernel, gpu: Gpu) -> float:
    """The cost that grouping goes by: a kernel is of use only if it is one launch."""
    return 1 if stage_group_count(kernel) == 1 or block_tiles_of(kernel, gpu) else math.inf


def cut(stage: Stage, sizes: Sequence[int | None]) -> tuple[list[Axis], list[Axis]]:
    """Returns the loops over the blocks, and for each axis the loop within a block."""
    blocks, inner = [], list(stage.axes)
    for n, size in enumerate(sizes):
        if size is not None:
            outer, inner[n] = stage.split(inner[n], size)
            blocks.append(outer)
    if not blocks:  # there is one block, but other stages need a loop to be computed in
        outer, inner[0] = stage.split(inner[0], max(typical(inner[0].extent), 1))
        blocks.append(outer)
    stage.reorder(*blocks, *inner)
    return blocks, inner


@functools.lru_cache(maxsize=1024)
def block_tiles_of(kernel: Kernel, gpu: Gpu) -> list[BlockTile]:
    """From the best."""
    products = [compute for _, compute in kernel.stages if roles_in(compute)]
    shape = kernel.stages[-1][0].shape
    # Each block would read all of a product's weights.
    if len(kernel.results) > 1 or not shape or any(is_weight(load) for product in products for load in product.loads):
        return []
    if any(compute.reducer and any(map(_is_large_weight, compute.loads)) for _, compute in kernel.stages):
        return []
    sizes: list[int | None] = [None] * len(shape)
    for n in range(len(shape)):
        trial = [*sizes[:n], 1, *sizes[n + 1 :]]
        sizes = trial if _is_disjoint(kernel, trial) else sizes
    if any(size is None and not isinstance(whole, int) for size, whole in zip(sizes, shape, strict=True)) and products:
        return []
    options = _widened(kernel, sizes, bool(products))
    for inlined in [(), *([] if products else [_inlinable(kernel)])]:
        if block_tiles := [
            block_tile for block_tile in (_block_tile(kernel, option, inlined, gpu) for option in options) if block_tile
        ]:
            return block_tiles
    return []


def _is_large_weight(load: Expr) -> bool:
    return is_weight(load) and typical(load.value.size) > MAX_LONE_ELEMENTS


def _widened(kernel: Kernel, sizes: list[int | None], has_products: bool) -> list[list[int | None]]:
    """With several steps of one of the axes that are cut: the rows of products, or enough work for a block."""
    shape = kernel.stages[-1][0].shape
    for n in reversed([n for n, size in enumerate(sizes) if size is not None and shape[n] != 1]):

        def wider(count: int, n: int = n) -> list[int | None]:
            return [*sizes[:n], count, *sizes[n + 1 :]]

        regions = _regions(kernel, wider(2 if has_products else 1), ())
        if has_products:
            roles = ((buffer, roles_in(compute)) for buffer, compute in kernel.stages)
            tiled = ((regions[buffer], buffer.shape, found) for buffer, found in roles if found)
            if all(part[at.row] == 2 and part[at.column] == whole[at.column] for part, whole, at in tiled):
                return [
                    wider(count) for count in (PRODUCT_ROWS, PRODUCT_ROWS // 2, 2 * PRODUCT_ROWS, PRODUCT_ROWS // 4)
                ]
            continue
        wanted = max(FULL_BLOCK // max(_elements(kernel, regions), 1), 8 if n == len(shape) - 1 else 1)
        counts = [count for count in (1 << k for k in range(10)) if count < 2 * typical(shape[n])]
        return [wider(count) for count in sorted(counts, key=lambda count: abs(math.log2(count / wanted) + 0.3))[:4]]
    return [] if has_products else [sizes]


def _block_tile(kernel: Kernel, sizes: list[int | None], inlined: tuple[Buffer, ...], gpu: Gpu) -> BlockTile | None:
    regions = _regions(kernel, sizes, inlined)
    last, compute = kernel.stages[-1]
    absent = feeders_in(kernel) + [last] * (not compute.reducer)  # a reduction's results are held too
    held = {buffer: region for buffer, region in regions.items() if buffer not in absent}
    if not all(isinstance(size, int) and size for region in held.values() for size in region):
        return None
    # A product's rows are rounded up to its tiles, which the tile's own footprint allows for.
    total = sum(shared_bytes([typical(size) for size in region], buffer.dtype) for buffer, region in held.items())
    elements, blocks = _elements(kernel, regions), _block_count(kernel, sizes)
    is_busy = elements <= (MAX_BLOCK_ELEMENTS if 4 * blocks >= gpu.multiprocessors else MAX_LONE_ELEMENTS)
    if total > min(gpu.shared_bytes - WORKING_BYTES, MAX_HELD_BYTES) or not is_busy:
        return None
    return BlockTile(tuple(sizes), {b: tuple(map(typical, region)) for b, region in regions.items()}, total, inlined)


def _inlinable(kernel: Kernel) -> tuple[Buffer, ...]:
    """Copies of a product could round differently, as one reader may fuse it with an addition."""
    kept = {*epilogues(kernel), *kernel.results}
    return tuple(b for b, c in kernel.stages if not c.reducer and b not in kept and c.body.op != "mul")


def _is_disjoint(kernel: Kernel, sizes: Sequence[int | None]) -> bool:
    blocks, feeders = _block_count(kernel, sizes), feeders_in(kernel)
    return all(
        blocks * math.prod(map(typical, region)) <= MAX_REPEATED * typical(buffer.size)
        for buffer, region in _regions(kernel, sizes, ()).items()
        if buffer not in feeders
    )


def _block_count(kernel: Kernel, sizes: Sequence[int | None]) -> int:
    whole = map(typical, kernel.stages[-1][0].shape)
    return math.prod(-(-total // size) for total, size in zip(whole, sizes, strict=True) if size)


def _elements(kernel: Kernel, regions: dict[Buffer, tuple[Size, ...]]) -> int:
    """The most that a block goes through in one stage, where a product counts for its results."""
    return max(
        math.prod(map(typical, regions[buffer] + (() if roles_in(compute) else compute.reduce_shape)))
        for buffer, compute in kernel.stages
        if buffer in regions
    )


def _regions(kernel: Kernel, sizes: Sequence[int | None], inlined: Sequence[Buffer]) -> dict[Buffer, tuple[Size, ...]]:
    """The largest part of each stage that a block computes, by the inference that lowering goes by."""
    schedule = Schedule(kernel)
    for buffer in inlined:
        schedule[buffer.name].compute_inline()
    *others, last = schedule.stages
    (*_, level), inner = cut(last, sizes)
    for stage in others:
        stage.compute_at(last, level)
    nests = Bounds(schedule).nests
    return {
        stage.buffer: tuple(nests[stage].bounds[axis] for axis in (inner if stage is last else stage.axes))
        for stage in schedule.stages
    }
