"""Chooses how to cut a kernel's result into bands, each of which one task takes through all the stages.

Small bands keep the stages' results in cache and the threads even. They also repeat the work on their borders, and
read the weights again. The estimate of cycles that weighs these up also decides which stages share a kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tilewright.ir import polynomial
from tilewright.ir.contraction import as_contraction
from tilewright.ir.cost import alternatives, arithmetic, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, Expr, as_size
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.schedule.tiles import Counts, product_cycles
from tilewright.schedule.units import epilogues, is_row_reduction
from tilewright.target import Target

LAUNCH_CYCLES = 4000
TASK_CYCLES = 60
ROW_CYCLES = 12  # to combine the lanes of a vector
NEAR_BYTES_PER_CYCLE = 32  # for one core, from its second-level cache
FAR_BYTES_PER_CYCLE = 8  # from the shared cache or another core
MEMORY_BYTES_PER_CYCLE = 5
CACHE_SHARE = 0.6
UNEVENNESS = 0.25  # of a band: how long the other threads wait for the last
STRIP_PASSES = 4  # over a stage's result: to fetch it, write it back and read it about twice
MAX_STRIP_STEPS = 32
MAX_CANDIDATES = 4000
UNCUT = 1 << 62  # the granule of an axis that must stay whole
HUGE = 1 << 30

Region = tuple[Counts, ...]


class Band(NamedTuple):
    regions: Mapping[Buffer, tuple[int, ...]]  # what one band needs of each stage
    granules: tuple[int, ...]
    cycles: float  # for the whole kernel, on all threads


class Strip(NamedTuple):
    axis: int
    regions: Mapping[Buffer, tuple[int, ...]]  # of the stages that go strip by strip


@functools.lru_cache(maxsize=1024)
def best_band(kernel: Kernel, target: Target) -> Band:
    """Estimates every way of cutting at once, as arrays with a dimension for each axis of the result."""
    stages = {buffer: _stage_model(compute, target) for buffer, compute in kernel.stages}
    (result,) = kernel.results
    granules = _granules(stages, result)
    choices = [_sizes(typical(size), granule) for size, granule in zip(result.shape, granules, strict=True)]
    for sizes, size in zip(choices[:-1], result.shape, strict=False):
        if not isinstance(size, int) and len(sizes) > 1:  # an open size may be large, so count on cutting it
            del sizes[0]
    while math.prod(map(len, choices)) > MAX_CANDIDATES:
        longest = max(choices, key=len)
        del longest[1::2]
    regions = _regions(stages, result, np.ix_(*choices))
    cycles = np.broadcast_to(_cycles(kernel, stages, regions, target), tuple(map(len, choices)))
    best = np.unravel_index(cycles.argmin(), cycles.shape)
    chosen = {b: tuple(int(np.broadcast_to(size, cycles.shape)[best]) for size in regions[b]) for b in stages}
    return Band(chosen, tuple(granules), float(cycles[best]))


def best_strip(kernel: Kernel, band: Band, target: Target) -> Strip | None:
    """A finer cut of a band along one axis, so that the last stages hand over their results in the first cache."""
    stages = {buffer: _stage_model(compute, target) for buffer, compute in kernel.stages}
    (result,) = kernel.results
    whole, in_registers = band.regions[result], set(epilogues(kernel).values())
    best: tuple[float, Strip] | None = None
    for axis, (size, granule) in enumerate(zip(whole[:-1], band.granules, strict=False)):
        if granule >= size:
            continue
        sizes = np.array([size, *range(granule, min(size, granule * MAX_STRIP_STEPS), granule)])
        regions = _regions(stages, result, (*whole[:axis], sizes, *whole[axis + 1 :]))
        members = _followers(kernel, regions, size / sizes, target)
        footprint = sum(math.prod(regions[b]) * b.dtype.bytes for b in members - in_registers - {result}) + 0 * sizes
        misses = np.clip(footprint / target.l1_bytes - CACHE_SHARE, 0, 1)
        each = sum(stages[b].cycles(regions[b], packs=False) + TASK_CYCLES for b in stages if b in members)
        cycles = (
            (each + misses * footprint * STRIP_PASSES / NEAR_BYTES_PER_CYCLE)
            * (size / sizes + np.ceil(size / sizes))
            / 2
        )
        at = int(cycles.argmin())
        if at and (best is None or cycles[0] - cycles[at] > best[0]):
            chosen = {b: tuple(int(np.broadcast_to(n, sizes.shape)[at]) for n in regions[b]) for b in members}
            best = cycles[0] - cycles[at], Strip(axis, chosen)
    return best and best[1]


def _followers(kernel: Kernel, regions: Mapping[Buffer, Region], counts: Counts, target: Target) -> set[Buffer]:
    """The stages that can go strip by strip, as they repeat no work and their weights stay in cache."""
    computes, finished = dict(kernel.stages), epilogues(kernel)
    members: set[Buffer] = set()
    for buffer in reversed(computes):
        unit = {buffer, finished.get(buffer, buffer)}
        work = math.prod(regions[buffer]) * counts
        weights = [b for member in unit for b in computes[member].operands if b.scope == "constant"]
        is_light = sum(np.max(math.prod(regions[b])) * b.dtype.bytes for b in weights) <= target.l2_bytes / 8
        is_private = all(reader in members for reader in computes if buffer in computes[reader].operands)
        if buffer not in finished.values() and is_private and is_light and np.all(work <= work[0] * 1.01):
            members |= unit
    return members


def stage_cycles(compute: Compute, target: Target) -> float:
    """The time that one core takes over a whole stage, with all its data in cache."""
    return float(_stage_model(compute, target).cycles(tuple(map(typical, compute.shape))))


class _StageModel:
    def __init__(self, compute: Compute, target: Target) -> None:
        self.compute, self._target = compute, target
        self.contraction = as_contraction(compute)
        self.reduces_rows = not self.contraction and is_row_reduction(compute)
        self.lanes = target.lanes(compute.dtype.bytes)
        self.reduce_sizes = tuple(map(typical, compute.reduce_shape))
        self.selectors = selectors(compute.body)
        self._cycles_per_vector = (arithmetic(compute.body) + len(compute.loads)) / 2 / alternatives(compute.body) + 1
        self.reads = {
            source: [
                list(dict.fromkeys(load.args[n] for load in compute.loads if load.value == source))
                for n in range(len(source.shape))
            ]
            for source in compute.operands
        }

    def cycles(self, region: Region, packs: bool = True) -> Counts:
        depth, count = math.prod(self.reduce_sizes), math.prod(region)
        if self.contraction is None:
            if self.reduces_rows or not region:
                return count * (depth * self._cycles_per_vector / self.lanes + ROW_CYCLES)
            return math.prod(region[:-1]) * -(-region[-1] // self.lanes) * depth * self._cycles_per_vector
        sizes = dict(zip(self.compute.axes, region, strict=True))
        rows = np.maximum(sizes[self.contraction.rows[-1]] if self.contraction.rows else 1, 1)
        columns = np.maximum(sizes[self.contraction.columns[-1]], 1)
        packing = 0 if self.contraction.has_weights or not packs else depth * columns * 4 / self.lanes
        return (product_cycles(rows, columns, depth, self.lanes, self._target) + packing) * count / (rows * columns)


_stage_model = functools.lru_cache(maxsize=1024)(_StageModel)


def _cycles(
    kernel: Kernel, stages: Mapping[Buffer, _StageModel], regions: Mapping[Buffer, Region], target: Target
) -> Counts:
    (result,) = kernel.results
    cuts = [max(typical(extent), 1) / size for extent, size in zip(result.shape, regions[result], strict=True)]
    tasks, bands = math.prod(map(np.ceil, cuts)), math.prod(cuts)  # the latter counts a short band as a fraction
    in_registers = set(epilogues(kernel).values())
    footprints = {b: math.prod(region) * b.dtype.bytes for b, region in regions.items() if b not in in_registers}
    cache = CACHE_SHARE * target.l2_bytes
    inner = [buffer for buffer in footprints if buffer in stages and buffer != result]
    # A stage's memory is in use only while it is written and read.
    busiest = functools.reduce(
        np.maximum,
        (
            sum(footprints.get(b, 0) for b in (buffer, *stage.reads) if b.scope != "constant")
            for buffer, stage in stages.items()
        ),
    )
    pressure = np.clip((busiest + sum(footprints[b] for b in inner)) / (2 * cache) - 0.5, 0, 1)
    are_weights_kept = sum(footprints.values()) <= cache
    weights: Counts = 0.0
    traffic: Counts = 0.0
    for buffer, size in footprints.items():
        total = typical(buffer.size) * buffer.dtype.bytes
        if buffer.scope == "constant":  # read from memory once, and again from the shared cache if they were evicted
            first = np.minimum(size, total / bands)
            again = np.where(are_weights_kept & (size == total), np.minimum(1, (target.threads - 1) / tasks), 1)
            weights = weights + first / MEMORY_BYTES_PER_CYCLE + (size - first) * again / FAR_BYTES_PER_CYCLE
        elif buffer in inner:
            traffic = traffic + 2 * size * (0.3 / NEAR_BYTES_PER_CYCLE + pressure / FAR_BYTES_PER_CYCLE)
        else:  # neighbouring kernels mostly share out whole rows, so only those are likely to be on the right core
            is_whole_rows = regions[buffer][-1] == typical(buffer.shape[-1]) if buffer.shape else True
            nearness = np.where(is_whole_rows, 0.6, 0.3) * (2 * total <= cache * target.threads)
            traffic = traffic + size * (nearness / NEAR_BYTES_PER_CYCLE + (1 - nearness) / FAR_BYTES_PER_CYCLE)
    work = sum(stage.cycles(regions[buffer]) + TASK_CYCLES for buffer, stage in stages.items())
    per_band = np.maximum(work, weights) + 0.4 * np.minimum(work, weights) + traffic  # prefetching is not free
    rounds = np.maximum(bands / target.threads, np.ceil(tasks / target.threads) - (tasks - bands))
    return per_band * (np.maximum(rounds, 1) + UNEVENNESS * (target.threads > 1)) + LAUNCH_CYCLES


def _sizes(extent: int, granule: int) -> list[int]:
    """Band sizes from the whole extent down: every even cut into a few pieces, and fewer of the finer ones."""
    sizes, count = [max(extent, 1)], 2
    while granule < sizes[-1]:
        size = -(-extent // (count * granule)) * granule
        sizes += [size] if size < sizes[-1] else []
        count += 1 if count < 16 else count // 4
    return sizes


def _regions(stages: Mapping[Buffer, _StageModel], result: Buffer, sizes: Region) -> dict[Buffer, Region]:
    regions = {result: sizes}
    for buffer, stage in reversed(list(stages.items())):
        compute = stage.compute
        extents = dict(zip(compute.axes + compute.reduce_axes, regions[buffer] + stage.reduce_sizes, strict=True))
        for source, dimensions in stage.reads.items():
            needed = [
                np.minimum(typical(size), _covered(indices, extents, source in stages))
                for size, indices in zip(source.shape, dimensions, strict=True)
            ]
            regions[source] = tuple(map(np.maximum, needed, regions.get(source, needed)))
    return regions


def _covered(indices: list[Expr], extents: Mapping[Expr, Counts], is_computed: bool) -> Counts:
    """How many values some indices span between them. A stage must compute all that data could pick, but of an
    operand only what is picked is read."""
    if not is_computed and indices[0].sources:
        return math.prod(extents.get(v, 1) for v in indices[0].variables)
    offsets = [polynomial.terms(i).get(ONE, 0) for i in indices]
    shapes = dict.fromkeys(i - offset for i, offset in zip(indices, offsets, strict=True))
    return min(max(offsets) - min(offsets), HUGE) + functools.reduce(np.maximum, (_span(i, extents) for i in shapes))


def _span(i: Expr, extents: Mapping[Expr, Counts]) -> Counts:
    if i.op == "var":
        return extents[i]
    if not i.sources and i.variables.isdisjoint(extents):
        return 1
    match i.op:
        case "sum":
            return 1 + sum(
                min(abs(c), HUGE) * (_span(term, extents) - 1) for term, c in zip(i.args, i.value[1], strict=True)
            )
        case "product":
            return 1 + math.prod(
                typical(f) if f.variables.isdisjoint(extents) else _span(f, extents) - 1 for f in i.args
            )
        case "floordiv":
            return -(-_span(i.args[0], extents) // typical(as_size(i.args[1])))
        case "mod":
            return np.minimum(_span(i.args[0], extents), typical(as_size(i.args[1])))
    return HUGE


def _granules(stages: Mapping[Buffer, _StageModel], result: Buffer) -> list[int]:
    """For each axis of the result, a size that keeps bands aligned with vectors, rows and tiles in every stage."""
    found: dict[Buffer, list[int]] = {}
    for buffer, stage in stages.items():
        needs = dict.fromkeys(stage.compute.axes, 1)
        if stage.compute.axes and (not stage.reduces_rows if stage.compute.combiner else buffer == result):
            needs[stage.compute.axes[-1]] = stage.lanes
        for selector in stage.selectors:
            _align(selector, UNCUT if selector.op == "var" else 1, needs)
        for source, dimensions in stage.reads.items():
            for indices, granule in zip(dimensions, found.get(source, ()), strict=False):
                for i in indices:
                    _align(i, granule, needs)
        found[buffer] = [needs[axis] for axis in stage.compute.axes]
    return found[result]


def _align(i: Expr, granule: int, needs: dict[Expr, int]) -> None:
    """Raises the granules of the axes in `i`, so that a band moves `i` by a multiple of `granule`."""
    for term, coefficient in polynomial.terms(i).items():
        step = UNCUT if granule == UNCUT else granule // math.gcd(granule, coefficient)
        if term in needs:
            needs[term] = min(UNCUT, math.lcm(needs[term], step))
        elif term.op in ("floordiv", "mod") and term.args[1].is_const:
            _align(term.args[0], min(UNCUT, term.args[1].value * (step if term.op == "floordiv" else 1)), needs)
        elif term.op == "product":
            for factor in term.args:
                _align(factor, 1, needs)
        else:
            needs.update((axis, UNCUT) for axis in list(needs) if axis in term.variables)
