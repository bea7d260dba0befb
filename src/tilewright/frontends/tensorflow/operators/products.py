"""Matrix products and determinants."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir.builder import compute
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.determinant import determinant
from tilewright.operators.einsum import einsum
from tilewright.operators.elementwise import cast
from tilewright.operators.linalg import matmul
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import swap_axes


@handles("MatMul")
def matrix_product(call: TfCall) -> Tensor:
    call.ignore("grad_a", "grad_b")  # which only say that a factor is a gradient
    require_rank(call[0], "the first factor", 2, 2)
    require_rank(call[1], "the second factor", 2, 2)
    return matmul(_factor(call, 0, "transpose_a"), _factor(call, 1, "transpose_b"))


@handles("BatchMatMul", "BatchMatMulV2", "BatchMatMulV3")
def batched_product(call: TfCall) -> Tensor:
    call.ignore("grad_x", "grad_y")
    dtype = call.dtype("Tout") if call.operator == "BatchMatMulV3" else call[0].dtype
    return matmul(cast(_factor(call, 0, "adj_x"), dtype), cast(_factor(call, 1, "adj_y"), dtype))


def _factor(call: TfCall, position: int, transposed: str) -> Tensor:
    require_rank(call[position], "a factor", 2)
    return swap_axes(call[position], -2, -1) if call.attribute(transposed) else call[position]


@handles("Einsum")
def einstein_sum(call: TfCall) -> Tensor:
    return einsum(call.attribute("equation"), call.tensors)


@handles("MatrixDeterminant")
def matrix_determinant(call: TfCall) -> Tensor:
    return determinant(call[0])


@handles("Cross")
def cross_product(call: TfCall) -> Tensor:
    a, b = call.tensors
    for x in (a, b):
        require_shape(x, (*a.shape[:-1], 3), "a factor")

    def element(*i: Expr) -> Expr:
        following, last = ([*i[:-1], (i[-1] + step) % 3] for step in (1, 2))
        return a[following] * b[last] - a[last] * b[following]

    return compute(a.shape, element)
