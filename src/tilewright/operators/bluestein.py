"""A Fourier transform of any length in n log n steps, by Bluestein's method.

As 2jk = j² + k² - (k - j)², the transform is a convolution between two products by the chirp c[k] = exp(-πik²/n):

    X[k] = c[k] * sum over j of (x[j] * c[j]) * conjugate(c[k - j])

The convolution is padded to a power of two, and done with radix-2 transforms in Pease's form. All their stages read
and write the same positions, so one loop serves every length. The spectra are in bit-reversed order, which a product
does not mind. The work is in float64, so that its three transforms cost a float32 result no accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.ir import control, scalar
from tilewright.ir.builder import bind_size, compute, reduce_axis, require, total
from tilewright.ir.dtypes import FLOAT64, INDEX, INT64
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators.views import reshape

LENGTH_BITS = 31  # so that the square of a position fits in an index


class _Complex(NamedTuple):
    real: Expr
    imaginary: Expr

    def plus(self, other: _Complex, sign: Expr) -> _Complex:
        return _Complex(self.real + sign * other.real, self.imaginary + sign * other.imaginary)

    def times(self, other: _Complex) -> _Complex:
        return _Complex(
            self.real * other.real - self.imaginary * other.imaginary,
            self.real * other.imaginary + self.imaginary * other.real,
        )

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)

    def part(self, number: Expr) -> Expr:
        return scalar.where(scalar.eq(number, 0), self.real, self.imaginary)


def transform(x: Tensor, inverse: bool) -> Tensor:
    """From [..., time, part] to [..., frequency, part], in float64. The inverse is not divided by the length."""
    *batch, n, parts = x.shape
    require(scalar.lt(n, 2**LENGTH_BITS), "a transform of length {} is too long", n)
    count = scalar.product(batch)
    signals = reshape(x, [count, n, parts])
    stages, half = _padding(n)
    chirp = _rotations(n, lambda k: k * k % (2 * n), n, clockwise=not inverse)
    roots = _rotations(half, lambda k: k, half, clockwise=True)

    def padded(part: Expr, row: Expr, j: Expr) -> Expr:
        """The signals times the chirp, and in one more row the filter, whose negative times wrap around."""
        real, imaginary = (scalar.cast(signals[row, j, at], FLOAT64) for at in (0, 1))
        sample = _Complex(real, scalar.where(scalar.eq(parts, 2), imaginary, 0)).times(_at(chirp, j))
        distance = scalar.minimum(j, 2 * half - j)
        tap = scalar.where(distance < n, _at(chirp, distance).conjugate().part(part), 0)
        return scalar.where(row < count, scalar.where(j < n, sample.part(part), 0), tap)

    spectra = _repeated(stages, compute((2, count + 1, 2 * half), padded), lambda y, s: _forward_stage(y, roots, s))
    filtered = compute(
        (2, count, 2 * half), lambda part, row, k: _at(spectra, row, k).times(_at(spectra, count, k)).part(part)
    )
    convolved = _repeated(stages, filtered, lambda y, s: _inverse_stage(y, roots, stages - 1 - s))

    def element(row: Expr, k: Expr, part: Expr) -> Expr:
        return _at(convolved, row, k).times(_at(chirp, k)).part(part) / scalar.cast(2 * half, FLOAT64)

    return reshape(compute((count, n, 2), element), [*batch, n, 2])


def _padding(n: Size) -> tuple[Size, Size]:
    """The number of stages, and half the length of the convolution: the least power of two that is at least `n`."""
    if isinstance(n, int):
        doublings = (n - 1).bit_length()
        return doublings + 1, 1 << doublings
    bit = reduce_axis(LENGTH_BITS)
    smaller_powers = compute((), lambda: total(scalar.cast(_power_of_two(bit) < n, INT64), [bit]))
    return bind_size(smaller_powers[()]) + 1, bind_size(_power_of_two(smaller_powers[()]))


def _power_of_two(exponent: Size) -> Expr:
    return scalar.cast(scalar.const(1, INT64) << scalar.cast(exponent, INT64), INDEX)


def _rotations(count: Size, steps: Callable[[Expr], Expr], half_turn: Size, clockwise: bool) -> Tensor:
    """[part, k]: the points that are `steps(k)` around the unit circle, where `half_turn` steps make half of it."""

    def element(part: Expr, k: Expr) -> Expr:
        angle = scalar.cast(steps(k), FLOAT64) * (-math.pi if clockwise else math.pi) / scalar.cast(half_turn, FLOAT64)
        return _Complex(scalar.unary("cos", angle), scalar.unary("sin", angle)).part(part)

    return compute((2, count), element)


def _at(x: Tensor, *i: Size) -> _Complex:
    """An element of a tensor whose first axis holds the two parts."""
    return _Complex(x[[0, *i]], x[[1, *i]])


def _repeated(stages: Size, first: Tensor, stage: Callable[[Tensor, Expr], Tensor]) -> Tensor:
    def step(iteration: Tensor, carried: list[Tensor]) -> tuple[Expr, Sequence[Tensor], Sequence[Tensor]]:
        return TRUE, [reshape(stage(carried[0], scalar.cast(iteration[()], INDEX)), first.shape)], []

    (last,), _ = control.loop(stages, TRUE, [first], step)
    return last


def _twiddles(roots: Tensor, stage: Expr) -> Tensor:
    """[part, j]: the root of unity at j with its lowest `stage` bits cleared."""
    bits = scalar.cast(stage, INT64)
    return compute(roots.shape, lambda part, j: roots[part, scalar.cast(j, INT64) >> bits << bits])


def _sign(side: Expr) -> Expr:
    return scalar.cast(1 - 2 * side, FLOAT64)


def _forward_stage(x: Tensor, roots: Tensor, stage: Expr) -> Tensor:
    """y[2j] = x[j] + x[j + half], and y[2j + 1] = (x[j] - x[j + half]) * twiddle[j]."""
    rows, half, twiddles = x.shape[1], roots.shape[1], _twiddles(roots, stage)

    def butterfly(part: Expr, row: Expr, side: Expr, j: Expr) -> Expr:
        value = _at(x, row, j).plus(_at(x, row, j + half), _sign(side))
        return scalar.where(scalar.eq(side, 0), value.part(part), value.times(_at(twiddles, j)).part(part))

    halves = compute((2, rows, 2, half), butterfly)
    return compute((2, rows, half, 2), lambda part, row, j, side: halves[part, row, side, j])


def _inverse_stage(y: Tensor, roots: Tensor, stage: Expr) -> Tensor:
    """Undoes a forward stage, but for a factor of two."""
    rows, half, twiddles = y.shape[1], roots.shape[1], _twiddles(roots, stage)

    def butterfly(part: Expr, row: Expr, side: Expr, j: Expr) -> Expr:
        odd = _at(y, row, 2 * j + 1).times(_at(twiddles, j).conjugate())
        return _at(y, row, 2 * j).plus(odd, _sign(side)).part(part)

    return compute((2, rows, 2, half), butterfly)
