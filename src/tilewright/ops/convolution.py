"""Convolutions, over any number of spatial axes. Data is [batch, channels, ...]; the layout pass picks its own order."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, require, total
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ops.elementwise import cast
from tilewright.ops.sizes import require_rank, same_size
from tilewright.ops.windows import Window, padded, tapped, taps


def conv(x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """Weights are [filters, channels / groups, ...]."""
    require_rank(x, "the data", len(windows) + 2, len(windows) + 2)
    require_rank(weights, "the weights", x.rank, x.rank)
    if groups < 1:
        raise ModelError(f"the number of groups must be positive, but is {groups}")
    filters, depth = weights.shape[:2]
    same_size(x.shape[1], depth * groups, "the channels of the data and of the weights")
    require(scalar.eq(filters % groups, 0), "{} filters do not divide into {} groups", filters, groups)
    for window, size in zip(windows, weights.shape[2:], strict=True):
        same_size(window.size, size, "the window and the weights")
    data, kernel = padded(cast(x, x.dtype.working), windows, 0), cast(weights, weights.dtype.working)
    c, tap = reduce_axis(depth), taps(windows)

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        channel = c if groups == 1 else f // (filters // groups) * depth + c
        return total(data[[n, channel, *tapped(windows, position, tap)]] * kernel[[f, c, *tap]], [*tap, c])

    y = compute((x.shape[0], filters, *map(Window.positions, windows, x.shape[2:])), element)
    return cast(add_channel_bias(y, bias), x.dtype)


def add_channel_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require_rank(bias, "the bias", 1, 1)
    same_size(bias.shape[0], y.shape[1], "the bias and the number of filters")
    return compute(y.shape, lambda *i: y[i] + scalar.cast(bias[i[1]], y.dtype))
