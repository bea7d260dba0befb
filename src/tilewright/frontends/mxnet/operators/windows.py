"""Convolutions and pools."""

from __future__ import annotations

from dataclasses import replace

import ml_dtypes

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.expr import TRUE, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators import pooling, reduction
from tilewright.operators.arithmetic import cube_root
from tilewright.operators.convolution import conv
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.transposed_convolution import conv_transpose
from tilewright.operators.views import move_axis
from tilewright.operators.windows import Window, padded

_LAYOUTS = ("NCW", "NCHW", "NCDHW", "NWC", "NHWC", "NDHWC")
_REDUCERS = {"max": MAXIMUM, "avg": SUM, "sum": SUM, "lp": SUM}


@handles("Convolution", "Convolution_v1")
def convolution(call: MxnetCall) -> Tensor:
    channels = _channel_axis(call)
    x, weights = move_axis(call[0], channels, 1), move_axis(call[1], channels, 1)
    same_size(weights.shape[0], call.integer("num_filter"), "the filters of the weights and num_filter")
    y = conv(x, weights, None if call.flag("no_bias") else call[2], _windows(call), call.integer("num_group", 1))
    return move_axis(y, 1, channels)


@handles("Deconvolution")
def deconvolution(call: MxnetCall) -> Tensor:
    channels, windows = _channel_axis(call), _windows(call)
    x, weights = move_axis(call[0], channels, 1), move_axis(call[1], channels, 1)
    extras, target = _per_axis(call, "adj", len(windows), 0), _per_axis(call, "target_shape", len(windows), 0)
    if any(target):
        windows = list(map(_cut_to, windows, x.shape[2:], target))
    else:
        windows = [replace(window, after=window.after - extra) for window, extra in zip(windows, extras, strict=True)]
    y = conv_transpose(
        x, weights, None if call.flag("no_bias", True) else call[2], windows, call.integer("num_group", 1)
    )
    same_size(y.shape[1], call.integer("num_filter"), "the filters of the weights and num_filter")
    return move_axis(y, 1, channels)


@handles("Pooling", "Pooling_v1")
def pool(call: MxnetCall) -> Tensor:
    channels, kind = _channel_axis(call), call.choice("pool_type", _REDUCERS, "max")
    require_rank(call[0], "the data", 3, 5)
    x = cast(move_axis(call[0], channels, 1), call[0].dtype.working)
    call.ignore("p_value")
    if kind != "lp":
        return cast(move_axis(_pooled(call, x, kind), 1, channels), call[0].dtype)
    p = int(call.choice("p_value", ("1", "2", "3")))  # MXNet takes powers of the values, not of their magnitudes
    sums = _pooled(call, elementwise(lambda v: scalar.power(v, p), x), "sum")
    y = sums if p == 1 else elementwise(scalar.sqrt if p == 2 else cube_root, sums)
    return cast(move_axis(y, 1, channels), call[0].dtype)


@handles("_contrib_AdaptiveAvgPooling2D")
def adaptive_pool(call: MxnetCall) -> Tensor:
    require_rank(call[0], "the data", 4, 4)
    sizes = call.integers("output_size", [1])
    return pooling.adaptive_average_pool(call[0], sizes * 2 if len(sizes) == 1 else sizes)


def _pooled(call: MxnetCall, x: Tensor, kind: str) -> Tensor:
    counts_padding = call.flag("count_include_pad", True)
    if call.flag("global_pool"):
        call.ignore("kernel", "stride", "pad", "pooling_convention")
        axes = range(2, x.rank)
        return reduction.mean(x, axes, keep=True) if kind == "avg" else reduction.reduce(_REDUCERS[kind], x, axes, True)
    windows = given = _windows(call)
    if call.choice("pooling_convention", ("valid", "full"), "valid") == "full":
        windows = list(map(_overhanging, given, x.shape[2:]))
    if kind == "sum":
        return pooling.sum_pool(x, windows)
    if kind == "max":
        y = pooling.max_pool(x, windows)
        if x.dtype.is_float and any(scalar.lt(w.after, w.size) is not TRUE for w in windows):
            # What MXNet gives for a window of no data.
            lowest = float(ml_dtypes.finfo(call[0].dtype.numpy).min)  # type: ignore[no-untyped-call]
            return elementwise(lambda v: scalar.maximum(v, lowest), y)
        return y
    if not counts_padding or windows == given:
        return pooling.average_pool(x, windows, count_padding=counts_padding)
    # The padding counts toward an average, but the overhang does not.
    overhangs = [replace(w, before=0, after=as_size(w.after - w.before)) for w in windows]
    return pooling.average_pool(padded(x, given, 0), overhangs)


def _overhanging(window: Window, length: Size) -> Window:
    """Rounds the number of positions up. Unlike in other frameworks, the last one stays even if it holds no data."""
    overhang = (window.size - length - window.before - window.after) % window.stride
    return replace(window, after=as_size(window.after + overhang))


def _cut_to(window: Window, length: Size, target: int) -> Window:
    whole = replace(window, before=0, after=0).covered(length)
    require(scalar.le(target, whole), "target_shape asks for {} elements, but there are only {}", target, whole)
    return replace(window, before=as_size((whole - target + 1) // 2), after=as_size((whole - target) // 2))


def _channel_axis(call: MxnetCall) -> int:
    return -1 if call.choice("layout", _LAYOUTS, "NCHW").endswith("C") else 1


def _windows(call: MxnetCall) -> list[Window]:
    sizes = call.integers("kernel")
    strides, dilations = (_per_axis(call, name, len(sizes), 1) for name in ("stride", "dilate"))
    pads = _per_axis(call, "pad", len(sizes), 0)
    if min(pads, default=0) < 0:
        raise UnsupportedError(f"pad={pads} is not supported: it is negative")
    return list(map(Window, sizes, strides, dilations, pads, pads))


def _per_axis(call: MxnetCall, name: str, count: int, default: int) -> list[int]:
    values = call.integers(name, [default] * count)
    if len(values) != count and set(values) != {default}:  # old versions wrote each default for two axes
        raise ModelError(f"{name} must have a number for each of the kernel's {count} axes, but is {values}")
    return values if len(values) == count else [default] * count
