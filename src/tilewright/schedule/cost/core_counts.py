"""Counts what the processor's core does in a nest, which its register tile mostly decides."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.ir.integers import ceil_div
from tilewright.schedule.cost.accesses import CACHE_LINE_BYTES, MAX_SHUFFLED_STRIDE
from tilewright.schedule.cost.iteration_spaces import IterationSpace, Tiling
from tilewright.schedule.cost.register_tiles import FMAS_PER_CYCLE, LOADS_PER_CYCLE

PRICED_LANES = 8  # in the vectors that the prices were fitted on


class CoreCounts(NamedTuple):
    busiest_unit: float = 0  # the cycles of the arithmetic units, the load ports or the accumulators' latency
    instructions: float = 0
    loads: float = 0
    split_loads: float = 0  # vectors that straddle two cache lines
    masked_loads: float = 0
    guarded_loads: float = 0  # under one condition for all the lanes
    varying_guards: float = 0  # masks and conditions that the loops of the reduction must work out again
    shuffled_loads: float = 0  # the vectors that are read to pick out lanes a short stride apart
    gathered_lanes: float = 0
    spills: float = 0
    crowded_instructions: float = 0  # in a tile that has run out of registers
    steps: float = 0  # of the innermost loop
    loop_entries: float = 0  # of the innermost loop
    tiles: float = 0
    stores: float = 0
    masked_stores: float = 0
    scattered_lanes: float = 0
    horizontal_reductions: float = 0
    cold_lines: float = 0  # of weights, which it waits for unless they are prefetched
    copied_vectors: float = 0  # to pack an operand at run time
    copied_runs: float = 0  # that such a copy starts, each in another part of memory
    transposed_vectors: float = 0  # likewise, where its columns are not contiguous


def core_counts(space: IterationSpace, tiling: Tiling) -> CoreCounts:
    """Counts what one step of the register tile does, and then how often the tile runs."""
    vector_axis = tiling.vector_axis
    copies = _in_vectors(space, tiling.tile, vector_axis)  # of the body, along each axis
    totals = _in_vectors(space, space.sizes, vector_axis)
    trips = list(map(ceil_div, totals, copies))
    steps = math.prod(trips)
    full_steps = math.prod(totals) / math.prod(copies)  # counts a short tile as a fraction
    is_dot_product = vector_axis >= space.rank
    results = math.prod(copies[: space.rank])
    accumulators = results * copies[vector_axis] if is_dot_product else results
    updates = math.prod(copies) // accumulators  # of each accumulator, in a step

    reads = _read_counts(space, tiling, copies)
    instructions = math.prod(copies) * space.instructions
    throughput = max(instructions / FMAS_PER_CYCLE, reads.loads / LOADS_PER_CYCLE)
    busiest_unit = max(throughput * full_steps, updates * space.latency * steps)
    usable_registers = space.target.isa.registers - 1  # LLVM seldom manages with none to spare
    excess = max(accumulators + _values_kept(space, tiling, copies) - usable_registers, 0)
    serial_trips = [trips[n] for n in tiling.reduce_order if trips[n] > 1]

    passes = ceil_div(space.sizes[tiling.reduce_order[0]], tiling.k_block) if tiling.k_block else 1
    tiles = passes * math.prod(trips[: space.rank])
    stores = passes * math.prod(totals[: space.rank])
    is_scattered = not is_dot_product and space.write.strides[vector_axis] != 1
    has_partial_vector = not is_dot_product and space.sizes[vector_axis] % space.lanes != 0
    # A dot product's last vector must leave the partial sums in its other lanes alone.
    blends = math.prod(totals) / totals[vector_axis] if is_dot_product and space.sizes[vector_axis] % space.lanes else 0
    halvings = math.log(space.lanes, PRICED_LANES)  # that merge a vector's lanes, against those that were priced
    cold = [read for read in space.reads if read.is_packed and not read.is_in_l2]
    return CoreCounts(
        busiest_unit=busiest_unit + blends,
        instructions=instructions * full_steps,
        loads=reads.loads * full_steps + (stores if passes > 1 else 0),
        split_loads=reads.split_loads * full_steps,
        masked_loads=reads.masked_loads * full_steps,
        guarded_loads=reads.guarded_loads * full_steps,
        varying_guards=reads.varying_guards * full_steps,
        shuffled_loads=reads.shuffled_loads * full_steps,
        gathered_lanes=reads.gathered_lanes * full_steps,
        spills=excess * updates * full_steps,
        crowded_instructions=instructions * full_steps if excess else 0,
        steps=steps,
        loop_entries=steps / serial_trips[-1] if len(serial_trips) > 1 else 0,
        tiles=tiles,
        stores=stores,
        masked_stores=stores / totals[vector_axis] if has_partial_vector and not is_scattered else 0,
        scattered_lanes=passes * math.prod(space.sizes[: space.rank]) if is_scattered else 0,
        horizontal_reductions=stores * (halvings + (copies[vector_axis] - 1) / space.lanes) if is_dot_product else 0,
        cold_lines=sum(read.lines_touched(space.sizes).elements for read in cold) / CACHE_LINE_BYTES,
    )


def _in_vectors(space: IterationSpace, extents: Sequence[int], vector_axis: int) -> list[int]:
    counts = list(extents)
    counts[vector_axis] = ceil_div(counts[vector_axis], space.lanes)
    return counts


def _read_counts(space: IterationSpace, tiling: Tiling, copies: Sequence[int]) -> CoreCounts:
    """Counts the loads in one step of a register tile. Copies of the body that read the same address share a load."""
    vector_axis, lanes = tiling.vector_axis, space.lanes
    length = space.sizes[vector_axis]
    tail_share = 1 / ceil_div(length, lanes) if length % lanes else 0  # of the vectors, which are masked
    loads = split = masked = guarded = varying = shuffled = gathered = 0.0
    for read in space.reads:
        if read.axes and max(read.axes) < space.rank:  # it is read once, before the reduction
            continue
        count = read.footprint(copies, scaled=(vector_axis, lanes)).elements
        step = min(read.strides[vector_axis], 1) if read.is_packed else read.strides[vector_axis]
        loads += count
        if step > MAX_SHUFFLED_STRIDE:
            gathered += count * lanes
        elif step > 1:
            shuffled += count * step
        elif step == 1 and not read.is_packed:
            masked += count * tail_share
            if any(read.strides[n] % lanes for n in read.axes if n != vector_axis):
                split += count * lanes * read.element_bytes / CACHE_LINE_BYTES
        if vector_axis in read.guarded_axes:
            masked += count
        elif read.guarded_axes:
            guarded += count
        if any(n >= space.rank and tiling.tile[n] < space.sizes[n] for n in read.guarded_axes):
            varying += read.footprint(_along(copies, read.guarded_axes), scaled=(vector_axis, lanes)).elements
    return CoreCounts(
        loads=loads,
        split_loads=split,
        masked_loads=masked,
        guarded_loads=guarded,
        varying_guards=varying,
        shuffled_loads=shuffled,
        gathered_lanes=gathered,
    )


def _along(extents: Sequence[int], axes: Collection[int]) -> list[int]:
    return [extent if n in axes else 1 for n, extent in enumerate(extents)]


def _values_kept(space: IterationSpace, tiling: Tiling, copies: Sequence[int]) -> int:
    """Counts the loaded values that hold registers, because a later copy of the body uses them again."""
    vector_axis = tiling.vector_axis
    unrolled = [n for n in (*tiling.reduce_order, *space.spatial_axes) if n != vector_axis]
    written_out = [n for n in (*unrolled, vector_axis) if copies[n] > 1]
    kept = 0
    for read in space.reads:
        extents = [1] * len(copies)
        inside, held = 1, int(not read.strides[vector_axis])  # a broadcast always needs a register
        for n in reversed(written_out):
            extents[n] = copies[n]
            distinct = read.footprint(extents, scaled=(vector_axis, space.lanes)).elements
            if distinct < inside * copies[n]:
                held = inside
            inside = distinct
        kept += held
    return kept + (space.instructions > 1)  # and one for a term, unless an FMA adds it as it makes it
