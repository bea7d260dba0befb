"""Matrix products, Einstein summation and determinants."""

from __future__ import annotations

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir.graph import Tensor
from tilewright.operators import experts, linalg
from tilewright.operators.determinant import determinant
from tilewright.operators.einsum import einsum
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import swap_axes


@handles("MatMul")
def matmul(call: OnnxCall) -> Tensor:
    return linalg.matmul(call[0], call[1])


@handles("Gemm")
def gemm(call: OnnxCall) -> Tensor:
    def factor(x: Tensor, flag: str) -> Tensor:
        return swap_axes(x, -2, -1) if call.attribute(flag, 0) and x.rank > 1 else x

    require_rank(call[1], "the second factor", 2, 2)
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 1.0)
    return linalg.gemm(factor(call[0], "transA"), factor(call[1], "transB"), call.optional(2), alpha, beta)


@handles("GroupedMatMul")
def grouped_matmul(call: OnnxCall) -> Tensor:
    require_rank(call[1], "the weights", 3, 3)
    weights = swap_axes(call[1], 1, 2) if call.attribute("transB", 0) else call[1]
    return experts.grouped_matmul(call[0], weights, call[2], call.optional(3))


@handles("Einsum")
def einstein_sum(call: OnnxCall) -> Tensor:
    return einsum(call.attribute("equation"), call.tensors)


@handles("Det")
def det(call: OnnxCall) -> Tensor:
    return determinant(call[0])
