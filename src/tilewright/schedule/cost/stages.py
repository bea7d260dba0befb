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
from tilewright.ir.contraction import Contraction, stride
from tilewright.ir.cost import alternatives, arithmetic, gate_of, selectors
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, Expr, as_size
from tilewright.ir.indexing import typical
from tilewright.ir.integers import ceil_div
from tilewright.ir.kernel import Kernel
from tilewright.ir.loops import Buffer
from tilewright.ir.ordered import update_of
from tilewright.ir.panels import panel_width
from tilewright.ir.ragged import contraction_within_bounds
from tilewright.schedule.cost.core_counts import core_counts
from tilewright.schedule.cost.iteration_spaces import iteration_space
from tilewright.schedule.cost.loop_nests import CORE_PRICES, priced
from tilewright.schedule.cost.matrix_tiles import SIDE, matrix_cycles
from tilewright.schedule.cost.register_tiles import Counts, equivalent_float_matmul, matmul_cycles
from tilewright.schedule.cost.tilings import best_register_tiles, best_vector_axis
from tilewright.schedule.tensorization import intrinsic_for
from tilewright.target import Target

INSTRUCTIONS_PER_CYCLE = 2
PANEL_INSTRUCTIONS_PER_CYCLE = 5  # as the rows of a tile share those that unpack the weights
STORE_CYCLES = 1  # for a vector
MIN_PACKED_ROWS = 32  # fewer do not repay a copy of the right operand at run time
PACKING_CYCLES = 4  # for a vector of the right operand
WHOLE_AXIS = 1 << 62  # the tile alignment of an axis that must not be cut
UNBOUNDED = 1 << 30  # a span beyond any axis, yet small enough for sums of spans to fit in 64 bits

Region = tuple[Counts, ...]  # a size for each axis


class StageModel:
    """What the cost model knows about one compute."""

    def __init__(self, compute: Compute, target: Target) -> None:
        self.compute = compute
        self._target = target
        self.lanes = target.lanes(compute.dtype.lane_bytes)
        self.is_gated = gate_of(compute) is not None
        self.contraction = None if self.is_gated else _as_matmul(compute, target)
        self.intrinsic = intrinsic_for(compute, self.contraction, target.fast_intrinsics) if self.contraction else None
        self.vector_axis = len(compute.shape) - 1  # among the spatial axes and then the reduction axes
        self.reduce_sizes = tuple(map(typical, compute.reduce_shape))
        self.selectors = selectors(compute.body)
        self.reads = {source: _indices_by_axis(compute, source) for source in compute.operands}
        if width := panel_width(compute):  # which takes the place of a vector
            instructions = math.prod(self.reduce_sizes) * (arithmetic(compute.body) + 1) * ceil_div(width, self.lanes)
            self.contraction, self.lanes = None, width
            self._cycles_per_vector = instructions / PANEL_INSTRUCTIONS_PER_CYCLE
        elif compute.reducer and compute.reduce_shape and not self.contraction and not self.is_gated:
            self.vector_axis, self._cycles_per_vector = _by_best_tiling(compute, target)
        else:
            instructions = arithmetic(compute.body) + len(compute.loads)
            self._cycles_per_vector = instructions / INSTRUCTIONS_PER_CYCLE / alternatives(compute.body) + STORE_CYCLES

    @property
    def has_spatial_vectors(self) -> bool:
        return 0 <= self.vector_axis < len(self.compute.shape)

    def cycles(self, region: Region, *, with_packing: bool = True) -> Counts:
        """Returns the time that one core takes to compute a region, with all its data in cache."""
        if self.is_gated:  # all that usually runs is the test, once for many elements
            return math.prod(region[:-2])
        if self.contraction is not None:
            k = math.prod(self.reduce_sizes)
            return self._contraction_cycles(self.contraction, region, k, with_packing=with_packing)
        counts = [ceil_div(size, self.lanes) if n == self.vector_axis else size for n, size in enumerate(region)]
        return math.prod(counts) * self._cycles_per_vector

    def _contraction_cycles(self, contraction: Contraction, region: Region, k: int, *, with_packing: bool) -> Counts:
        size_of = dict(zip(self.compute.axes, region, strict=True))
        rows = np.maximum(size_of[contraction.rows[-1]] if contraction.rows else 1, 1)
        columns = np.maximum(size_of[contraction.columns[-1]], 1)
        intrinsic = self.intrinsic
        if intrinsic and intrinsic.scope == "tile":
            steps = k // intrinsic.k_multiple(self.compute.reduce_shape[-1])
            if len(contraction.rows) > 1:  # short rows are stacked
                rows = np.where(rows <= intrinsic.m, rows * np.clip(size_of[contraction.rows[-2]], 1, SIDE), rows)
            cycles = matrix_cycles(rows, columns, steps, intrinsic)
        else:
            steps, target = equivalent_float_matmul(k, intrinsic, self._target)
            cycles = matmul_cycles(rows, columns, steps, self.lanes, target)
        per_element = cycles / (rows * columns)
        if with_packing and not contraction.has_weights:
            rows_served = np.maximum(math.prod(size_of[axis] for axis in contraction.rows), 1)
            per_element = per_element + k * PACKING_CYCLES / self.lanes / rows_served
        return per_element * math.prod(region)


