"""Finds the convolutions, chooses a tile for each, and builds the three steps."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.contraction import Contraction, best_way_round, contraction_of
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT16, INT32
from tilewright.ir.expr import FALSE, Expr, Shape, Size, as_size
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.ir.intrinsics import Intrinsic, select_intrinsic
from tilewright.passes.winograd import fallback
from tilewright.passes.winograd.integers import is_exact, whole_rows
from tilewright.passes.winograd.transforms import METHODS, TAPS, Row, both_ways
from tilewright.schedule.cost.fusion_tiles import MEMORY_BYTES_PER_CYCLE
from tilewright.schedule.cost.register_tiles import equivalent_float_matmul, matmul_cycles
from tilewright.schedule.knobs import Knobs
from tilewright.target import Target

MIN_CHANNELS = 16
LEEWAY = 1.5  # methods expected to be slower than the best by more than this are not offered


@dataclass(frozen=True)
class _Convolution:
    """y[n, f, h, w] = sum of x[n, c, h + i, w + j] * weights[i, j, c, f], in some order of the weights' axes."""

    data: int  # operand positions
    weights: int
    order: tuple[int, ...]  # the weights' axis for each of i, j, c and f
    is_flipped: bool  # whether the taps run backwards, as in a gradient
    tile: int


def use_winograd(graph: Graph, target: Target, knobs: Knobs) -> Graph:
    """Each shape of convolution has a knob for its tile, where 1 is the direct method."""
    match = functools.cache(functools.partial(_match, target=target, knobs=knobs))

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.definition, Compute) or (found := match(node.definition)) is None:
            return None
        weights = inputs[found.weights]
        data, array = inputs[found.data], weights.array
        if array is not None and not data.dtype.is_float:
            ways = (
                way for way in (found, replace(found, tile=2)) if is_exact(data, array.transpose(way.order), way.tile)
            )
            found = next(ways, None)
        if found is None or (array is not None and data.dtype.is_float and not fallback.suits_winograd(array)):
            return None
        with builder.originating(*node.origins):
            return [_convolve(data, weights, found, node.output.shape)]

    with builder.scope():
        return transform(graph, visit)


def _match(definition: Compute, target: Target, knobs: Knobs) -> _Convolution | None:
    found = contraction_of(definition) if (len(definition.shape), len(definition.reduce_axes)) == (4, 3) else None
    if found is None:
        return None
    is_real = definition.dtype is found.left.dtype is found.right.dtype is FLOAT32
    intrinsic = (
        select_intrinsic(target.intrinsics, [INT16], [INT16])
        if found.has_weights and found.left.dtype is INT16
        else None
    )
    if not is_real and (intrinsic is None or definition.dtype is not INT32 or found.right.dtype not in (INT8, INT16)):
        return None
    (n, f, h, w), found = definition.axes, best_way_round(found)
    data, weights = found.left, found.right
    for (c, i, j), is_flipped in itertools.product(itertools.permutations(definition.reduce_axes), (False, True)):
        if data.args == ((n, c, h + TAPS - 1 - i, w + TAPS - 1 - j) if is_flipped else (n, c, h + i, w + j)):
            break
    else:
        return None
    if (i.extent, j.extent) != (TAPS, TAPS) or h.is_const or w.is_const or set(weights.args) != {i, j, c, f}:
        return None
    if min(typical(f.extent), typical(c.extent)) < MIN_CHANNELS or len(weights.args) != 4:
        return None
    if weights.value.shape != tuple(axis.extent for axis in weights.args):
        return None
    costs = {tile: _cycles(definition.shape, typical(c.extent), tile, found, intrinsic, target) for tile in (1, 2, 4)}
    close = [tile for tile in sorted(costs, key=costs.__getitem__) if costs[tile] <= LEEWAY * min(costs.values())]
    sizes = "x".join(str(typical(size)) for size in (*definition.shape, c.extent))
    if (
        tile := knobs.choice(
            f"winograd {sizes}{'' if found.has_weights else ' fed'}{'' if is_real else ' integer'}", close
        )
    ) == 1:
        return None
    positions = (definition.operands.index(load.value) for load in (data, weights))
    return _Convolution(
        next(positions), next(positions), tuple(map(weights.args.index, (i, j, c, f))), is_flipped, tile
    )


def _cycles(
    shape: Sequence[Size], channels: int, tile: int, found: Contraction, intrinsic: Intrinsic | None, target: Target
) -> float:
    """An estimate for one core, where a tile of 1 stands for the direct method."""
    batch, filters, height, width = map(typical, shape)
    points, patches = (tile + TAPS - 1) ** 2, batch * math.ceil(height / tile) * math.ceil(width / tile)
    steps, like = equivalent_float_matmul(channels, intrinsic, target)
    products = points * float(matmul_cycles(patches, filters, steps, target.lanes(4), like))
    weight_bytes = (found.right if tile == 1 else found.left).dtype.bytes
    streaming = points * channels * filters * weight_bytes / MEMORY_BYTES_PER_CYCLE
    transforms = 0 if tile == 1 else points * patches * (channels + filters) / target.lanes(4) * 5
    preparing = 0 if found.has_weights else streaming * (1 if tile == 1 else 3)  # to pack, and before that to transform
    return max(products, streaming) + 0.2 * min(products, streaming) + transforms + preparing


