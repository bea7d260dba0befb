"""Rewrites 3x3 convolutions by Winograd's method, F(m x m, 3 x 3), where that is expected to be faster.

Each (m + 2) x (m + 2) patch of the input and each filter is transformed, the two are multiplied point by point and
summed over channels, and each result is transformed into m x m outputs. That takes 2.25 (m = 2) or 4 (m = 4) times
fewer multiplications, and 1.8 or 4 times the weights. An infinity in the input spreads as NaN over its whole patch.

On quantised data it is exact. The filters are transformed without the method's fractions, which are applied to the
sums instead, as multiplications modulo 2 ** 32 and a shift. That costs the top bits, so the true sums must be small.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.contraction import Contraction, as_contraction, best_way_round
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, INT8, INT16, INT32
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.schedule.bands import MEMORY_BYTES_PER_CYCLE
from tilewright.schedule.knobs import Knobs
from tilewright.schedule.tiles import in_steps, product_cycles
from tilewright.target import Dot, Target

TAPS = 3
MIN_CHANNELS = 16
MAX_CODE = 255  # the largest difference of two bytes
LEEWAY = 1.5  # methods expected to be slower than the best by more than this are not offered
Row = Sequence[Expr]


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
            ways = (way for way in (found, replace(found, tile=2)) if _is_exact(data, array, way))
            found = next(ways, None)
        if found is None or (array is not None and not np.isfinite(array).all()):
            return None
        with builder.originating(*node.origins):
            return [_convolve(data, _filters(weights, found), node.output.shape, found.tile)]

    with builder.scope():
        return transform(graph, visit)


def _match(definition: Compute, target: Target, knobs: Knobs) -> _Convolution | None:
    found = as_contraction(definition) if (len(definition.shape), len(definition.reduce_axes)) == (4, 3) else None
    if found is None:
        return None
    is_real = definition.dtype is found.left.dtype is found.right.dtype is FLOAT32
    dot = target.dot(INT16, INT16) if found.has_weights and found.left.dtype is INT16 else None
    if not is_real and (dot is None or definition.dtype is not INT32 or found.right.dtype not in (INT8, INT16)):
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
    costs = {tile: _cycles(definition.shape, typical(c.extent), tile, found, dot, target) for tile in (1, 2, 4)}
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
    shape: Sequence[Size], channels: int, tile: int, found: Contraction, dot: Dot | None, target: Target
) -> float:
    """An estimate for one core, where a tile of 1 stands for the direct method."""
    batch, filters, height, width = map(typical, shape)
    points, patches = (tile + TAPS - 1) ** 2, batch * math.ceil(height / tile) * math.ceil(width / tile)
    steps, like = in_steps(channels, dot, target)
    products = points * float(product_cycles(patches, filters, steps, target.lanes(4), like))
    weight_bytes = (found.right if tile == 1 else found.left).dtype.bytes
    streaming = points * channels * filters * weight_bytes / MEMORY_BYTES_PER_CYCLE
    transforms = 0 if tile == 1 else points * patches * (channels + filters) / target.lanes(4) * 5
    preparing = 0 if found.has_weights else streaming * (1 if tile == 1 else 3)  # to pack, and before that to transform
    return max(products, streaming) + 0.2 * min(products, streaming) + transforms + preparing


def _is_exact(data: Tensor, weights: np.ndarray, found: _Convolution) -> bool:
    """Whether the transforms fit 16 bits, and the sums leave room for the shift."""
    made = data.node.definition
    if not isinstance(made, Compute) or made.combiner or _magnitude(made.body) > MAX_CODE:
        return False
    magnitudes = np.abs(weights.transpose(found.order).astype(np.int64))
    largest_sum = MAX_CODE * int(magnitudes.sum((0, 1, 2)).max())
    return bool(magnitudes.max() <= MAX_CODE) and largest_sum << _whole_rows(found.tile).shift < 2**31


def _magnitude(e: Expr) -> float:
    """A bound on an integer, where it is a difference of bytes."""

    def bounds(e: Expr) -> tuple[float, float]:
        low, high = e.dtype.lowest, e.dtype.highest
        if e.is_const:
            return e.value, e.value
        if e.op == "select":
            (a, b), (c, d) = map(bounds, e.args[1:])
            return min(a, c), max(b, d)
        if e.op == "sub":
            (a, b), (c, d) = map(bounds, e.args)
            found = a - d, b - c
        else:
            found = bounds(e.args[0]) if e.op == "cast" and e.args[0].dtype.is_integer else (low, high)
        return found if low <= found[0] and found[1] <= high else (low, high)

    return max(map(abs, bounds(e)))


class _WholeRows(NamedTuple):
    """The filters' matrix in whole numbers, and what then undoes that: a factor for each point, and a shift."""

    matrix: np.ndarray
    factors: np.ndarray
    shift: int


