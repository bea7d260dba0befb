"""Reductions and running sums."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.torch.call import TorchCall, axes_in, handles, number
from tilewright.frontends.torch.conversion import converted
from tilewright.ir import scalar
from tilewright.ir.dtypes import BOOL, INT64
from tilewright.ir.expr import Value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import cumulative, reduction, views
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise

Dims = int | Sequence[int] | None

_REDUCERS = {
    "sum": SUM, "cumsum": SUM, "prod": PRODUCT, "cumprod": PRODUCT,
    "amax": MAXIMUM, "max": MAXIMUM, "argmax": MAXIMUM, "any": MAXIMUM, "_is_any_true": MAXIMUM,
    "amin": MINIMUM, "min": MINIMUM, "argmin": MINIMUM, "all": MINIMUM, "_is_all_true": MINIMUM,
}  # fmt: skip


def _widened(call: TorchCall, x: Tensor) -> Tensor:
    return cast(converted(x, call.dtype), call.dtype.working)


@handles("sum", "sum.dim_IntList", "prod", "prod.dim_int", "amax", "amin", "max", "min")
def reduce(call: TorchCall, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return reduction.reduce(_REDUCERS[call.name], _widened(call, x), axes_in(x, dims), keep)


@handles("any", "any.dim", "any.dims", "all", "all.dim", "all.dims", "_is_any_true", "_is_all_true")
def truth(call: TorchCall, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return reduction.reduce(_REDUCERS[call.name], cast(x, BOOL), [] if dims == [] else axes_in(x, dims), keep)


@handles("mean", "mean.dim")
def mean(call: TorchCall, x: Tensor, dims: Dims = None, keep: bool = False) -> Tensor:
    return reduction.mean(_widened(call, x), axes_in(x, dims), keep)


@handles("logsumexp")
def logsumexp(call: TorchCall, x: Tensor, dims: Dims, keep: bool) -> Tensor:
    return reduction.log_sum_exp(_widened(call, x), axes_in(x, dims), keep)


@handles("var_mean.correction")
def var_mean(call: TorchCall, x: Tensor, dims: Dims, correction: Value | None, keepdim: bool) -> list[Tensor]:
    axes, wide = axes_in(x, dims), _widened(call, x)
    center = reduction.mean(wide, axes, keep=True)
    squares = reduction.sum_of_squares(elementwise(scalar.sub, wide, center), axes, keepdim)
    count = number(scalar.product(x.shape[axis] for axis in axes), wide.dtype)
    freedom = scalar.maximum(count - number(1 if correction is None else correction, wide.dtype), 0)
    return [elementwise(lambda v: v / freedom, squares), views.reshape(center, squares.shape)]


@handles("var.correction")
def var(call: TorchCall, x: Tensor, dims: Dims, correction: Value | None, keepdim: bool) -> Tensor:
    return var_mean(call, x, dims, correction, keepdim)[0]


@handles("std_mean.correction")
def std_mean(call: TorchCall, x: Tensor, dims: Dims, correction: Value | None, keepdim: bool) -> list[Tensor]:
    variance, center = var_mean(call, x, dims, correction, keepdim)
    return [elementwise(reduction.norm_from_sum, variance), center]


@handles("std.correction")
def std(call: TorchCall, x: Tensor, dims: Dims, correction: Value | None, keepdim: bool) -> Tensor:
    return std_mean(call, x, dims, correction, keepdim)[0]


@handles("linalg_vector_norm")
def vector_norm(call: TorchCall, x: Tensor, order: float, dims: Dims, keep: bool) -> Tensor:
    return reduction.p_norm(_widened(call, x), order, axes_in(x, dims), keep)


@handles("argmax", "argmin")
def arg_extremum(call: TorchCall, x: Tensor, dim: int | None, keep: bool) -> Tensor:
    if not x.rank:
        return full((), number(0, INT64))
    if dim is None:
        found = reduction.arg_extremum(_REDUCERS[call.name], views.reshape(x, [x.size]), 0)
        return views.reshape(found, [1] * x.rank * keep)
    return reduction.arg_extremum(_REDUCERS[call.name], x, dim, keep)


@handles("max.dim", "min.dim")
def extremum(call: TorchCall, x: Tensor, dim: int, keep: bool) -> list[Tensor]:
    return [reduce(call, x, dim, keep), arg_extremum(call, x, dim, keep)]


@handles("cumsum", "cumprod")
def running(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return cumulative.cumulative(_REDUCERS[call.name], converted(x, call.dtype), dim) if x.rank else x


@handles("logcumsumexp")
def logcumsumexp(call: TorchCall, x: Tensor, dim: int) -> Tensor:
    return cumulative.log_cumulative_sum_exp(x, dim) if x.rank else x
