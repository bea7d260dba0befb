"""Builds a convolution from Winograd's three steps: transform the patches, multiply, and transform the sums."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, reduce_axis, total
from tilewright.ir.dtypes import FLOAT32, INT16, INT32
from tilewright.ir.expr import FALSE, Expr, Shape, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.passes.winograd import fallback
from tilewright.passes.winograd.integers import integer_filter_transform
from tilewright.passes.winograd.transforms import METHODS, TAPS, Row, combination, transform_2d


@dataclass(frozen=True)
class Convolution:
    """y[n, f, h, w] = sum of x[n, c, h + i, w + j] * weights[i, j, c, f], in some order of the weights' axes."""

    data_position: int  # among the node's inputs
    weights_position: int
    weights_order: tuple[int, ...]  # the weights' axis for each of i, j, c and f
    is_flipped: bool  # whether the taps run backwards, as in a gradient
    tile: int  # outputs on a side


def convolve(x: Tensor, weights: Tensor, convolution: Convolution, shape: Shape) -> Tensor:
    tile = convolution.tile
    sums = _transformed_sums(x, _transformed_filters(weights, convolution), shape, tile)

    def output(n: Expr, f: Expr, h: Expr, w: Expr) -> Expr:
        def point(a: int, b: int) -> Expr:
            value = sums[a, b, n, h // tile, w // tile, f]
            return value if x.dtype.is_float else value * int(integer_filter_transform(tile).factors[a, b])

        return transform_2d(METHODS[tile].output_transform, point, tile + TAPS - 1, h % tile, w % tile)

    if not x.dtype.is_float:
        return compute(shape, lambda *i: output(*i) >> integer_filter_transform(tile).shift)

    unsafe, direct = _fallback(x, weights, convolution, shape)

    def checked_output(n: Expr, f: Expr, h: Expr, w: Expr) -> Expr:
        is_unsafe = scalar.unlikely(unsafe[n, h // tile, w // tile])
        return scalar.where(is_unsafe, direct[n, h // tile, h % tile, w // tile, w % tile, f], output(n, f, h, w))

    return compute(shape, checked_output)


def _in_tap_order(weights: np.ndarray, convolution: Convolution) -> np.ndarray:
    """Returns stored weights as [3, 3, channels, filters], with the taps running forwards."""
    step = -1 if convolution.is_flipped else 1
    return weights.transpose(convolution.weights_order)[::step, ::step]


def _weight(weights: Tensor, convolution: Convolution, i: Size, j: Size, c: Expr, f: Expr) -> Expr:
    """Returns the weight that multiplies the pixel `i` rows and `j` columns into a window."""
    indices = (TAPS - 1 - i, TAPS - 1 - j, c, f) if convolution.is_flipped else (i, j, c, f)
    return weights[[indices[convolution.weights_order.index(axis)] for axis in range(weights.rank)]]


def _transformed_filters(weights: Tensor, convolution: Convolution) -> Tensor:
    """Returns the transformed filters, as [side, side, channels, filters]."""
    matrix = METHODS[convolution.tile].filter_matrix
    side = len(matrix)
    channels, filters = (weights.shape[axis] for axis in convolution.weights_order[2:])
    if weights.array is not None:
        taps = np.ascontiguousarray(_in_tap_order(weights.array, convolution)).reshape(TAPS * TAPS, -1)
        dtype = FLOAT32
        if not weights.dtype.is_float:
            matrix, dtype = integer_filter_transform(convolution.tile).matrix, INT16
        along_both_axes = np.kron(matrix, matrix).astype(np.float32)
        return constant((along_both_axes @ taps).reshape(side, side, channels, filters), dtype)

    def transformed(taps: Row) -> Row:
        return [combination(row, taps) for row in matrix]

    def element(a: Expr, b: Expr, c: Expr, f: Expr) -> Expr:
        return transform_2d(transformed, lambda i, j: _weight(weights, convolution, i, j, c, f), TAPS, a, b)

    return compute((side, side, channels, filters), element)


def _transformed_sums(x: Tensor, transformed_filters: Tensor, shape: Shape, tile: int) -> Tensor:
    """Multiplies transformed patches and filters, into [side, side, image, tile row, tile column, filter]."""
    batch, filters, height, width = shape
    channels = transformed_filters.shape[2]
    side = tile + TAPS - 1

    def patch(a: Expr, b: Expr, n: Expr, row: Expr, column: Expr, c: Expr) -> Expr:
        def element(i: int, j: int) -> Expr:
            h, w = row * tile + i, column * tile + j
            return scalar.where((h < height + TAPS - 1) & (w < width + TAPS - 1), x[n, c, h, w], 0)

        return transform_2d(METHODS[tile].input_transform, element, side, a, b)

    rows, columns = (as_size(scalar.ceildiv(size, tile)) for size in (height, width))
    patches = compute((side, side, batch, rows, columns, channels), patch)
    k = reduce_axis(channels)
    dtype = FLOAT32 if x.dtype.is_float else INT32

    def point_sum(a: Expr, b: Expr, n: Expr, row: Expr, column: Expr, f: Expr) -> Expr:
        return total(
            scalar.cast(patches[a, b, n, row, column, k], dtype) * scalar.cast(transformed_filters[a, b, k, f], dtype),
            [k],
        )

    return compute((side, side, batch, rows, columns, filters), point_sum)


def _fallback(x: Tensor, weights: Tensor, convolution: Convolution, shape: Shape) -> tuple[Tensor, Tensor]:
    """Returns which tiles are unsafe, and the direct method's results for those."""
    if weights.array is None:
        unsafe = fallback.unsafe_tiles(
            x, None, shape, convolution.tile, always=fallback.unsuitable_at_run_time(weights)
        )
        return unsafe, fallback.direct_tiles(
            x, functools.partial(_weight, weights, convolution), unsafe, shape, convolution.tile
        )
    filters = _in_tap_order(weights.array, convolution)
    unsafe = fallback.unsafe_tiles(x, fallback.channel_gains(filters), shape, convolution.tile, always=FALSE)
    stored = constant(filters)
    return unsafe, fallback.direct_tiles(x, lambda *at: stored[at], unsafe, shape, convolution.tile)