def _as_matmul(compute: Compute, target: Target) -> Contraction | None:
    """Returns the compute as a contraction, if it has the rows and the columns that make that its plain structure."""
    contraction = contraction_within_bounds(compute)
    if contraction is None or contraction.columns[-1] is not compute.axes[-1]:
        return None
    fills_vectors = typical(compute.shape[-1]) >= target.lanes(compute.dtype.lane_bytes)
    is_contiguous = contraction.has_weights or stride(contraction.right, compute.axes[-1]) is ONE
    rows = math.prod(typical(axis.extent) for axis in contraction.rows)
    is_plain = fills_vectors and (is_contiguous or rows >= MIN_PACKED_ROWS)
    return contraction if is_plain or intrinsic_for(compute, contraction, target.fast_intrinsics) else None


def _by_best_tiling(compute: Compute, target: Target) -> tuple[int, float]:
    """Returns a reduction's vector axis, and the cycles of a vector of its results, or of one if they are scalars."""
    space = iteration_space(compute, target)
    tiling = best_register_tiles(space, best_vector_axis(space))[0]
    results = [ceil_div(space.sizes[n], space.lanes if n == tiling.vector_axis else 1) for n in space.spatial_axes]
    cycles = priced(core_counts(space, tiling), CORE_PRICES) / math.prod(results)
    return tiling.vector_axis, cycles


def _indices_by_axis(compute: Compute, source: Buffer) -> list[list[Expr]]:
    """Returns, for each axis of a buffer, the distinct indices at which a compute reads it."""
    loads = [load for load in compute.loads if load.value == source]
    return [list(dict.fromkeys(load.args[n] for load in loads)) for n in range(len(source.shape))]


StageModels = Mapping[Buffer, StageModel]  # producers first, so the last is the result
stage_model = functools.lru_cache(maxsize=1024)(StageModel)


def stage_models(kernel: Kernel, target: Target) -> StageModels:
    return {buffer: stage_model(compute, target) for buffer, compute in kernel.stages}


def stage_cycles(compute: Compute, target: Target) -> float:
    """Returns the time that one core takes over a whole stage, with all its data in cache."""
    region = list(map(typical, compute.shape))
    if update := update_of(compute):
        region = [1 if n in update.scattered_axes else size for n, size in enumerate(region)]
        return float(stage_model(compute, target).cycles(tuple(region))) * math.prod(map(typical, compute.reduce_shape))
    return float(stage_model(compute, target).cycles(tuple(region)))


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
            dividend, divisor = i.args[0], typical(as_size(i.args[1]))
            misalignment = polynomial.terms(dividend).get(ONE, 0) % divisor  # each tile starts this far into a quotient
            return ceil_div(_span(dividend, extents) + misalignment, divisor)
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
        if stage.has_spatial_vectors and (stage.compute.reducer or buffer == result):
            uses_tile_registers = stage.intrinsic is not None and stage.intrinsic.scope == "tile"
            alignments[axes[stage.vector_axis]] = stage.lanes * (SIDE if uses_tile_registers else 1)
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
