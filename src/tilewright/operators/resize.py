"""Resizing, from tables that say where each position along an axis reads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tilewright.errors import ModelError
from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import MAX_ELEMENTS, bind_size, compute, reduce_axis, total
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INDEX, DType
from tilewright.ir.expr import FALSE, TRUE, Expr, Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import typical
from tilewright.operators.doubles import computed_in
from tilewright.operators.interpolation import (
    Filter,
    Taps,
    blend,
    clamped_index,
    from_real,
    is_inside,
    require_elements,
    to_real,
)

# Stands for a weight of zero, which would make NaN of an infinity. It is lost in rounding, even in float64.
IDLE_WEIGHT = 2.0**-60


@dataclass(frozen=True)
class Stretch:
    """Takes an axis from `length` elements to `size`. `scale` is a float, which need not be just their ratio."""

    length: Size
    size: Size
    scale: Expr
    crop: tuple[Expr, Expr] | None = None  # the part of the axis to read, from 0 to 1

    @staticmethod
    def to_size(length: Size, size: Size) -> Stretch:
        factor = None if length == 0 else polynomial.exact_quotient(index(size), index(length))
        ratio = scalar.cast(size, FLOAT64) / scalar.cast(scalar.maximum(length, 1), FLOAT64)
        return Stretch(length, size, ratio if factor is None else scalar.cast(factor, FLOAT64))

    @staticmethod
    def by_scale(length: Size, scale: Expr) -> Stretch:
        scale = scalar.cast(scale, FLOAT64 if scale.is_const else scale.dtype.working)
        valid = (scale > 0) & (scale < MAX_ELEMENTS)
        if valid is FALSE:
            raise ModelError(f"a scale must be positive and finite, but is {scale}")
        if scale.is_const and (scale.value * 256).is_integer():  # keeps a symbolic size simple
            numerator, denominator = scale.value.as_integer_ratio()
            return Stretch(length, as_size(length * numerator // denominator), scale)
        # In float32, as the scale was stored: 10 times 0.7 is 7.
        size = scalar.cast(scalar.cast(length, FLOAT32) * scalar.cast(scale, FLOAT32), INDEX)
        size = scalar.where(valid, size, scalar.fail("a scale must be positive and finite", INDEX))
        return Stretch(length, bind_size(size), scale)

    @property
    def is_identity(self) -> bool:
        whole = self.crop is None or scalar.eq(self.crop[0], 0) & scalar.eq(self.crop[1], 1) is TRUE
        return whole and self.size == self.length and scalar.eq(self.scale, 1) is TRUE

    def for_data_of(self, dtype: DType) -> Stretch:
        """Returns the stretch with its scale in the type to work out positions in.

        That is float64 where the tables fold to constants, and else the data's own type, as in other engines.
        """
        sizes = map(index, (self.length, self.size))
        is_known = all(e.is_const for e in (*sizes, self.scale, *(self.crop or ())))
        return replace(self, scale=computed_in(self.scale, FLOAT64 if is_known else dtype))

    def reals(self, dtype: DType) -> tuple[Expr, Expr, Expr]:
        return scalar.cast(self.length, dtype), scalar.cast(self.size, dtype), scalar.cast(self.scale, dtype)


def keeping_aspect(stretches: Sequence[Stretch], pick: Callable[[Expr, Expr], Expr]) -> list[Stretch]:
    """The same axes, all at the one scale that `pick` prefers."""
    scale = functools.reduce(pick, [stretch.scale for stretch in stretches])

    def scaled(length: Size) -> Size:
        exact = scalar.cast(length, FLOAT64) * scale + 0.5
        return bind_size(scalar.cast(exact if exact.is_const else computed_in(exact, FLOAT32), INDEX))

    return [Stretch(stretch.length, scaled(stretch.length), scale) for stretch in stretches]


# Where a position of the result, as a float, lies in the data.
Transform: TypeAlias = Callable[[Expr, Stretch], Expr]
# The whole position that stands for a point, given the scale.
Rounding: TypeAlias = Callable[[Expr, Expr], Expr]


def asymmetric(i: Expr, stretch: Stretch) -> Expr:
    return i / scalar.cast(stretch.scale, i.dtype)


def half_pixel(i: Expr, stretch: Stretch) -> Expr:
    return asymmetric(i + 0.5, stretch) - 0.5


def half_pixel_symmetric(i: Expr, stretch: Stretch) -> Expr:
    length, size, scale = stretch.reals(i.dtype)
    return (length - size / scale) / 2 + half_pixel(i, stretch)


def half_pixel_unless_single(i: Expr, stretch: Stretch) -> Expr:
    return scalar.where(scalar.lt(1, stretch.size), half_pixel(i, stretch), 0)


def pixel_centers(i: Expr, stretch: Stretch) -> Expr:
    return scalar.where(scalar.eq(stretch.scale, 1), i, asymmetric(i + 0.5, stretch))


def align_corners(i: Expr, stretch: Stretch) -> Expr:
    length, size, _ = stretch.reals(i.dtype)
    if stretch.crop is None:
        return i * (length - 1) / scalar.maximum(size - 1, 1)
    start, end = (scalar.cast(bound, i.dtype) for bound in stretch.crop)
    spread = start * (length - 1) + i * (end - start) * (length - 1) / (size - 1)
    return scalar.where(size > 1, spread, (start + end) * (length - 1) / 2)


def resize_nearest(
    x: Tensor,
    stretches: Mapping[int, Stretch],
    transform: Transform,
    rounding: Rounding,
    fill: float = 0,
    *,
    may_repeat: bool = True,
) -> Tensor:
    """`fill`, here and below, is the value where a crop leaves the data.

    Without `may_repeat`, a whole scale is not taken to mean that each element is repeated equally often.
    """
    stretches = _changing(stretches, FLOAT32)
    may_repeat = may_repeat and transform is not align_corners
    sources = {axis: _nearest_source(stretch, transform, rounding, may_repeat) for axis, stretch in stretches.items()}
    shape = [stretches[axis].size if axis in stretches else size for axis, size in enumerate(x.shape)]
    y = compute(shape, lambda *i: x[[sources[axis](j) if axis in sources else j for axis, j in enumerate(i)]])
    return _filled_outside(y, stretches, transform, fill)


def resize_filtered(
    x: Tensor,
    stretches: Mapping[int, Stretch],
    transform: Transform,
    kernel: Filter,
    fill: float = 0,
    antialias: bool = False,
    exclude_outside: bool = False,
) -> Tensor:
    y = to_real(x)
    stretches = _changing(stretches, y.dtype)

    def turn(axis: int) -> tuple[bool, int]:
        """Shrinks early and grows late, so that the innermost axis, which needs gathers, has the fewest rows."""
        grows = typical(stretches[axis].size) > typical(stretches[axis].length)
        return grows, -axis if grows else axis

    for axis in sorted(stretches, key=turn):
        y = filter_axis(y, axis, _taps(stretches[axis], transform, kernel, antialias, exclude_outside, y.dtype))
    return _filled_outside(from_real(y, x.dtype), stretches, transform, fill)


def _changing(stretches: Mapping[int, Stretch], dtype: DType) -> dict[int, Stretch]:
    for stretch in stretches.values():
        require_elements([stretch.length], stretch.size)
    return {axis: stretch.for_data_of(dtype) for axis, stretch in stretches.items() if not stretch.is_identity}


def _nearest_source(
    stretch: Stretch, transform: Transform, rounding: Rounding, may_repeat: bool
) -> Callable[[Expr], Expr]:
    def source(i: Size) -> Expr:  # in float32, to break ties as the frameworks that models come from do
        return rounding(transform(scalar.cast(i, FLOAT32), stretch), stretch.scale)

    if stretch.scale.is_const and stretch.scale.value.is_integer() and may_repeat:
        factor = int(stretch.scale.value)
        repeats = scalar.eq(source(0), 0) & scalar.eq(source(factor - 1), 0)
        if factor and repeats & scalar.eq(stretch.size, stretch.length * factor) is TRUE:
            return lambda i: i // factor
    return compute([stretch.size], lambda i: clamped_index(source(i), stretch.length)).__getitem__


def _taps(
    stretch: Stretch, transform: Transform, kernel: Filter, antialias: bool, exclude_outside: bool, dtype: DType
) -> Taps:
    real = stretch.scale.dtype
    length, _, scale = stretch.reals(real)
    widening = scalar.maximum(scalar.minimum(1 / scale, 2 * length), 1) if antialias else scalar.const(1, real)
    radius = bind_size(scalar.cast(scalar.ceil(widening * kernel.radius), INDEX))
    widened = Filter(radius, lambda distance: kernel.weight(distance / widening))

    def tap(i: Expr, number: Expr) -> tuple[Expr, Expr]:
        point = transform(scalar.cast(i, real), stretch)
        position, weight = widened.tap(point, number)
        if exclude_outside:
            weight = scalar.where(is_inside(position, stretch.length), weight, 0)
        # An idle tap stays at the point, or it would bring in a neighbour's NaN.
        is_idle = scalar.eq(weight, 0)
        return scalar.where(is_idle, scalar.round_even(point), position), scalar.where(is_idle, IDLE_WEIGHT, weight)

    taps = Taps.tabulate((stretch.size, 2 * radius), stretch.length, dtype, tap)
    if not (antialias or exclude_outside):
        return taps
    k = reduce_axis(2 * radius)
    sums = compute([stretch.size], lambda i: total(taps.weights[i, k], [k]))
    shares = compute(
        taps.weights.shape, lambda i, t: taps.weights[i, t] / scalar.where(scalar.eq(sums[i], 0), 1, sums[i])
    )
    return Taps(taps.indices, shares, taps.length)


def filter_axis(x: Tensor, axis: int, taps: Taps) -> Tensor:
    """Returns the weighted sum of the taps of each new position along an axis."""
    size, count = taps.indices.shape

    def element(*i: Expr) -> Expr:
        def read(j: Expr) -> Expr:
            return x[[*i[:axis], j, *i[axis + 1 :]]]

        if count in (2, 4):
            return blend(read, [taps.at(i[axis])])
        k = reduce_axis(count)
        return total(read(taps.indices[i[axis], k]) * taps.weights[i[axis], k], [k])

    return compute((*x.shape[:axis], size, *x.shape[axis + 1 :]), element)


def _filled_outside(y: Tensor, stretches: Mapping[int, Stretch], transform: Transform, fill: float) -> Tensor:
    def reaches_data(stretch: Stretch) -> Tensor:
        return compute([stretch.size], lambda i: is_inside(transform(scalar.cast(i, FLOAT32), stretch), stretch.length))

    inside = {axis: reaches_data(stretch) for axis, stretch in stretches.items() if stretch.crop is not None}
    if not inside:
        return y
    filler = scalar.cast(scalar.const(fill, FLOAT64), y.dtype)
    return compute(y.shape, lambda *i: scalar.where(scalar.all_of(inside[a][i[a]] for a in inside), y[i], filler))
