"""A reduction as the cost model sees it, and a way to arrange its loops.

A `Tiling` describes one nest, in which each axis is cut at up to two levels:

    parallel for each block of the result:
        for each K block:
            for each register tile in the block:
                for each step of the reduction in the K block:
                    the register tile: unrolled loops around a vector loop
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir.cost import arithmetic
from tilewright.ir.definitions import Compute
from tilewright.ir.indexing import typical
from tilewright.ir.ragged import axes_that_pick_bounds, ragged_axes, without_bounds
from tilewright.ir.reducer import SUM, CustomReducer
from tilewright.schedule.cost.accesses import Access, access_of
from tilewright.schedule.cost.register_tiles import FMA_LATENCY
from tilewright.target import Target

EXTREMUM_INSTRUCTIONS = 3  # of floats, since it must pass a NaN on


@dataclass(frozen=True)
class IterationSpace:
    """A reduction, as far as its speed goes. Its axes are numbered with the spatial ones first."""

    sizes: tuple[int, ...]
    rank: int  # how many of the axes are spatial
    dynamic_axes: frozenset[int]  # whose sizes are only typical
    reads: tuple[Access, ...]
    write: Access
    lanes: int
    instructions: float  # for a vector of terms
    latency: int  # the cycles between two updates of one accumulator
    threads: int
    target: Target
    untiled_axes: frozenset[int] = frozenset()  # whose steps each have their own bounds for the reduction

    @property
    def spatial_axes(self) -> range:
        return range(self.rank)

    @property
    def reduce_axes(self) -> range:
        return range(self.rank, len(self.sizes))


class Tiling(NamedTuple):
    vector_axis: int  # if it is a reduction axis, each lane keeps a partial result
    tile: tuple[int, ...]  # for each axis, the steps that are unrolled, or that are in vectors
    reduce_order: tuple[int, ...]  # from the outermost
    block: tuple[int, ...]  # for each spatial axis, a multiple of its tile
    tile_order: tuple[int, ...]  # of the spatial axes within a block, from the outermost
    k_block: int | None = None  # the steps of the outermost reduction axis that each pass over a block takes


@functools.lru_cache(maxsize=1024)
def iteration_space(compute: Compute, target: Target) -> IterationSpace:
    """Describes a whole reduction, for one thread."""
    shape = (*compute.shape, *compute.reduce_shape)
    sizes = tuple(max(typical(size), 1) for size in shape)
    rank = len(compute.shape)
    axes, ragged, picking = compute.axes + compute.reduce_axes, ragged_axes(compute), axes_that_pick_bounds(compute)
    row_major = [math.prod(sizes[n + 1 : rank]) for n in range(rank)]
    floats = [load.dtype for load in compute.loads if load.dtype.is_float]
    return IterationSpace(
        sizes=sizes,
        rank=rank,
        dynamic_axes=frozenset(n for n, size in enumerate(shape) if not isinstance(size, int) or axes[n] in ragged),
        reads=tuple(access_of(compute, load) for load in compute.loads),
        write=Access((*row_major, *[0] * len(compute.reduce_shape)), compute.dtype.bytes, math.prod(sizes[:rank])),
        lanes=target.lanes(max(dtype.lane_bytes for dtype in (compute.dtype, *floats))),
        instructions=_instructions(without_bounds(compute), target),
        latency=_latency(compute),
        threads=1,
        target=target,
        untiled_axes=frozenset(n for n, axis in enumerate(axes) if axis in picking),
    )


def _latency(compute: Compute) -> int:
    if isinstance(compute.reducer, CustomReducer):
        return compute.reducer.formula.depth
    return FMA_LATENCY if compute.dtype.is_float else 1


def _instructions(compute: Compute, target: Target) -> int:
    """Counts those that make a vector of terms and combine it into an accumulator."""
    is_float = compute.dtype.is_float
    if isinstance(compute.reducer, CustomReducer):
        return arithmetic(compute.body) + arithmetic(compute.reducer.formula)
    if compute.reducer is SUM:
        is_fused = is_float and compute.body.op == "mul" and target.isa.has_fma
        return arithmetic(compute.body) + (0 if is_fused else 1)
    return arithmetic(compute.body) + (EXTREMUM_INSTRUCTIONS if is_float else 1)
