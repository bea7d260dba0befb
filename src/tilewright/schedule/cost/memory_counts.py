"""Counts the misses of a nest in each cache, from the reuse that its loops allow."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.schedule.cost.accesses import (
    CACHE_LINE_BYTES,
    PAGE_BYTES,
    Access,
    Footprint,
)
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling

L3_RESIDENT_BYTES = 8 << 20  # the largest tensor that is likely to stay in the shared cache, beside its neighbours
# Runs of memory that the processor's prefetchers can follow at once: with ease, and at most.
FEW_STREAMS = 4
MAX_STREAMS = 16


class MemoryCounts(NamedTuple):
    """The lines that miss each cache, and how many of those start a run that no prefetcher foresees."""

    l1_lines: float = 0
    l1_runs: float = 0
    l2_lines: float = 0
    l2_runs: float = 0
    l2_interleaved_runs: float = 0  # likewise, if it followed only a few at once
    l2_bursts: float = 0  # the runs of one step of the register tile
    memory_lines: float = 0  # of a tensor that is too large for the shared cache
    memory_runs: float = 0


def memory_counts(space: IterationSpace, tiling: Tiling) -> MemoryCounts:
    """Grows a box of steps from the register tile outwards, a loop at a time.

    A loop reuses what is in a cache if one step of it fits there. So the first box that overflows a cache is read once
    each time that the loops outside it come round.
    """
    accesses = (*space.reads, space.write)
    extents = list(map(min, tiling.tile, space.sizes))
    boxes = [_box(space, accesses, extents)]
    for axis, extent in _loops(space, tiling):
        if extents[axis] < min(extent, space.sizes[axis]):
            extents[axis] = min(extent, space.sizes[axis])
            boxes.append(_box(space, accesses, extents))

    l1_lines = l1_runs = l2_lines = l2_runs = l2_interleaved_runs = l2_bursts = memory_lines = memory_runs = 0.0
    l1_box, l2_box = (_first_to_overflow(boxes, size) for size in (space.target.l1_bytes, space.target.l2_bytes))
    # Small tensors are still in L2 from the kernels before. Weights never are.
    is_warm = boxes[-1].cache_bytes <= space.target.l2_bytes * space.threads
    for n, access in enumerate(accesses):
        growing = [box.lines[n] for box in boxes]
        run_bytes = _streamed_bytes(growing, MAX_STREAMS)
        missed_bytes = l1_box.lines[n].elements * l1_box.repeats
        l1_lines += missed_bytes / CACHE_LINE_BYTES
        l1_runs += missed_bytes / run_bytes
        if not access.is_in_l2 and (access.is_packed or not is_warm):
            missed_bytes = l2_box.lines[n].elements * l2_box.repeats
            l2_lines += missed_bytes / CACHE_LINE_BYTES
            l2_runs += missed_bytes / run_bytes
            l2_interleaved_runs += missed_bytes / _streamed_bytes(growing, FEW_STREAMS)
            l2_bursts += 0 if access.is_packed else missed_bytes / growing[0].run_length
            if access.size * access.element_bytes > L3_RESIDENT_BYTES:
                memory_lines += missed_bytes / CACHE_LINE_BYTES
                memory_runs += missed_bytes / run_bytes
    return MemoryCounts(l1_lines, l1_runs, l2_lines, l2_runs, l2_interleaved_runs, l2_bursts, memory_lines, memory_runs)


def _loops(space: IterationSpace, tiling: Tiling) -> list[tuple[int, int]]:
    """Returns the loops around the register tile, from the innermost, as their axes and how much of them they cover."""
    sizes = space.sizes
    first, *others = tiling.reduce_order
    loops = [(n, sizes[n]) for n in reversed(others)]
    loops.append((first, tiling.k_block or sizes[first]))
    loops += [(n, tiling.block[n]) for n in reversed(tiling.tile_order)]
    loops.append((first, sizes[first]))
    return loops + [(n, sizes[n]) for n in reversed(space.spatial_axes)]


class _Box(NamedTuple):
    """What some innermost loops touch."""

    lines: list[Footprint]  # of each access
    cache_bytes: float
    repeats: float  # how many such boxes make up the nest


def _box(space: IterationSpace, accesses: Sequence[Access], extents: Sequence[int]) -> _Box:
    lines = [access.lines_touched(extents) for access in accesses]
    cache_bytes = sum(map(Access.cache_bytes, accesses, lines))
    return _Box(lines, cache_bytes, repeats=math.prod(space.sizes) / math.prod(extents))


def _first_to_overflow(boxes: Sequence[_Box], capacity: int) -> _Box:
    return next((box for box in boxes if box.cache_bytes > capacity), boxes[-1])


def _streamed_bytes(growing: Sequence[Footprint], streams: int) -> int:
    """Returns how far an access runs on before it has started more than so many runs."""
    followed = list(itertools.takewhile(lambda lines: lines.runs <= streams, growing)) or growing[:1]
    return min(followed[-1].run_length, PAGE_BYTES)
