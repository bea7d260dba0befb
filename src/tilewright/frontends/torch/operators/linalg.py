"""Matrix products and distances."""

from __future__ import annotations

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr, Value, index
from tilewright.ir.graph import Tensor
from tilewright.operators import experts, linalg, reduction, selection, views
from tilewright.operators.einsum import einsum
from tilewright.operators.elementwise import elementwise
from tilewright.operators.gathering import gather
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


@handles("addbmm")
def addbmm(call: TorchCall, addend: Tensor, a: Tensor, b: Tensor, beta: Value, alpha: Value) -> Tensor:
    """A sum of products is one product, whose inner axis takes in the batch."""
    return addmm(call, addend, views.flatten_at(views.move_axis(a, 0, 1), 1), views.flatten_at(b, 2), beta, alpha)


@handles("linear")
def linear(call: TorchCall, x: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    return linalg.gemm(x, views.move_axis(weights, 0, -1), bias)


@handles("bilinear")
def bilinear(call: TorchCall, a: Tensor, b: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    y = einsum("...i,oij,...j->...o", [a, weights, b])
    return y if bias is None else elementwise(scalar.add, y, bias)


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
    return _distances(views.unsqueeze(a, [-2]), views.unsqueeze(b, [-3]), p)


@handles("_pdist_forward")
def pdist(call: TorchCall, x: Tensor, p: float) -> Tensor:
    """Between each row and every later one."""
    rows = x.shape[0]
    pairs = selection.nonzero(compute((rows, rows), scalar.lt))
    first, second = (gather(x, views.slice_at(pairs, 0, side), 0) for side in range(2))
    return _distances(first, second, p)


def _distances(a: Tensor, b: Tensor, p: float) -> Tensor:
    return reduction.p_norm(elementwise(scalar.sub, a, b), p, [-1])
