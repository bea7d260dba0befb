"""The transforms of the input, the filters and the output, for each size of tile.

In one dimension, F(2, 3) takes four inputs d and three taps g to two outputs with four multiplications:

    m = (d0 - d2, d1 + d2, d2 - d1, d3 - d1) * (g0, (g0 + g1 + g2) / 2, (g0 - g1 + g2) / 2, g2)
    y = (m0 + m1 + m2, m1 - m2 + m3)
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.expr import Expr

TAPS = 3  # on each side of a two-dimensional filter
POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)  # to evaluate at, beside infinity. The first few of these round least.
Row = Sequence[Expr]
Transform = Callable[[Row], Row]


class WinogradMethod(NamedTuple):
    """The three one-dimensional transforms of F(m, 3)."""

    input_transform: Transform
    filter_matrix: np.ndarray
    output_transform: Transform


def transform_2d(transform: Transform, element: Callable[[int, int], Expr], side: int, a: Expr, b: Expr) -> Expr:
    """Applies a transform along both axes of a square of `element(i, j)`, and returns element (a, b) of the result."""
    row = [scalar.choose(a, transform([element(i, j) for i in range(side)])) for j in range(side)]
    return scalar.choose(b, transform(row))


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
    rows: list[Sequence[float]] = []
    for point in points:
        denominator = math.prod(point - other for other in points if other != point)
        if point == 0:
            denominator = abs(denominator)  # The input transform carries this sign.
        rows.append([point**power / denominator for power in range(TAPS)])
    at_infinity = [0, 0, 1]
    return np.array([*rows, at_infinity])


METHODS = {  # by the side of the output tile
    2: WinogradMethod(_input_2, _filter_matrix(points=(0, 1, -1)), _output_2),
    4: WinogradMethod(_input_4, _filter_matrix(points=(0, 1, -1, 2, -2)), _output_4),
}


class ToomCook(NamedTuple):
    """The three transforms of F(m, r), as matrices."""

    input_matrix: np.ndarray  # [point, input]
    filter_matrix: np.ndarray  # [point, tap]
    output_matrix: np.ndarray  # [output, point]

    @property
    def points(self) -> int:
        return len(self.input_matrix)

    @property
    def taps(self) -> int:
        return int(self.filter_matrix.shape[1])


@functools.cache
def toom_cook(outputs: int, taps: int) -> ToomCook:
    """Derives the transforms from Lagrange's interpolation. Those of the input and the output are exact in float32."""
    points = POINTS[: outputs + taps - 2]

    def values_at_points(terms: int) -> np.ndarray:
        """Evaluates a polynomial. At infinity that gives its leading coefficient."""
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    bases = [np.polynomial.Polynomial.fromroots([other for other in points if other != point]) for point in points]
    denominators = np.array([*(basis(point) for basis, point in zip(bases, points, strict=True)), 1])
    rows = [*(np.append(basis.coef, 0) for basis in bases), np.polynomial.Polynomial.fromroots(points).coef]
    return ToomCook(np.array(rows), values_at_points(taps) / denominators[:, None], values_at_points(outputs).T)


def combination(coefficients: Sequence[float], values: Row) -> Expr:
    """Returns one row of a matrix times some values, leaving out the zeros."""
    terms = [value * float(entry) for entry, value in zip(coefficients, values, strict=True) if entry != 0]
    return functools.reduce(scalar.add, terms)
