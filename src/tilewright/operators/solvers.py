"""Linear systems and factorisations of small matrices, which are the last two axes of a tensor.

Each matrix is one task of plain loops in float64. A singular one gives infinities or NaN, and `pivots` finds it.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.definitions import Backward
from tilewright.ir.dtypes import FLOAT64, INDEX, INT32, DType
from tilewright.ir.expr import ZERO, Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.ir.routine import Array, RoutineBuilder
from tilewright.operators.determinant import triangulate
from tilewright.operators.elementwise import elementwise
from tilewright.operators.linalg import matmul
from tilewright.operators.rearranging import triangle
from tilewright.operators.sizes import broadcast_shapes, require_rank, same_size
from tilewright.operators.views import expand, flip, stop_gradient, swap_axes


def transposed(x: Tensor) -> Tensor:
    return swap_axes(x, -2, -1)


def identity_like(a: Tensor) -> Tensor:
    return compute(a.shape, lambda *i: _identity(i, a))


def _identity(at: Sequence[Expr], like: Tensor) -> Expr:
    return scalar.cast(scalar.eq(at[-2], at[-1]), like.dtype)


def inverse(a: Tensor) -> Tensor:
    return solve(a, identity_like(a))


def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x for which a x = b, by elimination with partial pivoting."""
    return _solved(a, b, is_upper=False)


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
    """Only one triangle of `a` is read."""
    return _substituted(triangle(a, ZERO, upper=upper), b, upper=upper)


def cholesky_solve(lower: Tensor, b: Tensor) -> Tensor:
    """The x for which L L' x = b. The gradient is that of this equation, for every element of L."""
    return _substituted(transposed(lower), _substituted(lower, b, upper=False), upper=True)


def _substituted(a: Tensor, b: Tensor, *, upper: bool) -> Tensor:
    """`solve`, for a matrix that is taken to be zero outside one triangle."""
    if upper:
        return _solved(a, b, is_upper=True)
    # With the equations and the unknowns in reverse order, a lower triangle is an upper one.
    return flip(_solved(flip(a, [-2, -1]), flip(b, [-2]), is_upper=True), [-2])


def _solved(a: Tensor, b: Tensor, *, is_upper: bool) -> Tensor:
    require_rank(b, "the right-hand sides", 2)
    n, columns = same_size(_side(a), b.shape[-2], "the rows of the two sides"), b.shape[-1]
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = expand(a, (*batch, n, n)), expand(b, (*batch, n, columns))
    b = compute(b.shape, lambda *i: b[i]) if b is a else b  # a routine lists each input once
    r = RoutineBuilder([a, b])
    result = r.result(b.shape, b.dtype)
    with _each_matrix(r, a, n + columns) as (at, rows):
        with r.loop(n) as i, r.loop(columns) as j:
            rows[i, n + j] = scalar.cast(b[[*at, i, j]], FLOAT64)
        if not is_upper:
            triangulate(r, rows, n, n + columns)
        with r.loop(n) as done:
            i = n - 1 - done
            with r.loop(done) as k, r.loop(columns) as j:
                rows[i, n + j] -= rows[i, i + 1 + k] * rows[i + 1 + k, n + j]
            with r.loop(columns) as j:
                rows[i, n + j] /= rows[i, i]
                result[[*at, i, j]] = scalar.cast(rows[i, n + j], b.dtype)
    return r.finish(_upper_solution_gradient if is_upper else _solution_gradient)[0]


def _solution_gradient(given: Backward) -> list[Tensor]:
    of_b = solve(transposed(given.inputs[0]), given.seed)
    return [_matrix_gradient(of_b, given.result), of_b]


def _upper_solution_gradient(given: Backward) -> list[Tensor]:
    of_b = _substituted(transposed(given.inputs[0]), given.seed, upper=False)
    return [_matrix_gradient(of_b, given.result), of_b]


def _matrix_gradient(of_b: Tensor, solution: Tensor) -> Tensor:
    return elementwise(scalar.neg, matmul(of_b, transposed(solution)))


def pivots(a: Tensor) -> Tensor:
    """The pivots of the elimination, in float64 and with signs such that their product is the determinant.

    No gradient goes through them.
    """
    n, r = _side(a), RoutineBuilder()
    result = r.result(a.shape[:-1], FLOAT64)
    with _each_matrix(r, stop_gradient(a), n) as (at, rows):
        sign = triangulate(r, rows, n, n)
        with r.loop(n) as k:
            result[[*at, k]] = rows[k, k] * scalar.where(scalar.eq(k, 0), sign, 1)
    return r.finish()[0]


def lu_factor(a: Tensor) -> tuple[Tensor, ...]:
    """L and U in one matrix, and the row that each step swaps with its own, counted from one as in LAPACK."""
    require_rank(a, "the matrices", 2)
    (height, width), r = a.shape[-2:], RoutineBuilder()
    factors = r.result(a.shape, a.dtype)
    swaps = r.result((*a.shape[:-2], as_size(scalar.minimum(height, width))), INT32)
    with _each_matrix(r, a, width) as (at, rows):
        triangulate(r, rows, height, width, lambda k, row: r.store(swaps[[*at, k]], row + 1))
        with r.loop(height) as i, r.loop(width) as j:
            factors[[*at, i, j]] = scalar.cast(rows[i, j], a.dtype)
    return r.finish()


