"""Matrix products and distances."""

from __future__ import annotations

import math

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.ir import scalar
from tilewright.ir.expr import Expr, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators import linalg, reduction, views
from tilewright.operators.elementwise import elementwise


@handles("mm", "bmm", "matmul", "mv", "dot")
def matmul(call: TorchCall, a: Tensor, b: Tensor) -> Tensor:
    return linalg.matmul(a, b)


@handles("addmm", "baddbmm", "addmv")
def addmm(call: TorchCall, addend: Tensor, a: Tensor, b: Tensor, beta: Value, alpha: Value) -> Tensor:
    if isinstance(alpha, Expr) or isinstance(beta, Expr):
        raise UnsupportedError("with a symbolic alpha or beta")
    factors = (alpha, beta) if a.dtype.is_float else (int(alpha), int(beta))
    return linalg.gemm(a, b, addend, *factors)


@handles("linear")
def linear(call: TorchCall, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return linalg.gemm(x, views.move_axis(weights, 0, -1), bias)


@handles("_cdist_forward")
def cdist(call: TorchCall, a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    gaps = elementwise(lambda u, v: scalar.absolute(u - v), views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3]))
    if p == math.inf:
        return reduction.reduce(MAXIMUM, gaps, [-1])
    if p == 0:
        return reduction.reduce(SUM, gaps, [-1], of=lambda v: scalar.cast(scalar.ne(v, 0), v.dtype))
    sums = reduction.reduce(SUM, gaps, [-1], of=lambda v: scalar.power(v, p))
    return elementwise(scalar.sqrt if p == 2 else lambda v: scalar.power(v, 1 / p), sums)
