"""Chooses how to cut a kernel's result into bands, each of which one task takes through all the stages.

Small bands keep the stages' results in cache and the threads even. They also repeat the work on their borders, and
read the weights again. The estimate of cycles that weighs these up also decides which stages share a kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tilewright.ir import polynomial
from tilewright.ir.contraction import as_contraction
from tilewright.ir.cost import alternatives, arithmetic, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import Expr, as_size
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.schedule.tiles import register_tile
from tilewright.schedule.units import epilogues
from tilewright.target import Target

LAUNCH_CYCLES = 3000
TASK_CYCLES = 60
NEAR_BYTES_PER_CYCLE = 32  # for what stays in a core's second-level cache
FAR_BYTES_PER_CYCLE = 10
CACHE_SHARE = 0.7
UNCUT = 1 << 62  # the granule of an axis that must stay whole

Sizes = tuple[int, ...]


class Band(NamedTuple):
    sizes: Sizes  # along each axis of the result
    regions: Mapping[Buffer, Sizes]  # what one band needs of each stage
    cycles: float  # for the whole kernel, on all threads


@functools.lru_cache(maxsize=1024)
def best_band(kernel: Kernel, target: Target) -> Band:
    """Starts from the whole result, and keeps cutting whichever axis costs least."""
    model = _Model(kernel, target)
    choices = [
        list(_sizes(typical(size), granule)) for size, granule in zip(model.shape, model.granules(), strict=True)
    ]
    at = [0] * len(choices)
    best = current = model.band(tuple(sizes[0] for sizes in choices))
    while True:
        steps = [
            (model.band((*current.sizes[:n], sizes[at[n] + 1], *current.sizes[n + 1 :])), n)
            for n, sizes in enumerate(choices)
            if at[n] + 1 < len(sizes)
        ]
        if not steps:
            return best
        current, axis = min(steps, key=lambda step: step[0].cycles)
        at[axis] += 1
        if current.cycles < best.cycles:
            best = current
        elif current.cycles > 1.5 * best.cycles:
            return best


def granules(kernel: Kernel, target: Target) -> list[int]:
    return _Model(kernel, target).granules()


def stage_cycles(compute: Compute, region: Sizes, target: Target) -> float:
    """The time that one core takes over a region, with all its data in cache."""
    return _StageModel(compute, target).cycles(region)


def _sizes(extent: int, granule: int) -> Iterator[int]:
    """Band sizes from the whole extent down, each cutting it into about half as many pieces again."""
    last, count = max(extent, 1), 2
    yield last
    while granule < last:
        size = -(-extent // (count * granule)) * granule
        if size < last:
            yield (last := size)
        count += 2 if count < 8 else count // 4 * 2


class _StageModel:
    def __init__(self, compute: Compute, target: Target) -> None:
        self.compute, self._target = compute, target
        self.contraction = as_contraction(compute)
        self.reduce_sizes = tuple(map(typical, compute.reduce_shape))
        self._cycles_per_vector = (arithmetic(compute.body) + len(compute.loads)) / 2 / alternatives(compute.body) + 0.5
        self.reads = {
            source: [
                list(dict.fromkeys(load.args[n] for load in compute.loads if load.value == source))
                for n in range(len(source.shape))
            ]
            for source in compute.operands
        }

    def cycles(self, region: Sizes) -> float:
        depth, lanes = math.prod(self.reduce_sizes), self._target.lanes(self.compute.dtype.bytes)
        if self.contraction is None or not math.prod(region):
            return math.prod(region) * (depth * self._cycles_per_vector / lanes + 8 * (depth > 4 * lanes))
        sizes = dict(zip(self.compute.axes, region, strict=True))
        rows = sizes[self.contraction.rows[-1]] if self.contraction.rows else 1
        columns = sizes[self.contraction.columns[-1]]
        tile = register_tile(rows, columns, depth, self.compute.dtype.bytes, self._target)
        packing = 0 if self.contraction.has_weights else depth * columns / 2
        return (tile.cycles + packing) * math.prod(region) / (rows * columns)


class _Model:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self._kernel, self._target = kernel, target
        self._stages = {buffer: _StageModel(compute, target) for buffer, compute in kernel.stages}
        (self._result,) = kernel.results
        self.shape = self._result.shape
        self._whole = {buffer: tuple(map(typical, buffer.shape)) for buffer in (*kernel.operands, *self._stages)}
        self._in_registers = set(epilogues(kernel).values())

    def granules(self) -> list[int]:
        """For each axis of the result, a size that keeps bands aligned with vectors, rows and tiles in every stage."""
        found: dict[Buffer, list[int]] = {}
        for buffer, stage in self._stages.items():
            needs = dict.fromkeys(stage.compute.axes, 1)
            if stage.compute.axes and (stage.contraction or not stage.compute.combiner):
                needs[stage.compute.axes[-1]] = self._target.lanes(buffer.dtype.bytes)
            for selector in selectors(stage.compute.body):
                _align(selector, UNCUT if selector.op == "var" else 1, needs)
            for source, dimensions in stage.reads.items():
                for indices, granule in zip(dimensions, found.get(source, ()), strict=False):
                    for i in indices:
                        _align(i, granule, needs)
            found[buffer] = [needs[axis] for axis in stage.compute.axes]
        return found[self._result]

    def band(self, sizes: Sizes) -> Band:
        regions = self._regions(sizes)
        whole, threads = self._whole[self._result], self._target.threads
        tasks = math.prod(-(-extent // size) for extent, size in zip(whole, sizes, strict=True))
        bands = math.prod(whole) / math.prod(sizes)  # counts a short band as a fraction
        footprints = {
            buffer: math.prod(region) * buffer.dtype.bytes
            for buffer, region in regions.items()
            if buffer not in self._in_registers
        }
        cache = CACHE_SHARE * self._target.l2_bytes
        fits = sum(footprints.values()) <= cache
        work = sum(stage.cycles(regions[buffer]) + TASK_CYCLES for buffer, stage in self._stages.items())
        weights = activations = 0.0
        inner = sum(size for buffer, size in footprints.items() if buffer in self._stages and buffer != self._result)
        for buffer, size in footprints.items():
            total = math.prod(self._whole[buffer]) * buffer.dtype.bytes
            if buffer.scope == "constant":
                share = min(1.0, threads / max(tasks, 1)) if fits and size == total else 1.0
                weights += size * share / FAR_BYTES_PER_CYCLE
            elif buffer in self._stages and buffer != self._result:
                activations += 2 * size / (FAR_BYTES_PER_CYCLE if inner > cache else 2 * NEAR_BYTES_PER_CYCLE)
            else:
                activations += size / (NEAR_BYTES_PER_CYCLE if 2 * total <= cache * threads else FAR_BYTES_PER_CYCLE)
        # Weights are prefetched behind the arithmetic, though not for free.
        per_band = max(work, weights) + 0.3 * min(work, weights) + activations
        rounds = max(bands / threads, min(bands, math.ceil(tasks / threads) - (tasks - bands)))
        unevenness = 0.1 if threads > 1 else 0.0
        return Band(sizes, regions, per_band * (rounds + unevenness) + LAUNCH_CYCLES)

    def _regions(self, sizes: Sizes) -> dict[Buffer, Sizes]:
        regions = {self._result: sizes}
        for buffer, stage in reversed(self._stages.items()):
            compute = stage.compute
            extents = dict(zip(compute.axes + compute.reduce_axes, regions[buffer] + stage.reduce_sizes, strict=True))
            for source, dimensions in stage.reads.items():
                needed = [
                    min(size, _covered(indices, extents))
                    for size, indices in zip(self._whole[source], dimensions, strict=True)
                ]
                regions[source] = tuple(map(max, needed, regions.get(source, needed)))
        return regions


def _covered(indices: list[Expr], extents: Mapping[Expr, int]) -> int:
    """How many values some indices span between them."""
    offsets = [i.value if i.is_const else i.value[0] if i.op == "sum" else 0 for i in indices]
    return int(max(offsets) - min(offsets)) + max(_span(i, extents) for i in indices)


def _span(i: Expr, extents: Mapping[Expr, int]) -> int:
    if i.op == "var":
        return extents[i]
    if not i.sources and i.variables.isdisjoint(extents):
        return 1
    match i.op:
        case "sum":
            return 1 + sum(abs(c) * (_span(term, extents) - 1) for term, c in zip(i.args, i.value[1], strict=True))
        case "product":
            return 1 + math.prod(
                typical(f) if f.variables.isdisjoint(extents) else _span(f, extents) - 1 for f in i.args
            )
        case "floordiv":
            return -(-_span(i.args[0], extents) // typical(as_size(i.args[1])))
        case "mod":
            return min(_span(i.args[0], extents), typical(as_size(i.args[1])))
    return UNCUT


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
