"""Operators that read a tensor at points that another tensor gives. Data is [batch, channels, ...]."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal, TypeAlias

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.operators.convolution import check_weights, conv
from tilewright.operators.interpolation import (
    LINEAR,
    Filter,
    Taps,
    blend,
    clamped_index,
    from_real,
    is_inside,
    require_elements,
    to_real,
    weighted,
)
from tilewright.operators.sizes import require_rank, require_shape, same_size
from tilewright.operators.views import reshape
from tilewright.operators.windows import Window, tapped

Padding: TypeAlias = Literal["zeros", "border", "reflection"]
MAX_SAMPLED_AXES = 5  # the taps of a point are written out, and multiply with each axis


def grid_sample(x: Tensor, grid: Tensor, kernel: Filter | None, padding: Padding, align_corners: bool) -> Tensor:
    """The grid is [batch, ..., axis], last axis first, and spans the data from -1 to 1. No kernel takes the nearest."""
    require_rank(x, "the data", 3, MAX_SAMPLED_AXES + 2)
    require_rank(grid, "the grid", x.rank, x.rank)
    same_size(grid.shape[-1], x.rank - 2, "the coordinates of a point and the spatial axes of the data")
    points = (same_size(x.shape[0], grid.shape[0], "the batches of the data and of the grid"), *grid.shape[1:-1])
    shape, lengths, grid = (points[0], x.shape[1], *points[1:]), x.shape[2:], to_real(grid)
    require_elements(lengths, scalar.product(shape))

    def coordinate(axis: int, point: Sequence[Expr]) -> Expr:
        shifted, length = grid[[*point, len(lengths) - 1 - axis]] + 1, scalar.cast(lengths[axis], grid.dtype)
        return shifted / 2 * (length - 1) if align_corners else (shifted * length - 1) / 2

    def folded(axis: int, position: Expr) -> Expr:
        return _reflect(position, lengths[axis], align_corners) if padding == "reflection" else position

    def counts(axis: int, position: Expr) -> Expr:
        return is_inside(position, lengths[axis]) if padding == "zeros" else TRUE

    def nearest(n: Expr, c: Expr, *point: Expr) -> Expr:
        at = [scalar.round_even(folded(axis, coordinate(axis, (n, *point)))) for axis in range(len(lengths))]
        value = x[[n, c, *map(clamped_index, at, lengths)]]
        return scalar.where(scalar.all_of(counts(axis, position) for axis, position in enumerate(at)), value, 0)

    if kernel is None:
        return compute(shape, nearest)

    def tap(axis: int, *i: Expr) -> tuple[Expr, Expr]:
        point = coordinate(axis, i[:-1])
        if kernel is LINEAR and padding != "zeros":  # folding the point gives the same values, and PyTorch's slopes
            point = folded(axis, point)
            return kernel.tap(scalar.where(point <= 0, 0, point), i[-1])
        position, weight = kernel.tap(point, i[-1])
        return folded(axis, position), scalar.where(counts(axis, position), weight, 0)

    data = to_real(x)
    tables = [
        Taps.tabulate((*points, 2 * kernel.radius), length, data.dtype, functools.partial(tap, axis))
        for axis, length in enumerate(lengths)
    ]
    return from_real(compute(shape, lambda n, c, *point: _sample(data, n, c, tables, (n, *point))), x.dtype)


def affine_grid(theta: Tensor, batch: Size, lengths: Sequence[Size], align_corners: bool) -> Tensor:
    """The grid for `grid_sample` that the matrices `theta`, [batch, axes, axes + 1], make of a regular one."""
    count = len(lengths)
    require_shape(theta, (batch, count, count + 1), "the matrices")
    matrices = to_real(theta)

    def regular(i: Expr, length: Size) -> Expr:
        position, extent = scalar.cast(i, matrices.dtype), scalar.cast(length, matrices.dtype)
        return (2 * position / scalar.maximum(extent - 1, 1) if align_corners else (2 * position + 1) / extent) - 1

    def element(n: Expr, *i: Expr) -> Expr:
        point = reversed(list(map(regular, i[:-1], lengths)))
        terms = (matrices[n, i[-1], column] * value for column, value in enumerate(point))
        return scalar.cast(sum(terms, matrices[n, i[-1], count]), theta.dtype)

    return compute((batch, *lengths, count), element)


def deform_conv(
    x: Tensor,
    weights: Tensor,
    offsets: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    windows: Sequence[Window],
    groups: int = 1,
    offset_groups: int = 1,
) -> Tensor:
    """A convolution with taps moved by `offsets`, [batch, offset group * tap * axis, ...], and scaled by `mask`."""
    check_weights(x, weights, windows, groups)
    require_rank(x, "the data", 3, MAX_SAMPLED_AXES + 2)
    if offset_groups < 1:
        raise ModelError(f"the number of offset groups must be positive, but is {offset_groups}")
    batch, channels, *lengths = x.shape
    same_size(channels, weights.shape[1] * groups, "the channels of the data and of the weights")
    require(scalar.eq(channels % offset_groups, 0), "{} channels do not divide into {} groups", channels, offset_groups)
    positions, area = list(map(Window.positions, windows, lengths)), scalar.product(weights.shape[2:])
    require_shape(offsets, (batch, offset_groups * area * len(windows), *positions), "the offsets")
    if mask is not None:
        require_shape(mask, (batch, offset_groups * area, *positions), "the mask")
    require_elements(lengths, scalar.product([batch, *positions]))
    data = to_real(x)

    def tap(axis: int, n: Expr, group: Expr, k: Expr, *i: Expr) -> tuple[Expr, Expr]:
        *position, number = i
        regular = tapped(windows, position, unflatten(k, weights.shape[2:]))[axis] - windows[axis].before
        offset = offsets[[n, (group * area + k) * len(windows) + axis, *position]]
        at, weight = LINEAR.tap(scalar.cast(regular, data.dtype) + scalar.cast(offset, data.dtype), number)
        return at, scalar.where(is_inside(at, lengths[axis]), weight, 0)

    tables = [
        Taps.tabulate((batch, offset_groups, area, *positions, 2), length, data.dtype, functools.partial(tap, axis))
        for axis, length in enumerate(lengths)
    ]

    def column(n: Expr, c: Expr, k: Expr, *position: Expr) -> Expr:
        group = c // (channels // offset_groups) if offset_groups > 1 else 0
        value = _sample(data, n, c, tables, (n, group, k, *position))
        return value if mask is None else value * scalar.cast(mask[[n, group * area + k, *position]], data.dtype)

    columns = reshape(compute((batch, channels, area, *positions), column), (batch, channels * area, *positions))
    pointwise = reshape(weights, (weights.shape[0], weights.shape[1] * area, *[1] * len(windows)))
    return from_real(conv(columns, pointwise, bias, [Window(1)] * len(windows), groups), x.dtype)


def _sample(x: Tensor, n: Expr, c: Expr, tables: Sequence[Taps], point: Sequence[Size]) -> Expr:
    return blend(lambda *at: x[[n, c, *at]], [table.at(*point) for table in tables], weighted)


def _reflect(position: Expr, length: Size, align_corners: bool) -> Expr:
    """Mirrors a position into the data: about the centres of the end elements, or about their outer edges."""
    margin = 0.0 if align_corners else 0.5
    extent = scalar.cast(length - int(align_corners), position.dtype)
    distance, period = position + margin, scalar.maximum(2 * extent, 1)
    return scalar.absolute(distance - period * scalar.round_even(distance / period)) - margin
