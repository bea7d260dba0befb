"""Convolutions, pools and resizing."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from tilewright.api.ops.arguments import Ints, Pair, choice_of, per_axis, windows_of
from tilewright.api.symbolic.tensors import Operand, SymbolicTensor, apply
from tilewright.api.symbolic.values import Size, listed, size_of
from tilewright.errors import ModelError
from tilewright.ir import builder, graph, scalar
from tilewright.operators import (
    convolution,
    interpolation,
    pooling,
    transposed_convolution,
)
from tilewright.operators import resize as resizing
from tilewright.operators.sizes import require_rank
from tilewright.operators.windows import Window

_FILTERS: dict[str | None, interpolation.Filter | None] = {
    "nearest": None,
    "linear": interpolation.LINEAR,
    "cubic": interpolation.cubic(),
}


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
) -> SymbolicTensor:
    """Returns a convolution over any number of spatial axes. The arguments are as for `conv2d`."""

    def build(data: graph.Tensor, filters: graph.Tensor, shift: graph.Tensor | None) -> graph.Tensor:
        require_rank(filters, "the weights", 3)
        windows = windows_of(filters.shape[2:], stride, padding, dilation)
        return convolution.conv(data, filters, shift, windows, operator.index(groups))

    return apply("conv", build, x, weight, optional=(bias,))


def conv_transpose(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: int = 1,
    dilation: Ints = 1,
) -> SymbolicTensor:
    """Returns a transposed convolution over any number of spatial axes, as PyTorch's `conv_transpose2d` does for two.

    Args:
        x: A tensor of [batch, channels, ...].
        weight: A tensor of [channels, filters / groups, ...].
        bias: A value to add for each filter.
        stride: The step between the windows in the result.
        padding: How much to cut from each side of the result.
        output_padding: How much to add back at its end.
        groups: The number of groups to divide the channels and the filters into.
        dilation: The step between the elements of a window.

    Example:
        >>> ops.conv_transpose(te.placeholder((1, 8, 16)), te.placeholder((8, 4, 4)), stride=2, padding=1).shape
        (1, 4, 32)
    """

    def build(data: graph.Tensor, filters: graph.Tensor, shift: graph.Tensor | None) -> graph.Tensor:
        require_rank(filters, "the weights", 3)
        windows = windows_of(filters.shape[2:], stride, padding, dilation)
        extras = per_axis(output_padding, len(windows), "output_padding")
        windows = [replace(window, after=window.after - n) for window, n in zip(windows, extras, strict=True)]
        return transposed_convolution.conv_transpose(data, filters, shift, windows, operator.index(groups))

    return apply("conv_transpose", build, x, weight, optional=(bias,))


def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> SymbolicTensor:
    """Returns a two-dimensional convolution, as PyTorch's `conv2d` does.

    Args:
        x: A tensor of [batch, channels, rows, columns].
        weight: A tensor of [filters, channels / groups, rows, columns].
        bias: A value to add for each filter.
        stride: The step between windows. Like the next two, it is one number, or a pair for rows and columns.
        padding: The number of zeros to add on each side.
        dilation: The step between the elements of a window.
        groups: The number of groups to divide the channels and the filters into.

    Example:
        >>> ops.conv2d(te.placeholder((1, 3, 32, 32)), te.placeholder((8, 3, 3, 3)), stride=2, padding=1).shape
        (1, 8, 16, 16)
    """

    def build(data: graph.Tensor, filters: graph.Tensor, shift: graph.Tensor | None) -> graph.Tensor:
        require_rank(filters, "the weights", 4, 4)
        windows = windows_of(filters.shape[2:], stride, padding, dilation)
        return convolution.conv(data, filters, shift, windows, operator.index(groups))

    return apply("conv2d", build, x, weight, optional=(bias,))


def max_pool2d(x: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """Returns the greatest element of each window.

    Args:
        x: A tensor of [batch, channels, rows, columns].
        kernel_size: The size of a window. Like the next two, it is one number, or a pair for rows and columns.
        stride: The step between windows. The default is `kernel_size`.
        padding: How far the windows may reach beyond each side.

    Example:
        >>> ops.max_pool2d(te.placeholder((1, 8, 32, 32)), 2).shape
        (1, 8, 16, 16)
    """
    return apply("max_pool2d", lambda t: pooling.max_pool(t, _pool_windows(kernel_size, stride, padding)), x)


def avg_pool2d(x: Operand, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> SymbolicTensor:
    """Returns the mean of each window. The arguments are those of `max_pool2d`, and padding counts as zeros."""

    def build(t: graph.Tensor) -> graph.Tensor:
        return pooling.average_pool(t, _pool_windows(kernel_size, stride, padding), count_padding=True)

    return apply("avg_pool2d", build, x, floats=True)


def resize(
    x: Operand,
    size: Sequence[Size],
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    *,
    align_corners: bool = False,
) -> SymbolicTensor:
    """Resizes the last axes of a tensor, as PyTorch's `interpolate` does.

    Args:
        x: A tensor.
        size: The new size of each of its last axes.
        mode: How to find a value between the old ones. The last two take floats.
        align_corners: For those two, whether the first and last elements keep their places, not the outer edges.

    Example:
        >>> ops.resize(te.placeholder((1, 3, 32, 32)), (48, 64), "linear").shape
        (1, 3, 48, 64)
    """

    def build(t: graph.Tensor) -> graph.Tensor:
        kernel = choice_of(mode, _FILTERS, "the mode")
        sizes = builder.checked_shape(list(map(size_of, listed(size))))
        require_rank(t, "the data", len(sizes))
        stretches = {n: resizing.Stretch.to_size(t.shape[n], new) for n, new in enumerate(sizes, t.rank - len(sizes))}
        if kernel is not None:
            transform = resizing.align_corners if align_corners else resizing.half_pixel
            return resizing.resize_filtered(t, stretches, transform, kernel)
        if align_corners:
            raise ModelError('align_corners is for the modes "linear" and "cubic"')
        return resizing.resize_nearest(t, stretches, resizing.asymmetric, lambda point, _: scalar.floor(point))

    return apply("resize", build, x, uses=listed(size), floats=mode != "nearest")


def _pool_windows(size: Pair, stride: Pair | None, margin: Pair) -> list[Window]:
    return windows_of(per_axis(size, 2, "kernel_size"), size if stride is None else stride, margin, dilation=1)
