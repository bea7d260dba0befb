"""Convolutions and pools."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles, number, shape_of
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import convolution, pooling, views
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.creation import full
from tilewright.operators.elementwise import elementwise
from tilewright.operators.scattering import scatter_elements
from tilewright.operators.transposed_convolution import conv_transpose
from tilewright.operators.windows import Window

Ints = int | Sequence[int]


def _per_axis(values: Ints, rank: int) -> list[int]:
    listed = list(values) if isinstance(values, Sequence) else [values]
    if not all(isinstance(value, int) for value in listed):
        raise UnsupportedError("with a window of symbolic size, stride or padding")
    return listed * rank if len(listed) == 1 else listed


def _windows(sizes: Sequence[Size], stride: Ints, padding: Ints, dilation: Ints) -> list[Window]:
    strides, margins, dilations = (_per_axis(values, len(sizes)) for values in (stride, padding, dilation))
    return list(map(Window, sizes, strides, dilations, margins, margins))


def spatial_rank(call: TorchCall) -> int:
    return next(int(character) for character in call.name if character.isdigit())


def _batched(x: Tensor, rank: int, operator: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch also takes one example without the axis of the batch."""
    return operator(x) if x.rank == rank + 2 else views.squeeze(operator(views.unsqueeze(x, [0])), [0])


@handles("convolution")
def convolve(
    call: TorchCall,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Tensor:
    windows = _windows(weights.shape[2:], stride, padding, dilation)
    if not transposed:
        return convolution.conv(x, weights, bias, windows, groups)
    extras = _per_axis(output_padding, len(windows))
    windows = [replace(window, after=window.after - extra) for window, extra in zip(windows, extras, strict=True)]
    return conv_transpose(x, weights, bias, windows, groups)


@handles("max_pool2d_with_indices", "max_pool3d_with_indices")
def max_pool(
    call: TorchCall, x: Tensor, size: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[Tensor]:
    """The indices count within one channel of one example."""
    rank = spatial_rank(call)
    windows = _windows(_per_axis(size, rank), stride or size, padding, dilation)
    data = views.unsqueeze(x, [0]) if x.rank == rank + 1 else x
    peaks, area = pooling.max_pool(data, windows, ceil_mode), scalar.cast(scalar.product(x.shape[-rank:]), INT64)
    indices = elementwise(lambda offset: scalar.rem(offset, area), pooling.max_pool_indices(data, peaks, windows))
    return [views.reshape(y, y.shape[-x.rank :]) for y in (peaks, indices)]


@handles("avg_pool2d", "avg_pool3d")
def average_pool(
    call: TorchCall,
    x: Tensor,
    size: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Tensor:
    rank = spatial_rank(call)
    windows = _windows(_per_axis(size, rank), stride or size, padding, 1)
    if divisor is None:
        return _batched(x, rank, lambda data: pooling.average_pool(data, windows, ceil_mode, count_padding))
    return elementwise(
        lambda v: v / divisor, _batched(x, rank, lambda data: pooling.sum_pool(data, windows, ceil_mode))
    )


@handles("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_pool(call: TorchCall, x: Tensor, lengths: Sequence[Size]) -> Tensor:
    return _batched(x, spatial_rank(call), lambda data: pooling.adaptive_average_pool(data, shape_of(lengths)))


@handles("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: TorchCall, x: Tensor, counts: Sequence[Size]) -> list[Tensor]:
    data = views.unsqueeze(x, [0]) if x.rank == len(counts) + 1 else x
    return [views.reshape(y, y.shape[-x.rank :]) for y in pooling.adaptive_max_pool(data, shape_of(counts))]


@handles("max_unpool2d", "max_unpool3d")
def max_unpool(call: TorchCall, x: Tensor, indices: Tensor, lengths: Sequence[Size], *window: Ints) -> Tensor:
    """Windows that overlap may repeat an index. Eager mode gives each repeat a gradient, which an overwrite would not.

    So the values are written without a gradient, and then zeros that carry one are added.
    """
    sizes = shape_of(lengths)
    planes, offsets = (views.flatten_at(y, -len(sizes)) for y in (x, indices))
    values = views.stop_gradient(planes)
    zeros = elementwise(lambda v, same: scalar.where(is_finite(v), v - same, 0), planes, values)
    blank = full((planes.shape[0], as_size(scalar.product(sizes))), number(0, x.dtype))
    y = scatter_elements(scatter_elements(blank, offsets, values, 1, None), offsets, zeros, 1, SUM)
    return views.reshape(y, (*x.shape[: -len(sizes)], *sizes))


@handles("col2im")
def col2im(
    call: TorchCall, columns: Tensor, lengths: Sequence[Size], size: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    windows = _windows(_per_axis(size, 2), stride, padding, dilation)
    return _batched(columns, 1, lambda data: convolution.col2im(data, shape_of(lengths), windows))
