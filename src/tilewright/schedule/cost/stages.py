"""A numeric sketch of a kernel: how much of each stage a part of the result needs, and how long that takes.

Sizes may be arrays, to weigh many ways of cutting the result at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from tilewright.ir import polynomial
from tilewright.ir.contraction import contraction_of
from tilewright.ir.cost import alternatives, arithmetic, gate_of, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, Expr, as_size
from tilewright.ir.indexing import typical
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import is_row_reduction
from tilewright.schedule.cost.register_tiles import Counts, in_steps, matmul_cycles
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

ROW_CYCLES = 12  # to combine the lanes of a vector
UNCUT = 1 << 62  # the granule of an axis that must stay whole
HUGE = 1 << 30

Region = tuple[Counts, ...]


class StageModel:
    def __init__(self, compute: Compute, target: Target) -> None:
        self.compute, self._target = compute, target
        self.contraction = contraction_of(compute)
        self.is_gated = gate_of(compute) is not None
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
        if self.is_gated:  # all that usually runs is the test, once for many elements
            return math.prod(region[:-2])
        if self.contraction is None:
            if self.reduces_rows or not region:
                return count * (depth * self._cycles_per_vector / self.lanes + ROW_CYCLES)
            return math.prod(region[:-1]) * -(-region[-1] // self.lanes) * depth * self._cycles_per_vector
        sizes = dict(zip(self.compute.axes, region, strict=True))
        rows = np.maximum(sizes[self.contraction.rows[-1]] if self.contraction.rows else 1, 1)
        columns = np.maximum(sizes[self.contraction.columns[-1]], 1)
        all_rows = np.maximum(math.prod(sizes[axis] for axis in self.contraction.rows), 1)
        packing = 0 if self.contraction.has_weights or not packs else depth * 4 / self.lanes / all_rows
        steps, target = in_steps(
            depth, intrinsic_for(self.compute, self.contraction, self._target.intrinsics), self._target
        )
        return (matmul_cycles(rows, columns, steps, self.lanes, target) / (rows * columns) + packing) * count


Stages = Mapping[Buffer, StageModel]  # the last is the result
_stage_model = functools.lru_cache(maxsize=1024)(StageModel)


def stages_of(kernel: Kernel, target: Target) -> Stages:
    return {buffer: _stage_model(compute, target) for buffer, compute in kernel.stages}


def cold_buffers(stages: Stages) -> set[Buffer]:
    """The buffers that only gated stages write or read, which take no room in a cache on a usual run."""
    gated = {buffer for buffer, stage in stages.items() if stage.is_gated}
    gated_reads = {source for buffer in gated for source in stages[buffer].reads}
    usual_reads = {source for buffer, stage in stages.items() if buffer not in gated for source in stage.reads}
    return gated | (gated_reads - usual_reads)


def stage_cycles(compute: Compute, target: Target) -> float:
    """The time that one core takes over a whole stage, with all its data in cache."""
    return float(_stage_model(compute, target).cycles(tuple(map(typical, compute.shape))))


def regions_of(stages: Stages, sizes: Region) -> dict[Buffer, Region]:
    """A stage computes the hull of what its readers need, even if those are slices far apart."""
    regions, hulls = {list(stages)[-1]: sizes}, dict[tuple[Buffer, int], tuple[int, Counts]]()
    for buffer, stage in reversed(list(stages.items())):
        compute = stage.compute
        extents = dict(zip(compute.axes + compute.reduce_axes, regions[buffer] + stage.reduce_sizes, strict=True))
        for source, dimensions in stage.reads.items():
            needed = []
            for n, (size, indices) in enumerate(zip(source.shape, dimensions, strict=True)):
                first, span = _covered(indices, extents, source in stages)
                first = first if source in stages else 0
                start, end = hulls.get((source, n), (first, first + span))
                start, end = hulls[source, n] = min(start, first), np.maximum(end, first + span)
                needed.append(np.clip(end - start, 1, typical(size)))
            regions[source] = tuple(needed)
    return regions


def _covered(indices: list[Expr], extents: Mapping[Expr, Counts], is_computed: bool) -> tuple[int, Counts]:
    """The least offset of some indices, and how many values they span between them. A stage must compute all that
    data could pick, but of an operand only what is picked is read."""
    if not is_computed and indices[0].sources:
        return 0, math.prod(extents.get(v, 1) for v in indices[0].variables)
    offsets = [polynomial.terms(i).get(ONE, 0) for i in indices]
    shapes = dict.fromkeys(i - offset for i, offset in zip(indices, offsets, strict=True))
    widest = functools.reduce(np.maximum, (_span(i, extents) for i in shapes))
    return min(max(min(offsets), -HUGE), HUGE), min(max(offsets) - min(offsets), HUGE) + widest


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


def tile_alignments(stages: Stages) -> list[int]:
    """For each axis of the result, a size that keeps bands aligned with vectors, rows and tiles in every stage."""
    found: dict[Buffer, list[int]] = {}
    result = list(stages)[-1]
    for buffer, stage in stages.items():
        needs = dict.fromkeys(stage.compute.axes, 1)
        if stage.compute.axes and (not stage.reduces_rows if stage.compute.reducer else buffer == result):
            needs[stage.compute.axes[-1]] = stage.lanes
        for selector in stage.selectors:
            _align(selector, UNCUT if selector.op == "var" else 1, needs)
        for source, dimensions in stage.reads.items():
            for indices, alignment in zip(dimensions, found.get(source, ()), strict=False):
                for i in indices:
                    _align(i, alignment, needs)
        found[buffer] = [needs[axis] for axis in stage.compute.axes]
    return found[result]


def _align(i: Expr, alignment: int, needs: dict[Expr, int]) -> None:
    """Raises the granules of the axes in `i`, so that a band moves `i` by a multiple of `alignment`."""
    for term, coefficient in polynomial.terms(i).items():
        step = UNCUT if alignment == UNCUT else alignment // math.gcd(alignment, coefficient)
        if term in needs:
            needs[term] = min(UNCUT, math.lcm(needs[term], step))
        elif term.op in ("floordiv", "mod") and term.args[1].is_const:
            _align(term.args[0], min(UNCUT, term.args[1].value * (step if term.op == "floordiv" else 1)), needs)
        elif term.op == "product":
            for factor in term.args:
                _align(factor, 1, needs)
        else:
            needs.update((axis, UNCUT) for axis in list(needs) if axis in term.variables)
