"""Finds which keys a score's own formula hides, as a causal mask or a sliding window does."""

from __future__ import annotations

import math

import numpy as np

from tilewright.ir import polynomial, scalar
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import FAILURE, FALSE, ONE, TRUE, Expr, loads, walk
from tilewright.ir.indexing import is_in_range
from tilewright.ir.ragged import Limit, limit_of
from tilewright.ir.rewrite import Rewriter

MAX_FIRST_POSITION = 2**31  # so that arithmetic on the positions cannot overflow


def visible_keys(score: Expr, key: Expr) -> list[Limit]:
    """Returns limits on the key, beyond each of which the score is minus infinity.

    A finite stand-in for that does not count, as a row that has nothing else would weigh those keys equally.
    """
    limits = [limit for load in loads(score) for limit in _limits_of_stored_mask(score, load, key)]
    for comparison in walk(score):
        is_safe = FAILURE not in comparison.sources and all(map(is_in_range, loads(comparison)))
        if comparison.op != "lt" or not is_safe:
            continue
        for visible, hiding in ((comparison, FALSE), (~comparison, TRUE)):
            limit = limit_of(visible, key)
            if limit is not None and _is_minus_infinity(Rewriter({comparison: hiding})(score)):
                limits.append(limit)
    return limits


def as_positions(load: Expr) -> Expr | None:
    """Returns the read of a stored range of integers as a formula, so that a mask made from it shows its limits."""
    array = load.value.array
    if array is None or load.dtype is not INT64 or array.size < 2 or array.size not in array.shape:
        return None
    first, steps = int(array.flat[0]), np.diff(array.ravel())
    if abs(first) > MAX_FIRST_POSITION or (steps != 1).any():
        return None
    return scalar.cast(load.args[array.shape.index(array.size)] + first, INT64)


def _limits_of_stored_mask(score: Expr, load: Expr, key: Expr) -> list[Limit]:
    """Returns the diagonals between which a stored matrix, with a row for each query, leaves any key visible."""
    array = load.value.array
    if array is None or array.ndim < 2 or any(size != 1 for size in array.shape[:-2]):
        return []
    row, column = load.args[-2:]
    if row.sources or column.sources or key in row.variables or polynomial.coefficient_of(column, key) is not ONE:
        return []
    matrix = array.reshape(array.shape[-2:])
    is_visible = np.ones(matrix.shape, bool)
    for value in (matrix[0, -1], matrix[-1, 0]):  # what hides a key in a band, if anything, stands in a corner
        if _is_minus_infinity(Rewriter({load: scalar.const(value, load.dtype)})(score)):
            is_visible &= matrix != value
    rows = np.flatnonzero(is_visible.any(axis=1))
    if not rows.size:
        return []
    lowest = (is_visible.argmax(axis=1)[rows] - rows).min()
    highest = (matrix.shape[1] - 1 - is_visible[:, ::-1].argmax(axis=1)[rows] - rows).max()
    conditions = (column - row >= int(lowest), column - row <= int(highest))
    return [limit for condition in conditions if (limit := limit_of(condition, key))]


def _is_minus_infinity(e: Expr) -> bool:
    """A hidden product is taken to be finite, so one that is NaN does not reach the result."""
    match e.op, e.args:
        case "const", _:
            return bool(e.value == -math.inf)
        case "add" | "min", operands:
            return any(map(_is_minus_infinity, operands))
        case "sub", (x, _):
            return _is_minus_infinity(x)
        case "mul" | "div", (x, factor):
            return factor.is_const and 0 < factor.value < math.inf and _is_minus_infinity(x)
        case "cast", (x,):
            return e.dtype.is_float and e.dtype.bits >= 16 and _is_minus_infinity(x)  # a smaller float may lack it
        case "select", (_, then, otherwise):
            return _is_minus_infinity(then) and _is_minus_infinity(otherwise)
    return False
