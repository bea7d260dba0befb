"""Reading between the elements of a tensor: what resizing and sampling share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import FLOAT32, FLOAT64, INDEX, DType
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.elementwise import cast, elementwise


class Filter(NamedTuple):
    """The weight of an element by its distance from the point. It is zero from `radius` on."""

    radius: Size
    weight: Callable[[Expr], Expr]

    def tap(self, point: Expr, number: Expr) -> tuple[Expr, Expr]:
        """The position and weight of one of the `2 * radius` elements around a point.

        For a point that lies on an element, every weight has its slope from above, so the slopes still add up to zero.
        """
        position = scalar.floor(point) + scalar.cast(number + 1 - self.radius, point.dtype)
        is_below = scalar.lt(scalar.cast(number, INDEX), self.radius)
        return position, self.weight(scalar.where(is_below, point - position, position - point))


LINEAR = Filter(1, lambda distance: scalar.where(distance > 1, 0, 1 - distance))


def cubic(a: float = -0.75) -> Filter:
    """Keys's cubic convolution."""

    def weight(d: Expr) -> Expr:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
        return scalar.where(d >= 2, 0, scalar.where(d <= 1, near, far))

    return Filter(2, weight)


@dataclass(frozen=True)
class Taps:
    """For each of some points along one axis, the elements that it reads and their weights. Taps are the last axis."""

    indices: Tensor
    weights: Tensor
    length: Size  # of the axis

    @staticmethod
    def tabulate(shape: Sequence[Size], length: Size, dtype: DType, tap: Callable[..., tuple[Expr, Expr]]) -> Taps:
        """`tap` gives a position and a weight. Positions beyond an axis of `length` move to its nearer end."""
        return Taps(
            compute(shape, lambda *i: clamped_index(tap(*i)[0], length)),
            compute(shape, lambda *i: scalar.cast(tap(*i)[1], dtype)),
            length,
        )

    def at(self, *point: Size) -> list[tuple[Expr, Expr]]:
        """The index and weight of each tap of a point."""
        count = self.indices.shape[-1]
        assert isinstance(count, int)
        # The table is in range already. Clamping again lets the compiler see that, so the reads need no masks.
        indices = [
            scalar.clamp(scalar.cast(self.indices[[*point, tap]], INDEX), 0, self.length - 1) for tap in range(count)
        ]
        return [(i, self.weights[[*point, tap]]) for tap, i in enumerate(indices)]


def weighted(value: Expr, weight: Expr) -> Expr:
    """The product, but a tap of no weight adds nothing, even if it falls on an infinity or a NaN.

    A finite value is multiplied all the same, as it is the derivative by the weight.
    """
    return scalar.where(scalar.ne(weight, 0) | is_finite(value), value, 0) * weight


def blend(
    read: Callable[..., Expr],
    axes: Sequence[Sequence[tuple[Expr, Expr]]],
    weigh: Callable[[Expr, Expr], Expr] = scalar.mul,
) -> Expr:
    """The weighted sum of `read(*indices)` over every combination of the taps of some axes."""
    if not axes:
        return read()
    terms = [weigh(blend(functools.partial(read, i), axes[1:], weigh), weight) for i, weight in axes[0]]
    return functools.reduce(scalar.add, terms)


def clamped_index(position: Expr, length: Size) -> Expr:
    """A whole float as an index into `length` elements, whatever its value."""
    return scalar.clamp(scalar.cast(scalar.clamp(position, 0, 2.0**60), INDEX), 0, length - 1)


def is_inside(position: Expr, length: Size) -> Expr:
    return (position >= 0) & (position <= scalar.cast(length - 1, position.dtype))


def require_elements(lengths: Sequence[Size], points: Size) -> None:
    for length in lengths:
        require(scalar.lt(0, length) | scalar.eq(points, 0), "cannot take {} samples from an empty axis", points)


def to_real(x: Tensor) -> Tensor:
    """`x` in a float type that its elements can be blended in."""
    if x.dtype.is_float:
        return cast(x, x.dtype.working)
    return cast(x, FLOAT32 if x.dtype.bits <= 16 else FLOAT64)


def from_real(x: Tensor, dtype: DType) -> Tensor:
    return cast(x if dtype.is_float else elementwise(scalar.round_even, x), dtype)
