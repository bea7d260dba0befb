"""Determinants."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.definitions import Backward
from tilewright.ir.dtypes import FLOAT64, INDEX
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import Array, RoutineBuilder
from tilewright.operators.sizes import require_rank, same_size

SwapNote = Callable[[Expr, Expr], None]  # takes a step of an elimination, and the row that holds its pivot


def determinant(x: Tensor) -> Tensor:
    """Of each matrix in the last two axes, by elimination with partial pivoting."""
    require_rank(x, "the matrices", 2)
    n, batch = same_size(x.shape[-2], x.shape[-1], "the sides of a square matrix"), x.shape[:-2]
    r = RoutineBuilder([x])
    result = r.result(batch, x.dtype)
    with r.loop(scalar.product(batch), parallel=True) as matrix:
        at = unflatten(matrix, batch)
        a = r.scratch((n, n), x.dtype.working)
        with r.loop(n) as i, r.loop(n) as j:
            a[i, j] = scalar.cast(x[[*at, i, j]], x.dtype.working)
        product = r.variable(triangulate(r, a, n, n))
        with r.loop(n) as k:
            product.set(product.value * a[k, k])
        result[at] = scalar.cast(product.value, x.dtype)
    return r.finish(_determinant_gradient)[0]


def triangulate(r: RoutineBuilder, a: Array, n: Size, width: Size, note_swap: SwapNote | None = None) -> Expr:
    """Eliminates what is below the diagonal of `n` rows, and leaves the multipliers in its place.

    Returns the sign of the rows' new order.
    """
    sign = r.variable(scalar.const(1, a.buffer.dtype))
    with r.loop(scalar.minimum(n, width)) as k:
        best = r.variable(k)
        with r.loop(n - k) as i, r.when(scalar.absolute(a[k + i, k]) > scalar.absolute(a[best.value, k])):
            best.set(k + i)
        with r.loop(width) as j:
            r.swap(a[k, j], a[best.value, j])
        if note_swap:
            note_swap(k, best.value)
        sign.set(scalar.where(scalar.eq(best.value, k), sign.value, -sign.value))
        pivot = r.let(a[k, k])
        with r.when(scalar.ne(pivot, 0)), r.loop(n - k - 1) as i:
            factor = r.let(a[k + 1 + i, k] / pivot)
            a[k + 1 + i, k] = factor
            with r.loop(width - k - 1) as j:
                a[k + 1 + i, k + 1 + j] -= factor * a[k, k + 1 + j]
    return sign.value


def _determinant_gradient(given: Backward) -> list[Tensor]:
    (x,) = given.inputs
    cofactors = _cofactors(x)
    return [compute(x.shape, lambda *at: cofactors[at] * given.seed[at[:-2]])]


def _cofactors(x: Tensor) -> Tensor:
    """The cofactors of each matrix, in n³ steps. Unlike an inverse, they exist for a singular matrix too.

    With its rows and columns reordered, a matrix is L D U, where the triangles L and U have ones on their diagonals.
    Its adjugate is then inverse(U) adjugate(D) inverse(L), and adjugate(D) needs only products of the pivots.
    """
    n, batch = x.shape[-1], x.shape[:-2]
    r = RoutineBuilder([x])
    result = r.result(x.shape, x.dtype)
    with r.loop(scalar.product(batch), parallel=True) as matrix:
        at = unflatten(matrix, batch)
        a = r.scratch((n, n), FLOAT64)
        with r.loop(n) as i, r.loop(n) as j:
            a[i, j] = scalar.cast(x[[*at, i, j]], FLOAT64)
        rows, columns, sign = _factorize(r, a, n)
        other_pivots = _products_of_other_pivots(r, a, n)
        solved = r.scratch([n], FLOAT64)
        with r.loop(n) as column:  # of the adjugate, which is a row of cofactors
            with r.loop(n) as i:
                value = r.variable(scalar.cast(scalar.eq(i, column), FLOAT64))
                with r.loop(i) as j:
                    value.set(value.value - a[i, j] * solved[j])
                solved[i] = value.value
            with r.loop(n) as done:
                i = n - 1 - done
                value = r.variable(solved[i] * other_pivots[i])
                with r.loop(done) as j:
                    value.set(value.value - a[i, i + 1 + j] * solved[i + 1 + j])
                solved[i] = value.value
                result[[*at, rows[column], columns[i]]] = scalar.cast(sign * value.value, x.dtype)
    return r.finish(_cofactors_gradient)[0]


def _cofactors_gradient(given: Backward) -> Sequence[Tensor]:
    return given.like(_cofactors_from_minors)


def _factorize(r: RoutineBuilder, a: Array, n: Size) -> tuple[Array, Array, Expr]:
    """Overwrites `a` with L, D and U. Returns the order of the rows and of the columns, and the sign of those orders.

    Each pivot is the largest element that is left, so a pivot of zero leaves nothing to divide.
    """
    rows, columns = r.scratch([n], INDEX), r.scratch([n], INDEX)
    with r.loop(n) as i:
        rows[i], columns[i] = i, i
    sign = r.variable(scalar.const(1, FLOAT64))
    with r.loop(n) as k:
        row, column, largest = r.variable(k), r.variable(k), r.variable(scalar.const(0, FLOAT64))
        with r.loop(n - k) as i, r.loop(n - k) as j:
            magnitude = scalar.absolute(a[k + i, k + j])
            with r.when((magnitude > largest.value) | scalar.is_nan(magnitude)):
                row.set(k + i)
                column.set(k + j)
                largest.set(magnitude)
        with r.loop(n) as j:
            r.swap(a[k, j], a[row.value, j])
        with r.loop(n) as i:
            r.swap(a[i, k], a[i, column.value])
        r.swap(rows[k], rows[row.value])
        r.swap(columns[k], columns[column.value])
        sign.set(scalar.where(scalar.eq(row.value, k) ^ scalar.eq(column.value, k), -sign.value, sign.value))
        pivot = r.let(a[k, k])
        with r.when(scalar.ne(pivot, 0)):
            with r.loop(n - k - 1) as i:
                factor = r.let(a[k + 1 + i, k] / pivot)
                a[k + 1 + i, k] = factor
                with r.loop(n - k - 1) as j:
                    a[k + 1 + i, k + 1 + j] -= factor * a[k, k + 1 + j]
            with r.loop(n - k - 1) as j:
                a[k, k + 1 + j] /= pivot
    return rows, columns, sign.value


def _products_of_other_pivots(r: RoutineBuilder, a: Array, n: Size) -> Array:
    """For each element of the diagonal, the product of those before it and those after it."""
    products = r.scratch([n], FLOAT64)
    before, after = r.variable(scalar.const(1, FLOAT64)), r.variable(scalar.const(1, FLOAT64))
    with r.loop(n) as k:
        products[k] = before.value
        before.set(before.value * a[k, k])
    with r.loop(n) as done:
        k = n - 1 - done
        products[k] *= after.value
        after.set(after.value * a[k, k])
    return products


def _cofactors_from_minors(x: Tensor) -> Tensor:
    """The same values in n⁵ steps, from determinants, through which derivatives of any order can be taken."""
    side = as_size(scalar.maximum(x.shape[-1] - 1, 0))

    def minor(*at: Expr) -> Expr:
        *batch, i, j, row, column = at
        return x[[*batch, row + scalar.cast(row >= i, INDEX), column + scalar.cast(column >= j, INDEX)]]

    minors = determinant(compute((*x.shape, side, side), minor))
    return compute(x.shape, lambda *at: scalar.where(scalar.eq((at[-2] + at[-1]) % 2, 0), minors[at], -minors[at]))
