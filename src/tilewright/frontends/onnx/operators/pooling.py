"""Pools."""

from __future__ import annotations

from dataclasses import replace

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.convolution import windows_of
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size
from tilewright.ir.expr import Size, as_size, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators import pooling, reduction
from tilewright.operators.sizes import require_rank
from tilewright.operators.windows import Window


def _windows(call: OnnxCall) -> list[Window]:
    require_rank(call[0], "the data", 3)
    return windows_of(call, call[0].shape[2:], call.attribute("kernel_shape"))


def _pooling_windows(call: OnnxCall) -> list[Window]:
    """ONNX Runtime gives one output, and not none, for a window that overhangs the data by less than a stride.

    Classifiers that end in a pool of a fixed size rely on that for images a little smaller than their usual ones.
    """

    def with_overhang(window: Window, length: Size) -> Window:
        padding = window.before + window.after
        if _rounds_up(call) or not isinstance(padding, int) or min(window.stride, index(window.span).hi - padding) <= 1:
            return window
        excess = index(window.span - padding - length)
        overhangs = scalar.lt(0, length) & (excess > 0) & (excess < window.stride)
        if call.context.assume(~overhangs, "the window is larger than the data"):
            return window
        return replace(window, after=as_size(window.after + scalar.where(overhangs, excess, 0)))

    return list(map(with_overhang, _windows(call), call[0].shape[2:]))


def _rounds_up(call: OnnxCall) -> bool:
    return bool(call.attribute("ceil_mode", 0))


def _spatial_axes(call: OnnxCall) -> range:
    require_rank(call[0], "the data", 2)
    return range(2, call[0].rank)


@handles("MaxPool")
def max_pool(call: OnnxCall) -> list[Tensor]:
    windows = _pooling_windows(call)
    peaks = pooling.max_pool(call[0], windows, _rounds_up(call))
    if not call.wants(1):
        return [peaks]
    return [peaks, pooling.max_pool_indices(call[0], peaks, windows, bool(call.attribute("storage_order", 0)))]


@handles("AveragePool")
def average_pool(call: OnnxCall) -> Tensor:
    """ONNX Runtime counts an overhang as padding only before opset 19."""
    windows, count_padding = _pooling_windows(call), bool(call.attribute("count_include_pad", 0))
    counted = _windows(call) if call.opset >= 19 else windows
    return pooling.average_pool(call[0], windows, _rounds_up(call), count_padding, counted)


@handles("LpPool")
def lp_pool(call: OnnxCall) -> Tensor:
    return pooling.lp_pool(call[0], _pooling_windows(call), call.attribute("p", 2), _rounds_up(call))


@handles("GlobalAveragePool")
def global_average_pool(call: OnnxCall) -> Tensor:
    return reduction.mean(call[0], _spatial_axes(call), keep=True)


@handles("GlobalMaxPool")
def global_max_pool(call: OnnxCall) -> Tensor:
    return reduction.reduce(MAXIMUM, call[0], _spatial_axes(call), keep=True)


@handles("GlobalLpPool")
def global_lp_pool(call: OnnxCall) -> Tensor:
    return pooling.lp_pool(
        call[0], [Window(call[0].shape[axis]) for axis in _spatial_axes(call)], call.attribute("p", 2)
    )


@handles("MaxUnpool")
def max_unpool(call: OnnxCall) -> Tensor:
    x, given = call[0], call.indices(2)
    shape = [*x.shape[:2], *map(Window.covered, _windows(call), x.shape[2:])]
    return pooling.max_unpool(x, call[1], shape if given is None else list(map(bind_size, given)))
