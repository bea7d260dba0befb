"""Complex numbers. The IR has no such type, so they are a tensor of real parts and one of imaginary parts."""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.ir import scalar
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.arithmetic import atan2, is_finite
from tilewright.operators.elementwise import elementwise
from tilewright.operators.joining import stack
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.views import expand, slice_at


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imaginary: Tensor


def from_parts(real: Tensor, imaginary: Tensor) -> Complex:
    shape = broadcast_shapes(real.shape, imaginary.shape)
    return Complex(expand(real, shape), expand(imaginary, shape))


def from_polar(length: Tensor, angle: Tensor) -> Complex:
    return Complex(
        elementwise(lambda r, a: r * scalar.unary("cos", a), length, angle),
        elementwise(lambda r, a: r * scalar.unary("sin", a), length, angle),
    )


def from_pairs(pairs: Tensor) -> Complex:
    """The last axis holds the two parts of each number."""
    return Complex(slice_at(pairs, pairs.rank - 1, 0), slice_at(pairs, pairs.rank - 1, 1))


def as_pairs(z: Complex) -> Tensor:
    return stack([z.real, z.imaginary], -1)


def hypotenuse(a: Expr, b: Expr) -> Expr:
    """The sides are scaled by the longer, so that no square leaves the range."""
    longer = scalar.maximum(scalar.absolute(a), scalar.absolute(b))
    scale = scalar.where((longer > 0) & is_finite(longer), longer, 1)
    squares = (a / scale) * (a / scale) + (b / scale) * (b / scale)
    return scalar.where(scalar.eq(longer, 0), 0, scalar.sqrt(squares) * scale)  # whose gradient at zero is zero


def magnitude(z: Complex) -> Tensor:
    return elementwise(hypotenuse, z.imaginary, z.real)


def phase(z: Complex) -> Tensor:
    return elementwise(atan2, z.imaginary, z.real)


def conjugate(z: Complex) -> Complex:
    return Complex(z.real, elementwise(scalar.neg, z.imaginary))


def multiply(z: Complex, w: Complex) -> Complex:
    parts = (z.real, z.imaginary, w.real, w.imaginary)
    return Complex(
        elementwise(lambda a, b, c, d: a * c - b * d, *parts), elementwise(lambda a, b, c, d: a * d + b * c, *parts)
    )


def divide(z: Complex, w: Complex) -> Complex:
    def part_along(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
        """Returns the real part of (a + bi) / (c + di)."""
        length = hypotenuse(c, d)
        return (a * (c / length) + b * (d / length)) / length

    parts = (z.real, z.imaginary, w.real, w.imaginary)
    return Complex(elementwise(part_along, *parts), elementwise(lambda a, b, c, d: part_along(b, -a, c, d), *parts))


def exponential(z: Complex) -> Complex:
    return from_polar(elementwise(scalar.exp, z.real), z.imaginary)
