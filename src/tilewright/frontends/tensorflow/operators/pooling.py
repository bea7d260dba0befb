"""Pools, and the other operators that slide a window without multiplying."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.geometry import (
    channel_axis,
    padded_windows,
    spatial,
    spatial_setting,
    windows_of,
)
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten, unflatten
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators import pooling
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import move_axis, squeeze, unsqueeze
from tilewright.operators.windows import Window, padded, tapped, taps


@handles("MaxPool", "MaxPool3D", "AvgPool", "AvgPool3D")
def pool(call: TfCall) -> Tensor:
    return _pooled(call, call.attribute("ksize"), call.attribute("strides"))


@handles("MaxPoolV2")
def pool_by_inputs(call: TfCall) -> Tensor:
    return _pooled(call, call.integers(1), call.integers(2))


def _pooled(call: TfCall, sizes: Sequence[int], strides: Sequence[int]) -> Tensor:
    x, channels = call[0], channel_axis(call)
    function = pooling.max_pool if call.operator.startswith("Max") else pooling.average_pool
    windows = [Window(size, stride) for size, stride in zip(sizes, strides, strict=True)]
    require_rank(x, "the data", len(windows), len(windows))
    if windows[0] == windows[channels] == Window(1):
        windows = padded_windows(call, spatial(windows, channels), spatial(x.shape, channels))
        return move_axis(function(move_axis(x, channels, 1), windows), 1, channels)
    call.choice("padding", ("VALID", "SAME"))  # the window slides along the channels or the batch as well
    return squeeze(function(unsqueeze(x, [0, 1]), padded_windows(call, windows, x.shape)), [0, 1])


@handles("MaxPoolWithArgmax")
def max_pool_with_positions(call: TfCall) -> list[Tensor]:
    require_rank(call[0], "the data", 4, 4)
    x = move_axis(call[0], -1, 1)
    windows = windows_of(call, x.shape[2:], spatial_setting(call, "ksize", x.rank))
    peaks = pooling.max_pool(x, windows)
    counts_batch, dtype = call.attribute("include_batch_in_index"), call.dtype("Targmax")

    def channels_last(offset: Expr) -> Expr:
        n, c, i, j = unflatten(scalar.cast(offset, INDEX), x.shape)
        return scalar.cast(flatten([n if counts_batch else 0, i, j, c], call[0].shape), dtype)

    offsets = elementwise(channels_last, pooling.max_pool_indices(x, peaks, windows))
    return [move_axis(peaks, 1, -1), move_axis(offsets, 1, -1)]


@handles("Dilation2D")
def morphological_dilation(call: TfCall) -> Tensor:
    require_rank(call[0], "the data", 4, 4)
    x, heights = move_axis(call[0], -1, 1), call[1]
    require_shape(heights, (*heights.shape[:2], x.shape[1]), "the filter")
    windows = windows_of(call, x.shape[2:], heights.shape[:2], dilations="rates")
    tap, lowest = taps(windows), MAXIMUM.identity(x.dtype)

    def element(n: Expr, i: Expr, j: Expr, c: Expr) -> Expr:
        at = [k - window.before for k, window in zip(tapped(windows, (i, j), tap), windows, strict=True)]
        is_inside = scalar.all_of(map(scalar.within, at, x.shape[2:]))
        return reduce(MAXIMUM, scalar.where(is_inside, x[[n, c, *at]] + heights[[*tap, c]], lowest), tap)

    return compute((x.shape[0], *map(Window.positions, windows, x.shape[2:]), x.shape[1]), element)


@handles("ExtractImagePatches", "ExtractVolumePatches")
def patches(call: TfCall) -> Tensor:
    """The last axis of the result runs over the window, and within that over the channels."""
    x = move_axis(call[0], -1, 1)
    sizes = spatial_setting(call, "ksizes", x.rank)
    windows = windows_of(call, x.shape[2:], sizes, dilations="rates")
    data, patch = padded(x, windows, 0), (*sizes, x.shape[1])

    def element(n: Expr, *i: Expr) -> Expr:
        *tap, c = unflatten(i[-1], patch)
        return data[[n, c, *tapped(windows, i[:-1], tap)]]

    return compute((x.shape[0], *map(Window.positions, windows, x.shape[2:]), scalar.product(patch)), element)
