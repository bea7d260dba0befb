"""The transforms of the input, the filters and the output, for each size of tile."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.ir import scalar
from tilewright.ir.expr import Expr

TAPS = 3
Row = Sequence[Expr]


def both_ways(step: Callable[[Row], Row], element: Callable[[int, int], Expr], side: int, a: Expr, b: Expr) -> Expr:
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


METHODS = {
    2: (_input_2, _filter_matrix((0, 1, -1)), _output_2),
    4: (_input_4, _filter_matrix((0, 1, -1, 2, -2)), _output_4),
}
