"""Resizing, and sampling at given points."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import HANDLERS, TorchCall, handles, shape_of, size_of
from tilewright.frontends.torch.operators.nearest import ResizedAxis, resize_nearest
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT64, INDEX
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import resize, sampling
from tilewright.operators.interpolation import LINEAR, Filter, cubic
from tilewright.operators.resize import Stretch

_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
_FILTERS = {
    "upsample_linear1d": LINEAR,
    "upsample_bilinear2d": LINEAR,
    "upsample_trilinear3d": LINEAR,
    "upsample_bicubic2d": cubic(),
    "_upsample_bilinear2d_aa": LINEAR,
    "_upsample_bicubic2d_aa": cubic(-0.5),
}
RESIZES = (*_NEAREST, *_FILTERS)
_PADDINGS: tuple[sampling.Padding, ...] = ("zeros", "border", "reflection")


def _axes(x: Tensor, sizes: Sequence[Size] | None, scales: Sequence[Any]) -> list[ResizedAxis]:
    """The scales come as one list, or else as an argument for each axis."""
    lengths = x.shape[2:]
    if len(scales) == 1 and not isinstance(scales[0], float):
        scales = scales[0] or [None] * len(lengths)
    targets = shape_of(sizes or list(map(_scaled, lengths, scales)))
    return list(map(ResizedAxis, lengths, targets, scales))


def _stretch(axis: ResizedAxis, copies_same_size: bool) -> Stretch:
    """Where there is a scale, positions follow it. Most filters copy an axis whose size stays, whatever its scale."""
    if not axis.scale:
        return Stretch.to_size(axis.length, axis.size)
    is_copied = scalar.eq(axis.size, axis.length) & copies_same_size
    return Stretch(axis.length, axis.size, scalar.where(is_copied, 1, scalar.const(axis.scale, FLOAT64)))


def _scaled(length: Size, scale: float) -> Size:
    if float(scale * 256).is_integer():
        return Stretch.by_scale(length, scalar.const(scale, FLOAT64)).size
    return size_of(scalar.cast(scalar.cast(length, FLOAT64) * scale, INDEX))


def _nearest(call: TorchCall, x: Tensor, sizes: Sequence[Size] | None, *scales: Any) -> Tensor:
    return resize_nearest(call, x, _axes(x, sizes, scales))


def _filtered(
    kernel: Filter, call: TorchCall, x: Tensor, sizes: Sequence[Size] | None, align_corners: bool, *scales: Any
) -> Tensor:
    antialias = "_aa" in call.name
    if (align_corners and antialias) or not x.dtype.is_float:
        raise UnsupportedError("with both antialias and align_corners" if x.dtype.is_float else f"of {x.dtype}")
    copies_same_size = kernel is LINEAR or antialias or align_corners
    stretches = {n: _stretch(axis, copies_same_size) for n, axis in enumerate(_axes(x, sizes, scales), 2)}
    transform = resize.align_corners if align_corners else resize.half_pixel
    return resize.resize_filtered(x, stretches, transform, kernel, antialias=antialias, exclude_outside=antialias)


for _overload in ("", ".vec"):
    HANDLERS.update((name + _overload, _nearest) for name in _NEAREST)
    HANDLERS.update((name + _overload, functools.partial(_filtered, kernel)) for name, kernel in _FILTERS.items())


@handles("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: TorchCall, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    return sampling.grid_sample(x, grid, (LINEAR, None, cubic())[mode], _PADDINGS[padding], align_corners)
