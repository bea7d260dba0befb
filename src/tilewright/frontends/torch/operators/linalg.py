"""Matrix products and distances."""

from __future__ import annotations

import math

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Value, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators import experts, linalg, reduction, views
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import require_shape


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


@handles("_grouped_mm", "transformers::grouped_mm_fallback")
def grouped_matmul(
    call: TorchCall, x: Tensor, weights: Tensor, ends: Tensor | None, bias: Tensor | None = None, dtype: object = None
) -> Tensor:
    """Each matrix of `weights` takes the rows up to its end. Any rows after the last give zeros."""
    if ends is None or x.rank != 2 or weights.rank != 3 or bias is not None or dtype is not None:
        raise UnsupportedError("other than of a matrix by a stack of them, with offsets and with no bias or other type")
    groups = weights.shape[0]
    require_shape(ends, [groups], "the offsets")
    group = reduce_axis(groups)
    passed = compute(x.shape[:1], lambda m: total(scalar.cast(scalar.cast(ends[group], INDEX) <= m, INT64), [group]))
    last = scalar.cast(index(groups) - 1, INT64)
    y = experts.grouped_matmul(x, weights, compute((x.shape[0], 1), lambda m, _: scalar.minimum(passed[m], last)))
    return compute((y.shape[0], y.shape[2]), lambda m, n: scalar.where(passed[m] <= last, y[m, 0, n], 0))


@handles("_cdist_forward")
def cdist(call: TorchCall, a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    gaps = elementwise(lambda u, v: scalar.absolute(u - v), views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3]))
    if p == math.inf:
        return reduction.reduce(MAXIMUM, gaps, [-1])
    if p == 0:
        return reduction.reduce(SUM, gaps, [-1], of=lambda v: scalar.cast(scalar.ne(v, 0), v.dtype))
    sums = reduction.reduce(SUM, gaps, [-1], of=lambda v: scalar.power(v, p))
    return elementwise(scalar.sqrt if p == 2 else lambda v: scalar.power(v, 1 / p), sums)
