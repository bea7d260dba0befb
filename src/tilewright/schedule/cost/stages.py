"""A numeric model of a kernel's stages: how much of each a tile of the result needs, and how long that takes.

If `y[i, j]` reads `x[i, j]`, `x[i + 1, j]` and `x[i + 2, j]`, a tile of 4 x 64 of `y` needs a region of 6 x 64 of `x`.
Bound inference finds the same exactly, for one schedule. Here a size may be an array, to weigh many tiles at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping

import numpy as np

from tilewright.ir import polynomial
from tilewright.ir.contraction import Contraction, contraction_of
from tilewright.ir.cost import alternatives, arithmetic, gate_of, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, Expr, as_size
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.reductions import is_row_reduction
from tilewright.schedule.cost.dot_products import dot_products_of
from tilewright.schedule.cost.register_tiles import Counts, equivalent_float_matmul, matmul_cycles
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

INSTRUCTIONS_PER_CYCLE = 2
STORE_CYCLES = 1  # for a vector
HORIZONTAL_REDUCTION_CYCLES = 12  # to combine the lanes of a vector
DOT_PRODUCT_CYCLES = 0.7  # for a vector of terms
PACKING_CYCLES = 4  # for a vector of the right operand
WHOLE_AXIS = 1 << 62  # the tile alignment of an axis that must not be cut
UNBOUNDED = 1 << 30  # a span beyond any axis, yet small enough for sums of spans to fit in 64 bits

Region = tuple[Counts, ...]  # a size for each axis


class StageModel:
    """What the cost model knows about one compute."""

    def __init__(self, compute: Compute, target: Target) -> None:
        self.compute = compute
        self._target = target
        self.is_dot_products = dot_products_of(compute) is not None
        self.contraction = None if self.is_dot_products else contraction_of(compute)
        self.is_gated = gate_of(compute) is not None
        self.reduces_rows = self.is_dot_products or (not self.contraction and is_row_reduction(compute))
        self.lanes = target.lanes(compute.dtype.bytes)
        self.reduce_sizes = tuple(map(typical, compute.reduce_shape))
        self.selectors = selectors(compute.body)
        self.reads = {source: _indices_by_axis(compute, source) for source in compute.operands}
        instructions = arithmetic(compute.body) + len(compute.loads)
        self._cycles_per_vector = instructions / INSTRUCTIONS_PER_CYCLE / alternatives(compute.body) + STORE_CYCLES

    def cycles(self, region: Region, *, with_packing: bool = True) -> Counts:
        """Returns the time that one core takes to compute a region, with all its data in cache."""
        if self.is_gated:  # all that usually runs is the test, once for many elements
            return math.prod(region[:-2])
        k = math.prod(self.reduce_sizes)
        if self.contraction is not None:
            return self._contraction_cycles(self.contraction, region, k, with_packing=with_packing)
        if self.is_dot_products:
            return math.prod(region) * (k * DOT_PRODUCT_CYCLES / self.lanes + HORIZONTAL_REDUCTION_CYCLES)
        if self.reduces_rows or not region:
            return math.prod(region) * (k * self._cycles_per_vector / self.lanes + HORIZONTAL_REDUCTION_CYCLES)
        vectors = math.prod(region[:-1]) * ceil_div(region[-1], self.lanes)
        return vectors * k * self._cycles_per_vector

    def _contraction_cycles(self, contraction: Contraction, region: Region, k: int, *, with_packing: bool) -> Counts:
        size_of = dict(zip(self.compute.axes, region, strict=True))
        rows = np.maximum(size_of[contraction.rows[-1]] if contraction.rows else 1, 1)
        columns = np.maximum(size_of[contraction.columns[-1]], 1)
        intrinsic = intrinsic_for(self.compute, contraction, self._target.intrinsics)
        steps, target = equivalent_float_matmul(k, intrinsic, self._target)
        per_element = matmul_cycles(rows, columns, steps, self.lanes, target) / (rows * columns)
        if with_packing and not contraction.has_weights:
            rows_served = np.maximum(math.prod(size_of[axis] for axis in contraction.rows), 1)
            per_element = per_element + k * PACKING_CYCLES / self.lanes / rows_served
        return per_element * math.prod(region)


def _indices_by_axis(compute: Compute, source: Buffer) -> list[list[Expr]]:
    """Returns, for each axis of a buffer, the distinct indices at which a compute reads it."""
    loads = [load for load in compute.loads if load.value == source]
    return [list(dict.fromkeys(load.args[n] for load in loads)) for n in range(len(source.shape))]


StageModels = Mapping[Buffer, StageModel]  # producers first, so the last is the result
_stage_model = functools.lru_cache(maxsize=1024)(StageModel)


def stage_models(kernel: Kernel, target: Target) -> StageModels:
    return {buffer: _stage_model(compute, target) for buffer, compute in kernel.stages}


def stage_cycles(compute: Compute, target: Target) -> float:
    """Returns the time that one core takes over a whole stage, with all its data in cache."""
    return float(_stage_model(compute, target).cycles(tuple(map(typical, compute.shape))))


def cold_buffers(stages: StageModels) -> set[Buffer]:
    """Returns the buffers that only gated stages write or read. They take no room in a cache on a usual run."""
    gated = {buffer for buffer, stage in stages.items() if stage.is_gated}
    gated_reads = {source for buffer in gated for source in stages[buffer].reads}
    usual_reads = {source for buffer, stage in stages.items() if buffer not in gated for source in stage.reads}
    return gated | (gated_reads - usual_reads)


def region_bytes(buffer: Buffer, region: Region) -> Counts:
    return math.prod(region) * buffer.dtype.bytes


def regions_of(stages: StageModels, tile: Region) -> dict[Buffer, Region]:
    """Returns the region of every stage and operand that a tile of the result needs.

    A stage computes the hull of what its consumers read, even if those are slices far apart.
    """
    result = list(stages)[-1]
    regions = {result: tile}
    hulls: dict[tuple[Buffer, int], tuple[int, Counts]] = {}  # the start and the end along each axis of each buffer
    for buffer, stage in reversed(list(stages.items())):
        compute = stage.compute
        extents = dict(zip(compute.axes + compute.reduce_axes, regions[buffer] + stage.reduce_sizes, strict=True))
        for source, indices_by_axis in stage.reads.items():
            needed = []
            for n, indices in enumerate(indices_by_axis):
                start, end = _range_needed(indices, extents, is_stage=source in stages)
                earlier_start, earlier_end = hulls.get((source, n), (start, end))
                start, end = min(earlier_start, start), np.maximum(earlier_end, end)
                hulls[source, n] = start, end
                needed.append(np.clip(end - start, 1, typical(source.shape[n])))
            regions[source] = tuple(needed)
    return regions


def _range_needed(indices: list[Expr], extents: Mapping[Expr, Counts], *, is_stage: bool) -> tuple[int, Counts]:
    """Returns the start and the end of what some indices cover along one axis of a stage or an operand.

    A stage must compute all that an index from data could pick, and all that lies between its consumers' ranges. Of an
    operand, only what is picked is read, so just the length counts and the range starts at zero.
    """
    if not is_stage and indices[0].sources:
        return 0, math.prod(extents.get(variable, 1) for variable in indices[0].variables)
    offsets = [polynomial.terms(i).get(ONE, 0) for i in indices]
    without_offsets = dict.fromkeys(i - offset for i, offset in zip(indices, offsets, strict=True))
    widest = functools.reduce(np.maximum, (_span(i, extents) for i in without_offsets))
    length = min(max(offsets) - min(offsets), UNBOUNDED) + widest
    start = min(max(min(offsets), -UNBOUNDED), UNBOUNDED) if is_stage else 0
    return start, start + length


def _span(i: Expr, extents: Mapping[Expr, Counts]) -> Counts:
    """Estimates how many values lie from the least of an index to its greatest, as its axes cover their extents."""
    if i.op == "var":
        return extents[i]
    if not i.sources and i.variables.isdisjoint(extents):
        return 1
    match i.op:
        case "sum":
            terms = zip(i.args, i.value[1], strict=True)
            return 1 + sum(min(abs(coefficient), UNBOUNDED) * (_span(term, extents) - 1) for term, coefficient in terms)
        case "product":
            return 1 + math.prod(
                typical(factor) if factor.variables.isdisjoint(extents) else _span(factor, extents) - 1
                for factor in i.args
            )
        case "floordiv":
            return ceil_div(_span(i.args[0], extents), typical(as_size(i.args[1])))
        case "mod":
            return np.minimum(_span(i.args[0], extents), typical(as_size(i.args[1])))
    return UNBOUNDED


def tile_alignments(stages: StageModels) -> list[int]:
    """Returns, for each axis of the result, the multiple that keeps a tile aligned with the vectors of every stage.

    If a stage has vectors of 8 along an axis that the result reads at `2 * i`, tiles of `i` must be multiples of 4.
    """
    alignments_of: dict[Buffer, list[int]] = {}
    result = list(stages)[-1]
    for buffer, stage in stages.items():
        axes = stage.compute.axes
        alignments = dict.fromkeys(axes, 1)
        needs_whole_vectors = not stage.reduces_rows if stage.compute.reducer else buffer == result
        if axes and needs_whole_vectors:
            alignments[axes[-1]] = stage.lanes
        for selector in stage.selectors:  # a tile holds all the alternatives, so that they can be unrolled
            _align(selector, WHOLE_AXIS if selector.op == "var" else 1, alignments)
        for source, indices_by_axis in stage.reads.items():
            for n, alignment in enumerate(alignments_of.get(source, ())):
                for i in indices_by_axis[n]:
                    _align(i, alignment, alignments)
        alignments_of[buffer] = [alignments[axis] for axis in axes]
    return alignments_of[result]


def _align(i: Expr, multiple: int, alignments: dict[Expr, int]) -> None:
    """Raises the alignments of the axes in an index, so that it moves by whole multiples from one tile to the next."""
    for term, coefficient in polynomial.terms(i).items():
        term_multiple = WHOLE_AXIS if multiple == WHOLE_AXIS else multiple // math.gcd(multiple, coefficient)
        if term in alignments:
            alignments[term] = min(WHOLE_AXIS, math.lcm(alignments[term], term_multiple))
        elif term.op in ("floordiv", "mod") and term.args[1].is_const:
            dividend, divisor = term.args
            period = divisor.value * term_multiple if term.op == "floordiv" else divisor.value
            _align(dividend, min(WHOLE_AXIS, period), alignments)
        elif term.op == "product":
            for factor in term.args:
                _align(factor, 1, alignments)
        else:
            for axis in alignments.keys() & term.variables:
                alignments[axis] = WHOLE_AXIS
