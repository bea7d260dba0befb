"""Pools. Quantised ones work on the integers, since their result has the scale of their data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.operators.convolution import channels_first, channels_last
from tilewright.frontends.tflite.operators.options import fused_bounds, windows_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import pooling
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import require_rank
from tilewright.operators.windows import Window


def _average(x: Tensor, windows: Sequence[Window]) -> Tensor:
    if x.dtype.is_float:
        return pooling.average_pool(x, windows)
    if any(window.before != 0 or window.after != 0 for window in windows):
        counts = pooling.sum_pool(full((1, 1, *x.shape[2:]), scalar.const(1, INT32)), windows)
    else:
        counts = full((), scalar.cast(scalar.product(window.size for window in windows), INT32))

    def rounded(total: Expr, count: Expr) -> Expr:
        return scalar.cast(scalar.where(total > 0, total + (count >> 1), total - (count >> 1)) / count, x.dtype)

    return elementwise(rounded, pooling.sum_pool(cast(x, INT32), windows), counts)


def _root_mean_square(x: Tensor, windows: Sequence[Window]) -> Tensor:
    return elementwise(scalar.sqrt, pooling.average_pool(elementwise(lambda v: v * v, x), windows))


_POOLS: dict[str, Callable[[Tensor, Sequence[Window]], Tensor]] = {
    "AVERAGE_POOL_2D": _average,
    "L2_POOL_2D": _root_mean_square,
    "MAX_POOL_2D": pooling.max_pool,
}


@handles(*_POOLS)
def pool(call: TfliteCall) -> Tensor:
    x, bounds = call[0], fused_bounds(call)
    require_rank(x, "the data", 4, 4)
    windows = windows_of(call, x.shape[1:3], [call.option("filter_height", 0), call.option("filter_width", 0)])
    pooled = channels_last(_POOLS[call.kind](channels_first(x), windows))
    if call.result.is_quantized:
        return elementwise(lambda v: scalar.clamp(v, *bounds.as_integers(call.result)), pooled)
    return elementwise(bounds.clamp, pooled)