def _in_tap_order(weights: np.ndarray, found: _Convolution) -> np.ndarray:
    """Stored weights as [3, 3, channels, filters], with the taps running forwards."""
    step = -1 if found.is_flipped else 1
    return weights.transpose(found.order)[::step, ::step]


def _weight(weights: Tensor, found: _Convolution, i: Size, j: Size, c: Expr, f: Expr) -> Expr:
    """The weight that multiplies the pixel `i` rows and `j` columns into a window."""
    indices = (TAPS - 1 - i, TAPS - 1 - j, c, f) if found.is_flipped else (i, j, c, f)
    return weights[[indices[found.order.index(axis)] for axis in range(weights.rank)]]


def _transformed_filters(weights: Tensor, found: _Convolution) -> Tensor:
    """The transformed filters, as [side, side, channels, filters]."""
    matrix = METHODS[found.tile][1]
    side, sizes = len(matrix), [weights.shape[axis] for axis in found.order[2:]]
    if weights.array is not None:
        taps = np.ascontiguousarray(_in_tap_order(weights.array, found)).reshape(TAPS * TAPS, -1)
        matrix, dtype = (matrix, FLOAT32) if weights.dtype.is_float else (whole_rows(found.tile).matrix, INT16)
        return constant((np.kron(matrix, matrix).astype(np.float32) @ taps).reshape(side, side, *sizes), dtype)

    def transformed(taps: Row) -> Row:
        terms = ([tap * float(x) for tap, x in zip(taps, row, strict=True) if x] for row in matrix)
        return [functools.reduce(scalar.add, row) for row in terms]

    def element(a: Expr, b: Expr, c: Expr, f: Expr) -> Expr:
        return both_ways(transformed, lambda i, j: _weight(weights, found, i, j, c, f), TAPS, a, b)

    return compute((side, side, *sizes), element)


def _transformed_sums(x: Tensor, filtered: Tensor, shape: Shape, tile: int) -> Tensor:
    """The products of transformed patches and filters, as [side, side, image, tile row, tile column, filter]."""
    batch, filters, height, width = shape
    channels, side = filtered.shape[2], tile + TAPS - 1

    def patch(a: Expr, b: Expr, n: Expr, y: Expr, z: Expr, c: Expr) -> Expr:
        def element(i: int, j: int) -> Expr:
            h, w = y * tile + i, z * tile + j
            return scalar.where((h < height + TAPS - 1) & (w < width + TAPS - 1), x[n, c, h, w], 0)

        return both_ways(METHODS[tile][0], element, side, a, b)

    rows, columns = (as_size(scalar.ceildiv(size, tile)) for size in (height, width))
    patches = compute((side, side, batch, rows, columns, channels), patch)
    k, dtype = reduce_axis(channels), FLOAT32 if x.dtype.is_float else INT32

    def product(a: Expr, b: Expr, n: Expr, y: Expr, z: Expr, f: Expr) -> Expr:
        return total(scalar.cast(patches[a, b, n, y, z, k], dtype) * scalar.cast(filtered[a, b, k, f], dtype), [k])

    return compute((side, side, batch, rows, columns, filters), product)


def _convolve(x: Tensor, weights: Tensor, found: _Convolution, shape: Shape) -> Tensor:
    tile = found.tile
    sums = _transformed_sums(x, _transformed_filters(weights, found), shape, tile)

    def output(n: Expr, f: Expr, h: Expr, w: Expr) -> Expr:
        def point(a: int, b: int) -> Expr:
            value = sums[a, b, n, h // tile, w // tile, f]
            return value if x.dtype.is_float else value * int(whole_rows(tile).factors[a, b])

        return both_ways(METHODS[tile][2], point, tile + TAPS - 1, h % tile, w % tile)

    if not x.dtype.is_float:
        return compute(shape, lambda *i: output(*i) >> whole_rows(tile).shift)

    unsafe, direct = _fallback(x, weights, found, shape)

    def checked_output(n: Expr, f: Expr, h: Expr, w: Expr) -> Expr:
        is_unsafe = scalar.unlikely(unsafe[n, h // tile, w // tile])
        return scalar.where(is_unsafe, direct[n, h // tile, h % tile, w // tile, w % tile, f], output(n, f, h, w))

    return compute(shape, checked_output)


def _fallback(x: Tensor, weights: Tensor, found: _Convolution, shape: Shape) -> tuple[Tensor, Tensor]:
    """Which tiles are unsafe, and the direct method's results for those."""
    if weights.array is None:
        unsafe = fallback.unsafe_tiles(x, None, shape, found.tile, always=fallback.are_unsuitable(weights))
        return unsafe, fallback.direct_tiles(x, functools.partial(_weight, weights, found), unsafe, shape, found.tile)
    filters = _in_tap_order(weights.array, found)
    unsafe = fallback.unsafe_tiles(x, fallback.channel_gains(filters), shape, found.tile, always=FALSE)
    stored = constant(filters)
    return unsafe, fallback.direct_tiles(x, lambda *at: stored[at], unsafe, shape, found.tile)