@functools.cache
def _whole_rows(tile: int) -> _WholeRows:
    matrix = _METHODS[tile][1]
    denominators = np.array([round(1 / row[np.flatnonzero(row)[0]]) for row in matrix])
    common = math.lcm(*denominators)
    shift = (common**2 & -(common**2)).bit_length() - 1
    factors = np.outer(common // denominators, common // denominators) * pow(common**2 >> shift, -1, 2**32)
    return _WholeRows(np.rint(matrix * denominators[:, None]), factors, shift)


def _filters(weights: Tensor, found: _Convolution) -> Tensor:
    """The transformed filters, as [side, side, channels, filters]."""
    matrix, step = _METHODS[found.tile][1], -1 if found.is_flipped else 1
    side, sizes = len(matrix), [weights.shape[axis] for axis in found.order[2:]]
    if weights.array is not None:
        taps = np.ascontiguousarray(weights.array.transpose(found.order)[::step, ::step]).reshape(TAPS * TAPS, -1)
        matrix, dtype = (matrix, FLOAT32) if weights.dtype.is_float else (_whole_rows(found.tile).matrix, INT16)
        return constant((np.kron(matrix, matrix).astype(np.float32) @ taps).reshape(side, side, *sizes), dtype)

    def transformed(taps: Row) -> Row:
        terms = ([tap * float(x) for tap, x in zip(taps[::step], row, strict=True) if x] for row in matrix)
        return [functools.reduce(scalar.add, row) for row in terms]

    def element(a: Expr, b: Expr, c: Expr, f: Expr) -> Expr:
        def tap(i: int, j: int) -> Expr:
            return weights[[(i, j, c, f)[found.order.index(axis)] for axis in range(weights.rank)]]

        return _both_ways(transformed, tap, TAPS, a, b)

    return compute((side, side, *sizes), element)


def _convolve(x: Tensor, filtered: Tensor, shape: Sequence[Size], tile: int) -> Tensor:
    batch, filters, height, width = shape
    channels, side = filtered.shape[2], tile + TAPS - 1
    transform_input, _, transform_output = _METHODS[tile]

    def patch(a: Expr, b: Expr, n: Expr, y: Expr, z: Expr, c: Expr) -> Expr:
        def element(i: int, j: int) -> Expr:
            h, w = y * tile + i, z * tile + j
            return scalar.where((h < height + TAPS - 1) & (w < width + TAPS - 1), x[n, c, h, w], 0)

        return _both_ways(transform_input, element, side, a, b)

    rows, columns = (as_size(scalar.ceildiv(size, tile)) for size in (height, width))
    patches = compute((side, side, batch, rows, columns, channels), patch)
    k, dtype = reduce_axis(channels), FLOAT32 if x.dtype.is_float else INT32

    def product(a: Expr, b: Expr, n: Expr, y: Expr, z: Expr, f: Expr) -> Expr:
        return total(scalar.cast(patches[a, b, n, y, z, k], dtype) * scalar.cast(filtered[a, b, k, f], dtype), [k])

    sums = compute((side, side, batch, rows, columns, filters), product)

    def output(n: Expr, f: Expr, h: Expr, w: Expr) -> Expr:
        def point(a: int, b: int) -> Expr:
            value = sums[a, b, n, h // tile, w // tile, f]
            return value if dtype.is_float else value * int(_whole_rows(tile).factors[a, b])

        value = _both_ways(transform_output, point, side, h % tile, w % tile)
        return value if dtype.is_float else value >> _whole_rows(tile).shift

    return compute(shape, output)


def _both_ways(step: Callable[[Row], Row], element: Callable[[int, int], Expr], side: int, a: Expr, b: Expr) -> Expr:
    """Element (a, b) of a square that `step` has transformed along each of its axes."""
    columns = [scalar.choose(a, step([element(i, j) for i in range(side)])) for j in range(side)]
    return scalar.choose(b, step(columns))


def _input_2(d: Row) -> Row:
    return d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]


def _output_2(m: Row) -> Row:
    return m[0] + m[1] + m[2], m[1] - m[2] + m[3]


def _input_4(d: Row) -> Row:
    even, odd = d[4] - d[2] * 4, d[3] - d[1] * 4
    near, far = d[4] - d[2], d[3] - d[1]
    return (d[0] - d[2]) * 4 + near, even + odd, even - odd, near + far * 2, near - far * 2, (d[5] - d[3]) - far * 4


def _output_4(m: Row) -> Row:
    sum1, difference1, sum2, difference2 = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return m[0] + sum1 + sum2, difference1 + difference2 * 2, sum1 + sum2 * 4, difference1 + difference2 * 8 + m[5]


def _filter_matrix(points: Sequence[int]) -> np.ndarray:
    """Evaluates a filter at each point and at infinity, over the denominators of Lagrange's interpolation."""
    scales = [
        abs(math.prod(p - q for q in points if q != p)) if p == 0 else math.prod(p - q for q in points if q != p)
        for p in points
    ]
    return np.array(
        [[p**k / scale for k in range(TAPS)] for p, scale in zip(points, scales, strict=True)] + [[0, 0, 1]]
    )


_METHODS = {
    2: (_input_2, _filter_matrix((0, 1, -1)), _output_2),
    4: (_input_4, _filter_matrix((0, 1, -1, 2, -2)), _output_4),
}
