"""Inverses, linear systems, LU and Cholesky factors, and determinants.

The forms that end in `_ex` also give LAPACK's `info`: zero, or else the place, counted from one, where it failed.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.torch.call import HANDLERS, Handler, TorchCall, operator_name
from tilewright.frontends.torch.operators.numbers import require_all
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MINIMUM, PRODUCT
from tilewright.operators import solvers, views
from tilewright.operators.arithmetic import sign
from tilewright.operators.creation import full
from tilewright.operators.determinant import determinant
from tilewright.operators.elementwise import elementwise
from tilewright.operators.linalg import matmul
from tilewright.operators.reduction import reduce, reduce_over
from tilewright.operators.solvers import transposed

SOLVERS = Handlers[Handler]()  # a table of their own, as `torch.compile` leaves them out
handles = SOLVERS.handles
_SINGULAR = "a matrix is singular"
_INDEFINITE = "a matrix is not positive definite"


def _info(diagonal: Tensor, fails: Callable[[Expr], Expr], message: str, *, is_checked: bool) -> Tensor:
    def place(at: list[Expr]) -> Expr:
        return scalar.where(fails(diagonal[at]), scalar.cast(at[-1] + 1, INT32), INT32.highest)

    if is_checked:
        require_all(elementwise(lambda v: ~fails(v), diagonal), message)
    first = reduce_over(MINIMUM, diagonal.shape, [-1], False, place)
    return elementwise(lambda v: scalar.where(v < INT32.highest, v, 0), first)


def _singularity(a: Tensor, *, is_checked: bool) -> Tensor:
    return _info(solvers.pivots(a), lambda v: scalar.eq(v, 0), _SINGULAR, is_checked=is_checked)


@handles("_linalg_check_errors")
def check_errors(call: TorchCall, info: Tensor, name: str, is_matrix: bool) -> None:
    require_all(elementwise(lambda v: scalar.eq(v, 0), info), f"{name}: {_SINGULAR}, or cannot be factorised")


@handles("higher_order::with_effects")
def with_effects(call: TorchCall, token: None, target: Any, *arguments: Any, **named: Any) -> list[None]:
    """PyTorch wraps the check above in this, to keep its place. The result is the token for the next effect."""
    if operator_name(target) != "_linalg_check_errors":
        raise UnsupportedError("it has an effect outside the model")
    check_errors(call, *arguments, **named)
    return [None for _ in call.node.meta["val"]]


@handles("linalg_inv_ex")
def inverse_with_info(call: TorchCall, a: Tensor, check_errors: bool) -> list[Tensor]:
    return [solvers.inverse(a), _singularity(a, is_checked=check_errors)]


@handles("linalg_inv")
def inverse(call: TorchCall, a: Tensor) -> Tensor:
    return inverse_with_info(call, a, check_errors=True)[0]


@handles("linalg_solve_ex")
def solve_with_info(call: TorchCall, a: Tensor, b: Tensor, left: bool, check_errors: bool) -> list[Tensor]:
    """`b` is one vector, a vector for each matrix, or matrices."""
    if not left:
        x = transposed(solvers.solve(transposed(a), transposed(b)))
    elif b.rank == 1 or b.shape == a.shape[:-1]:
        x = views.squeeze(solvers.solve(a, views.unsqueeze(b, [-1])), [-1])
    else:
        x = solvers.solve(a, b)
    return [x, _singularity(a, is_checked=check_errors)]


@handles("linalg_solve")
def solve(call: TorchCall, a: Tensor, b: Tensor, left: bool) -> Tensor:
    return solve_with_info(call, a, b, left, check_errors=True)[0]


@handles("linalg_solve_triangular")
def solve_triangular(call: TorchCall, a: Tensor, b: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    matrix = compute(a.shape, lambda *i: scalar.where(scalar.eq(i[-2], i[-1]), 1, a[i])) if unitriangular else a
    if left:
        return solvers.solve_triangular(matrix, b, upper=upper)
    return transposed(solvers.solve_triangular(transposed(matrix), transposed(b), upper=not upper))


@handles("triangular_solve")
def triangular_solve(
    call: TorchCall, b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> list[Tensor]:
    x = solve_triangular(call, transposed(a) if transpose else a, b, upper != transpose, True, unitriangular)
    return [x, views.expand(a, (*x.shape[:-2], *a.shape[-2:]))]


@handles("linalg_lu_factor_ex")
def lu_factor(call: TorchCall, a: Tensor, pivot: bool, check_errors: bool) -> list[Tensor]:
    if not pivot:
        raise UnsupportedError("without pivoting")
    factors, swaps = solvers.lu_factor(a)
    diagonal = compute(swaps.shape, lambda *i: factors[[*i, i[-1]]])
    return [factors, swaps, _info(diagonal, lambda v: scalar.eq(v, 0), _SINGULAR, is_checked=check_errors)]


@handles("lu_unpack")
def lu_unpack(call: TorchCall, factors: Tensor, swaps: Tensor, with_triangles: bool, with_order: bool) -> list[Tensor]:
    """What was not asked for is empty."""
    nothing = full([0], scalar.const(0, factors.dtype))
    order = solvers.lu_permutation(swaps, factors.shape[-2], factors.dtype) if with_order else nothing
    return [order, *(solvers.lu_triangles(factors) if with_triangles else (nothing, nothing))]


@handles("linalg_lu")
def lu(call: TorchCall, a: Tensor, pivot: bool) -> list[Tensor]:
    factors, swaps, _ = lu_factor(call, a, pivot, check_errors=False)
    return lu_unpack(call, factors, swaps, with_triangles=True, with_order=True)


@handles("linalg_lu_solve")
def lu_solve(call: TorchCall, factors: Tensor, swaps: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    if not left:
        return transposed(lu_solve(call, factors, swaps, transposed(b), left=True, adjoint=not adjoint))
    order, lower, upper = lu_unpack(call, factors, swaps, with_triangles=True, with_order=True)
    if adjoint:
        y = solvers.solve_triangular(transposed(upper), b, upper=False)
        return matmul(order, solvers.solve_triangular(transposed(lower), y, upper=True))
    y = solvers.solve_triangular(lower, matmul(transposed(order), b), upper=False)
    return solvers.solve_triangular(upper, y, upper=True)


@handles("linalg_cholesky_ex")
def cholesky_with_info(call: TorchCall, a: Tensor, upper: bool, check_errors: bool) -> list[Tensor]:
    lower = solvers.cholesky(transposed(a) if upper else a)
    diagonal = compute(lower.shape[:-1], lambda *i: lower[[*i, i[-1]]])
    info = _info(diagonal, lambda v: (v <= 0) | scalar.is_nan(v), _INDEFINITE, is_checked=check_errors)
    return [transposed(lower) if upper else lower, info]


@handles("linalg_cholesky", "cholesky")
def cholesky(call: TorchCall, a: Tensor, upper: bool) -> Tensor:
    return cholesky_with_info(call, a, upper, check_errors=True)[0]


@handles("cholesky_solve")
def cholesky_solve(call: TorchCall, b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return solvers.cholesky_solve(transposed(factor) if upper else factor, b)


@handles("cholesky_inverse")
def cholesky_inverse(call: TorchCall, factor: Tensor, upper: bool) -> Tensor:
    return cholesky_solve(call, solvers.identity_like(factor), factor, upper)


@handles("linalg_det")
def det(call: TorchCall, a: Tensor) -> Tensor:
    return determinant(a)


@handles("linalg_slogdet")
def sign_and_log_determinant(call: TorchCall, a: Tensor) -> list[Tensor]:
    return [reduce(PRODUCT, solvers.pivots(a), [-1], of=sign), solvers.log_absolute_determinant(a)]


@handles("logdet")
def log_determinant(call: TorchCall, a: Tensor) -> Tensor:
    return elementwise(lambda s, v: scalar.where(s < 0, math.nan, v), *sign_and_log_determinant(call, a))


HANDLERS.update(SOLVERS)
