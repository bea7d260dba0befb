"""Finds the 3x3 convolutions, chooses a tile for each, and has `convolve.py` rewrite them.

Any other convolution is offered to `choose_axis.py`.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.ir import builder
from tilewright.ir.contraction import Contraction, best_way_round, contraction_of
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT16, INT32
from tilewright.ir.expr import Shape, Size
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.ir.intrinsics import Intrinsic, select_intrinsic
from tilewright.passes.winograd import fallback
from tilewright.passes.winograd.along_axis import SlidingAxis, convolve_along, uses_every_tap
from tilewright.passes.winograd.choose_axis import chosen_axis
from tilewright.passes.winograd.convolve import Convolution, convolve
from tilewright.passes.winograd.integers import is_exact
from tilewright.passes.winograd.transforms import TAPS
from tilewright.schedule.cost.fusion_tiles import MEMORY_BYTES_PER_CYCLE
from tilewright.schedule.cost.register_tiles import equivalent_float_matmul, matmul_cycles
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

MIN_CHANNELS = 16  # in and out; with fewer, the transforms cost more than they save
LEEWAY = 1.5  # a method that is expected to take more than this times the best is not offered to the tuner
DIRECT = 1  # the "tile" that stands for the direct method
TILES = (DIRECT, 2, 4)

TRANSFORM_CYCLES = 5  # for each vector of transformed inputs or outputs
UNHIDDEN_SHARE = 0.2  # of the shorter of arithmetic and memory traffic, which the longer one does not hide
PACKING_SWEEPS = 1  # over weights that arrive at run time
TRANSFORM_AND_PACKING_SWEEPS = 3


def use_winograd(graph: Graph, target: Target, knobs: Knobs) -> Graph:
    """Each shape of convolution has a knob for its tile, where 1 is the direct method."""
    plan = functools.cache(functools.partial(_plan, target=target, knobs=knobs))
    axis_for = functools.cache(functools.partial(chosen_axis, target=target, knobs=knobs))

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if not isinstance(definition, Compute) or not definition.reducer:
            return None
        with builder.originating(*node.origins):
            if (planned := plan(definition)) is not None:
                return _in_two_dimensions(planned, inputs, definition.shape)
            if (sliding := axis_for(definition)) is not None:
                return _along_one_axis(sliding, inputs)
        return None

    with builder.scope():
        return transform(graph, visit)


def _in_two_dimensions(planned: Convolution, inputs: Sequence[Tensor], shape: Shape) -> list[Tensor] | None:
    data, weights = inputs[planned.data_position], inputs[planned.weights_position]
    convolution = None if planned.tile == DIRECT else _suited_to_weights(planned, data, weights)
    return None if convolution is None else [convolve(data, weights, convolution, shape)]


def _along_one_axis(sliding: SlidingAxis, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    operands, contraction = sliding.definition.operands, sliding.contraction
    data, weights = (inputs[operands.index(load.value)] for load in (contraction.left, contraction.right))
    if (
        weights.array is None
        or not fallback.suits_winograd(weights.array)
        or not uses_every_tap(weights.array, sliding)
    ):
        return None
    return [convolve_along(data, weights.array, sliding)]


def _suited_to_weights(planned: Convolution, data: Tensor, weights: Tensor) -> Convolution | None:
    """Checks a plan against the values of stored weights. Integers that would overflow may still fit a smaller tile."""
    if weights.array is None:
        return planned
    if data.dtype.is_float:
        return planned if fallback.suits_winograd(weights.array) else None
    filters = weights.array.transpose(planned.weights_order)
    for tile in (planned.tile, 2):
        if is_exact(data, filters, tile):
            return replace(planned, tile=tile)
    return None


def _plan(definition: Compute, target: Target, knobs: Knobs) -> Convolution | None:
    """Returns how to rewrite a compute, if it is a 3x3 convolution. Its knob may choose the direct method."""
    if len(definition.shape) != 4 or len(definition.reduce_axes) != 3:
        return None
    contraction = contraction_of(definition)
    if contraction is None:
        return None
    is_float = definition.dtype is contraction.left.dtype is contraction.right.dtype is FLOAT32
    intrinsic = _integer_intrinsic(definition, contraction, target)
    if not is_float and intrinsic is None:
        return None
    contraction = best_way_round(contraction)
    convolution = _as_convolution(definition, contraction)
    if convolution is None:
        return None
    channels = typical(contraction.right.value.shape[convolution.weights_order[2]])
    cycles = {tile: _cycles(definition.shape, channels, tile, contraction, intrinsic, target) for tile in TILES}
    options = [tile for tile in sorted(TILES, key=cycles.__getitem__) if cycles[tile] <= LEEWAY * min(cycles.values())]
    knob = "winograd " + "x".join(str(typical(size)) for size in (*definition.shape, channels))
    if not contraction.has_weights:
        knob += " fed"
    if not is_float:
        knob += " integer"
    tile = knobs.choice(knob, options)
    return replace(convolution, tile=tile)


def _integer_intrinsic(definition: Compute, contraction: Contraction, target: Target) -> Intrinsic | None:
    """Returns the instruction that would multiply the transforms, if the contraction is of 16-bit integers."""
    has_types = (
        definition.dtype is INT32 and contraction.left.dtype is INT16 and contraction.right.dtype in (INT8, INT16)
    )
    if not has_types or not contraction.has_weights:
        return None
    return select_intrinsic(target.fast_intrinsics, [INT16], [INT16])


def _as_convolution(definition: Compute, contraction: Contraction) -> Convolution | None:
    """Matches the indices of a 3x3 convolution of stride one, which starts out with the direct method."""
    n, f, h, w = definition.axes
    data, weights = contraction.left, contraction.right
    for c, i, j in itertools.permutations(definition.reduce_axes):
        is_forwards = data.args == (n, c, h + i, w + j)
        if is_forwards or data.args == (n, c, h + TAPS - 1 - i, w + TAPS - 1 - j):
            break
    else:
        return None
    if (i.extent, j.extent) != (TAPS, TAPS) or h.is_const or w.is_const:
        return None
    if len(weights.args) != 4 or set(weights.args) != {i, j, c, f}:
        return None
    if weights.value.shape != tuple(axis.extent for axis in weights.args):
        return None
    if min(typical(f.extent), typical(c.extent)) < MIN_CHANNELS:
        return None
    return Convolution(
        data_position=definition.operands.index(data.value),
        weights_position=definition.operands.index(weights.value),
        weights_order=tuple(weights.args.index(axis) for axis in (i, j, c, f)),
        is_flipped=not is_forwards,
        tile=DIRECT,
    )


def _cycles(
    shape: Sequence[Size],
    channels: int,
    tile: int,
    contraction: Contraction,
    intrinsic: Intrinsic | None,
    target: Target,
) -> float:
    """Estimates the cycles that a convolution takes on one core."""
    batch, filters, height, width = map(typical, shape)
    points = (tile + TAPS - 1) ** 2
    patches = batch * math.ceil(height / tile) * math.ceil(width / tile)
    lanes = target.lanes(FLOAT32.bytes)
    k_extent, float_target = equivalent_float_matmul(channels, intrinsic, target)
    arithmetic = points * float(matmul_cycles(patches, filters, k_extent, lanes, float_target))
    # Transformed weights are as wide as the data.
    weights_dtype = contraction.right.dtype if tile == DIRECT else contraction.left.dtype
    streaming = points * channels * filters * weights_dtype.bytes / MEMORY_BYTES_PER_CYCLE
    cycles = max(arithmetic, streaming) + UNHIDDEN_SHARE * min(arithmetic, streaming)
    if tile != DIRECT:
        cycles += points * patches * (channels + filters) / lanes * TRANSFORM_CYCLES
    if not contraction.has_weights:
        cycles += streaming * (PACKING_SWEEPS if tile == DIRECT else TRANSFORM_AND_PACKING_SWEEPS)
    return cycles
