"""Convolutions over any number of axes. Data is [batch, channels, ...]; the layout pass picks its own order."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, require, scatter, total
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.windows import Window, padded, tapped, taps


def conv(x: Tensor, weights: Tensor, bias: Tensor | None, windows: Sequence[Window], groups: int = 1) -> Tensor:
    """Weights are [filters, channels / groups, ...]."""
    check_weights(x, weights, windows, groups)
    filters, group_channels = weights.shape[:2]
    same_size(x.shape[1], group_channels * groups, "the channels of the data and of the weights")
    require(scalar.eq(filters % groups, 0), "{} filters do not divide into {} groups", filters, groups)
    data, kernel = padded(cast(x, x.dtype.working), windows, 0), cast(weights, weights.dtype.working)
    c, tap = reduce_axis(group_channels), taps(windows)

    def element(n: Expr, f: Expr, *position: Expr) -> Expr:
        channel = c if groups == 1 else f // (filters // groups) * group_channels + c
        return total(data[[n, channel, *tapped(windows, position, tap)]] * kernel[[f, c, *tap]], [*tap, c])

    y = compute((x.shape[0], filters, *map(Window.positions, windows, x.shape[2:])), element)
    return cast(add_channel_bias(y, bias), x.dtype)


def check_weights(x: Tensor, weights: Tensor, windows: Sequence[Window], groups: int) -> None:
    require_rank(x, "the data", len(windows) + 2, len(windows) + 2)
    require_rank(weights, "the weights", x.rank, x.rank)
    if groups < 1:
        raise ModelError(f"the number of groups must be positive, but is {groups}")
    for window, size in zip(windows, weights.shape[2:], strict=True):
        same_size(window.size, size, "the window and the weights")


def add_channel_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    require_rank(bias, "the bias", 1, 1)
    same_size(bias.shape[0], y.shape[1], "the bias and the number of filters")
    return compute(y.shape, lambda *i: y[i] + scalar.cast(bias[i[1]], y.dtype))


def col2im(columns: Tensor, lengths: Sequence[Size], windows: Sequence[Window]) -> Tensor:
    """Adds blocks, given as [batch, channel * tap, position], into an image at the positions of the windows."""
    require_rank(columns, "the columns", 3, 3)
    block, positions = [window.size for window in windows], list(map(Window.positions, windows, lengths))
    (batch, rows, count), area = columns.shape, scalar.product(block)
    require(scalar.lt(0, area), "a block cannot be empty")
    require(scalar.eq(rows % area, 0), "columns of {} do not divide into blocks of {}", rows, area)
    same_size(count, scalar.product(positions), "the numbers of columns and of blocks in the image")

    def update(n: Expr, c: Expr, *i: Expr) -> tuple[list[Expr], Expr, Expr]:
        tap, position = i[: len(block)], i[len(block) :]
        at = [j - window.before for j, window in zip(tapped(windows, position, tap), windows, strict=True)]
        value = columns[n, c * area + flatten(tap, block), flatten(position, positions)]
        return [n, c, *at], value, scalar.all_of(map(scalar.within, at, lengths))

    image = compute((batch, rows // area, *lengths), lambda *_: scalar.const(0, columns.dtype))
    return scatter(image, (*image.shape[:2], *block, *positions), update, MAXIMUM if columns.dtype is BOOL else SUM)
