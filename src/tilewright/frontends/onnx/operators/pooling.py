"""Pools."""

from __future__ import annotations

from tilewright.frontends.onnx.call import Call, handles
from tilewright.frontends.onnx.operators.convolution import windows_of
from tilewright.ir.builder import bind_size
from tilewright.ir.graph import Tensor
from tilewright.ops import pooling, reduction
from tilewright.ops.sizes import require_rank
from tilewright.ops.windows import Window


def _windows(call: Call) -> list[Window]:
    require_rank(call[0], "the data", 3)
    return windows_of(call, call[0].shape[2:], call.attribute("kernel_shape"))


def _rounds_up(call: Call) -> bool:
    return bool(call.attribute("ceil_mode", 0))


def _spatial_axes(call: Call) -> range:
    require_rank(call[0], "the data", 2)
    return range(2, call[0].rank)


@handles("MaxPool")
def max_pool(call: Call) -> list[Tensor]:
    windows = _windows(call)
    peaks = pooling.max_pool(call[0], windows, _rounds_up(call))
    if not call.wants(1):
        return [peaks]
    return [peaks, pooling.max_pool_indices(call[0], peaks, windows, bool(call.attribute("storage_order", 0)))]


@handles("AveragePool")
def average_pool(call: Call) -> Tensor:
    return pooling.average_pool(call[0], _windows(call), _rounds_up(call), bool(call.attribute("count_include_pad", 0)))


@handles("LpPool")
def lp_pool(call: Call) -> Tensor:
    return pooling.lp_pool(call[0], _windows(call), call.attribute("p", 2), _rounds_up(call))


@handles("GlobalAveragePool")
def global_average_pool(call: Call) -> Tensor:
    return reduction.mean(call[0], _spatial_axes(call), keep=True)


@handles("GlobalMaxPool")
def global_max_pool(call: Call) -> Tensor:
    return reduction.reduce("max", call[0], _spatial_axes(call), keep=True)


@handles("GlobalLpPool")
def global_lp_pool(call: Call) -> Tensor:
    return pooling.lp_pool(
        call[0], [Window(call[0].shape[axis]) for axis in _spatial_axes(call)], call.attribute("p", 2)
    )


@handles("MaxUnpool")
def max_unpool(call: Call) -> Tensor:
    x, given = call[0], call.indices(2)
    shape = [*x.shape[:2], *map(Window.covered, _windows(call), x.shape[2:])]
    return pooling.max_unpool(x, call[1], shape if given is None else list(map(bind_size, given)))