def lu_triangles(factors: Tensor) -> tuple[Tensor, Tensor]:
    *batch, height, width = factors.shape
    steps = as_size(scalar.minimum(height, width))
    lower = compute((*batch, height, steps), lambda *i: scalar.where(i[-1] < i[-2], factors[i], _identity(i, factors)))
    return lower, compute((*batch, steps, width), lambda *i: scalar.where(i[-1] < i[-2], 0, factors[i]))


def lu_permutation(swaps: Tensor, n: Size, dtype: DType) -> Tensor:
    """The P for which P L U is the matrix that was factorised."""
    batch, steps, r = swaps.shape[:-1], swaps.shape[-1], RoutineBuilder()
    require(scalar.le(steps, n), "{} rows cannot have {} pivots", n, steps)
    order = r.result((*batch, n), INT32)
    with r.loop(scalar.product(batch), parallel=True) as matrix:
        at = unflatten(matrix, batch)
        with r.loop(n) as i:
            order[[*at, i]] = i
        with r.loop(steps) as k:
            row = r.let(scalar.cast(swaps[[*at, k]], INDEX) - 1)
            with r.when(scalar.within(row, n)):
                r.swap(order[[*at, k]], order[[*at, row]])
            with r.otherwise():
                r.fail("a pivot must be from 1 to the number of rows")
    (sources,) = r.finish()
    return compute(
        (*batch, n, n), lambda *i: scalar.cast(scalar.eq(sources[[*i[:-2], i[-1]]], scalar.cast(i[-2], INT32)), dtype)
    )


def log_absolute_determinant(a: Tensor) -> Tensor:
    n, r = _side(a), RoutineBuilder([a])
    result = r.result(a.shape[:-2], a.dtype)
    with _each_matrix(r, a, n) as (at, rows):
        triangulate(r, rows, n, n)
        total = r.variable(scalar.const(0, FLOAT64))
        with r.loop(n) as k:
            total.set(total.value + scalar.log(scalar.absolute(rows[k, k])))
        result[at] = scalar.cast(total.value, a.dtype)
    return r.finish(_log_determinant_gradient)[0]


def _log_determinant_gradient(given: Backward) -> list[Tensor]:
    slopes = inverse(transposed(given.inputs[0]))
    return [compute(slopes.shape, lambda *at: slopes[at] * given.seed[at[:-2]])]


def cholesky(a: Tensor) -> Tensor:
    """The lower triangle L for which L L' = a, from the lower triangle of `a`.

    If `a` is not positive definite, then an element of the diagonal is zero or NaN.
    """
    n, r = _side(a), RoutineBuilder([a])
    result = r.result(a.shape, a.dtype)
    with _each_matrix(r, a, n) as (at, rows), r.loop(n) as i:
        with r.loop(i + 1) as j:
            rest = r.variable(rows[i, j])
            with r.loop(j) as k:
                rest.set(rest.value - rows[i, k] * rows[j, k])
            rows[i, j] = scalar.where(j < i, rest.value / rows[j, j], scalar.sqrt(rest.value))
        with r.loop(n) as j:
            result[[*at, i, j]] = scalar.cast(scalar.where(j <= i, rows[i, j], 0), a.dtype)
    return r.finish(_cholesky_gradient)[0]


def _cholesky_gradient(given: Backward) -> list[Tensor]:
    """inverse(L') S inverse(L), where S is half the lower triangle of L' seed, mirrored. It is symmetric, as `a` is."""
    upper = transposed(given.result)
    product = matmul(upper, given.seed)

    def mirrored(*at: Expr) -> Expr:
        *batch, i, j = at
        return product[[*batch, scalar.maximum(i, j), scalar.minimum(i, j)]] / 2

    divided = functools.partial(solve_triangular, upper, upper=True)
    return [divided(transposed(divided(compute(product.shape, mirrored))))]


def _side(a: Tensor) -> Size:
    require_rank(a, "the matrices", 2)
    return same_size(a.shape[-2], a.shape[-1], "the sides of a square matrix")


@contextlib.contextmanager
def _each_matrix(r: RoutineBuilder, a: Tensor, width: Size) -> Iterator[tuple[Sequence[Expr], Array]]:
    """A loop that gives each matrix's index, and a copy of it in the first columns of rows of some width."""
    batch, (height, columns) = a.shape[:-2], a.shape[-2:]
    with r.loop(scalar.product(batch), parallel=True) as matrix:
        at, rows = unflatten(matrix, batch), r.scratch((height, width), FLOAT64)
        with r.loop(height) as i, r.loop(columns) as j:
            rows[i, j] = scalar.cast(a[[*at, i, j]], FLOAT64)
        yield at, rows
