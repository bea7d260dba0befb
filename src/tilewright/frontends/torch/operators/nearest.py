"""Nearest-neighbour resizing, which picks the very elements that eager mode does on a CPU.

PyTorch has two kernels for it, and they disagree. One serves channels-last data, small images and all gradients: it
works in float32, and in the mode "nearest" it ignores the scale of an axis whose size stays or doubles. The general
one always follows the scale, in the data's own precision. See `UpSample.h` and `cpu/UpSampleKernel.cpp` in ATen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch._prims_common import is_contiguous_for_memory_format_or_false

from tilewright.frontends.torch.call import TorchCall
from tilewright.ir import polynomial, scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import FLOAT32, FLOAT64, DType
from tilewright.ir.expr import FALSE, TRUE, Expr, Size, index
from tilewright.ir.graph import Tensor
from tilewright.operators.interpolation import clamped_index, require_elements

_SMALL_IMAGE = 128  # the most that the height and width of a small result add up to
_FEW_CHANNELS = 3  # with no more than these, channels-last data is treated like any other
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class ResizedAxis(NamedTuple):
    """A resize takes an axis from `length` elements to `size`. `scale` is the factor that was asked for, if one was."""

    length: Size
    size: Size
    scale: float | None


def resize_nearest(call: TorchCall, x: Tensor, axes: Sequence[ResizedAxis]) -> Tensor:
    """`axes` are those after the batch and the channels."""
    is_exact, is_general = "exact" in call.name, _takes_general_kernel(call, x, axes)
    precision = FLOAT64 if x.dtype is FLOAT64 else FLOAT32
    sources = [_source(axis, is_exact, is_general, precision) for axis in axes]

    def element(example: Expr, channel: Expr, *position: Expr) -> Expr:
        return x[[example, channel, *(source(i) for source, i in zip(sources, position, strict=True))]]

    return compute([*x.shape[:2], *(axis.size for axis in axes)], element)


def _takes_general_kernel(call: TorchCall, x: Tensor, axes: Sequence[ResizedAxis]) -> Expr:
    if call.name.endswith("_backward"):
        return FALSE
    if x.rank not in _CHANNELS_LAST:
        return TRUE
    is_channels_last = is_contiguous_for_memory_format_or_false(call.example(0), memory_format=_CHANNELS_LAST[x.rank])
    is_small = scalar.le(axes[0].size + axes[1].size, _SMALL_IMAGE) if len(axes) == 2 else FALSE
    return ~(is_small | (scalar.lt(_FEW_CHANNELS, x.shape[1]) & bool(is_channels_last)))


def _source(axis: ResizedAxis, is_exact: bool, is_general: Expr, precision: DType) -> Callable[[Expr], Expr]:
    """The position in the data that each position of the result reads."""
    require_elements([axis.length], axis.size)
    if factor := _repeats(axis, is_exact):
        return lambda i: i // factor

    def source(i: Expr) -> Expr:
        return scalar.where(is_general, _general(i, axis, is_exact, precision), _channels_last(i, axis, is_exact))

    return compute([axis.size], source).__getitem__


def _repeats(axis: ResizedAxis, is_exact: bool) -> int | None:
    """How many times each element is repeated, if that is all that either kernel does to the axis."""
    quotient = None if axis.length == 0 else polynomial.exact_quotient(index(axis.size), index(axis.length))
    if quotient is None or not quotient.is_const or quotient.value < 1 or axis.scale not in (None, quotient.value):
        return None
    factor = int(quotient.value)
    falls_short = float(np.float32(1 / factor)) < 1 / factor  # in float32, 41 times 1/41 is less than 1
    return None if falls_short and not is_exact else factor


def _step(axis: ResizedAxis, dtype: DType) -> Expr:
    """The distance in the data between neighbours in the result."""
    if axis.scale:
        return scalar.const(1 / axis.scale, dtype)
    return scalar.cast(axis.length, dtype) / scalar.cast(axis.size, dtype)


def _floor(point: Expr, axis: ResizedAxis) -> Expr:
    return clamped_index(scalar.floor(scalar.cast(point, FLOAT32)), axis.length)


def _channels_last(i: Expr, axis: ResizedAxis, is_exact: bool) -> Expr:
    if is_exact:
        return _floor((scalar.cast(i, FLOAT32) + 0.5) * _step(axis, FLOAT32), axis)
    scaled = _floor(scalar.cast(i, FLOAT32) * _step(axis, FLOAT32), axis)
    stays, doubles = scalar.eq(axis.size, axis.length), scalar.eq(axis.size, 2 * axis.length)
    return scalar.where(stays, i, scalar.where(doubles, i // 2, scaled))


def _general(i: Expr, axis: ResizedAxis, is_exact: bool, precision: DType) -> Expr:
    step = _step(axis, precision)
    if not is_exact:
        return _floor(scalar.cast(i, precision) * step, axis)
    # The point is one FMA, which doubles round alike, and half an element is then added back.
    point = scalar.cast((scalar.cast(i, FLOAT64) + 0.5) * scalar.cast(step, FLOAT64) - 0.5, precision)
    return _floor(point + 0.5, axis)
