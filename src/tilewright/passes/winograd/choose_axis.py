"""Finds the axes of a convolution that Winograd's method could go along, and decides whether one is worth it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tilewright.ir import polynomial
from tilewright.ir.contraction import Contraction, contraction_of
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import ONE
from tilewright.ir.indexing import typical
from tilewright.passes.winograd.along_axis import TILE, SlidingAxis
from tilewright.schedule.cost.fusion_tiles import MEMORY_BYTES_PER_CYCLE
from tilewright.schedule.cost.register_tiles import matmul_cycles
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

MAX_TAPS = 16
MIN_CHANNELS = 16  # in and out
TRANSFORM_CYCLES = 7  # for each vector of transformed inputs or outputs
CHECK_CYCLES = 60  # to find whether a tile is safe
UNHIDDEN_SHARE = 0.2  # of the shorter of arithmetic and memory traffic, which the longer one does not hide
MIN_SPEED_UP = 1.2  # to be worth the larger weights and the longer code
LEEWAY = 1.5  # a method that is expected to take more than this times the other is not offered to the tuner


def chosen_axis(definition: Compute, target: Target, knobs: Knobs) -> SlidingAxis | None:
    """Returns the axis to transform along, or None for the direct method. Each shape of convolution has a knob."""
    contraction = contraction_of(definition)
    if contraction is None or not _is_plain_convolution(definition, contraction):
        return None
    candidates = list(_sliding_axes(definition, contraction))
    if not candidates:
        return None
    best = min(reversed(candidates), key=lambda sliding: _winograd_cycles(sliding, target))
    cycles = {False: _direct_cycles(best, target), True: MIN_SPEED_UP * _winograd_cycles(best, target)}
    options = [way for way in sorted(cycles, key=cycles.__getitem__) if cycles[way] <= LEEWAY * min(cycles.values())]
    sizes = "x".join(str(typical(size)) for size in definition.shape + definition.reduce_shape)
    return best if knobs.choice(f"winograd along an axis {sizes} by {best.dilation}", options) else None


def _is_plain_convolution(definition: Compute, contraction: Contraction) -> bool:
    """Whether it multiplies floats by all of some stored weights, with one axis of filters and no groups."""
    data, weights = contraction.left, contraction.right
    if not (definition.dtype is data.dtype is weights.dtype is FLOAT32) or not contraction.has_weights:
        return False
    if contraction.batch or len(contraction.columns) != 1 or data.value.scope == "constant":
        return False
    axes = [axis for axis in (*definition.reduce_axes, *contraction.columns) if not axis.is_const]
    indexed = {i: size for i, size in zip(weights.args, weights.value.shape, strict=True) if size != 1}
    reads_each_once = len(indexed) == sum(size != 1 for size in weights.value.shape)
    return reads_each_once and indexed == {axis: axis.extent for axis in axes}


def _sliding_axes(definition: Compute, contraction: Contraction) -> Iterator[SlidingAxis]:
    indices = contraction.left.args
    for dimension, i in enumerate(indices):
        steps = {term: step for term, step in polynomial.terms(i).items() if term is not ONE}
        positions = [axis for axis in contraction.rows if steps.get(axis) == 1]
        taps = [axis for axis in definition.reduce_axes if steps.get(axis, 0) > 0]
        if len(steps) != 2 or len(positions) != 1 or len(taps) != 1:
            continue
        (position,), (tap,) = positions, taps
        is_used_elsewhere = any(not j.variables.isdisjoint(steps) for n, j in enumerate(indices) if n != dimension)
        if is_used_elsewhere or not isinstance(tap.extent, int) or not 1 < tap.extent <= MAX_TAPS:
            continue
        sliding = SlidingAxis(definition, contraction, dimension, position, tap, steps[tap], tap.extent)
        channels = max((typical(axis.extent) for axis in sliding.other_sums), default=1)
        if min(channels, typical(sliding.filter_axis.extent)) >= MIN_CHANNELS:
            yield sliding


def _direct_cycles(sliding: SlidingAxis, target: Target) -> float:
    rows = math.prod(typical(axis.extent) for axis in sliding.contraction.rows)
    return _product_cycles(rows, sliding.taps, sliding, target)


def _winograd_cycles(sliding: SlidingAxis, target: Target) -> float:
    other_rows = math.prod(typical(axis.extent) for axis in sliding.other_rows)
    tiles = other_rows * typical(sliding.tiles) * sliding.dilation
    points, lanes = sliding.method.points, target.lanes(FLOAT32.bytes)
    data = sliding.contraction.left.value
    inputs = (
        typical(data.size) / max(typical(data.shape[sliding.dimension]), 1) * typical(sliding.tiles) * sliding.dilation
    )
    transformed = points * (inputs + tiles * typical(sliding.filter_axis.extent))
    checked = TILE * inputs
    products = points * _product_cycles(tiles, sliding.pieces, sliding, target)
    return products + (transformed * TRANSFORM_CYCLES + checked) / lanes + tiles * CHECK_CYCLES


def _product_cycles(rows: int, taps: int, sliding: SlidingAxis, target: Target) -> float:
    """Estimates one matmul by some taps of the weights, on one core."""
    k = taps * math.prod(typical(axis.extent) for axis in sliding.other_sums)
    filters = typical(sliding.filter_axis.extent)
    arithmetic = float(matmul_cycles(rows, filters, k, target.lanes(FLOAT32.bytes), target))
    streaming = k * filters * FLOAT32.bytes / MEMORY_BYTES_PER_CYCLE
    return max(arithmetic, streaming) + UNHIDDEN_SHARE * min(arithmetic, streaming)
