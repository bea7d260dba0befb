"""Resizing, sampling at given points, and pools over regions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import sizes_from
from tilewright.frontends.operands import elements
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant, require
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import regions, resize, sampling
from tilewright.operators.interpolation import LINEAR, Filter, cubic
from tilewright.operators.resize import Rounding, Stretch, Transform
from tilewright.operators.sizes import normalize_axes, require_rank

_T = TypeVar("_T")

_TRANSFORMS: dict[str, Transform] = {
    "half_pixel": resize.half_pixel,
    "half_pixel_symmetric": resize.half_pixel_symmetric,
    "pytorch_half_pixel": resize.half_pixel_unless_single,
    "tf_half_pixel_for_nn": resize.pixel_centers,
    "asymmetric": resize.asymmetric,
    "align_corners": resize.align_corners,
    "tf_crop_and_resize": resize.align_corners,
}
_ROUNDINGS: dict[str, Rounding] = {
    "round_prefer_floor": lambda point, _: scalar.ceil(point - 0.5),
    "round_prefer_ceil": lambda point, _: scalar.floor(point + 0.5),
    "floor": lambda point, _: scalar.floor(point),
    "ceil": lambda point, _: scalar.ceil(point),
}
_ASPECT_POLICIES = {"stretch": None, "not_larger": scalar.minimum, "not_smaller": scalar.maximum}
_PADDINGS: dict[str, sampling.Padding] = {"zeros": "zeros", "border": "border", "reflection": "reflection"}


def _option(call: OnnxCall, name: str, default: str, options: Mapping[str, _T]) -> _T:
    if (value := call.attribute(name, default)) not in options:
        raise ModelError(f"{name} must be one of {', '.join(options)}, but is {value!r}")
    return options[value]


def _kernel(call: OnnxCall, default: str) -> Filter | None:
    keys = cubic(call.attribute("cubic_coeff_a", -0.75))
    options = {"nearest": None, "linear": LINEAR, "bilinear": LINEAR, "cubic": keys, "bicubic": keys}
    return _option(call, "mode", default, options)


def _stretches(call: OnnxCall, scales: Tensor | None, targets: Sequence[Size] = ()) -> dict[int, Stretch]:
    axes = normalize_axes(call.attribute("axes", range(call[0].rank)), call[0].rank)
    factors = [] if scales is None else elements(scales)
    if sorted([len(factors), len(targets)]) != [0, len(axes)]:
        raise ModelError(
            f"expected {len(axes)} scales or else as many sizes, but got {len(factors)} and {len(targets)}"
        )
    lengths = [call[0].shape[axis] for axis in axes]
    if factors:
        return dict(zip(axes, map(Stretch.by_scale, lengths, factors), strict=True))
    stretches = list(map(Stretch.to_size, lengths, targets))
    pick = _option(call, "keep_aspect_ratio_policy", "stretch", _ASPECT_POLICIES)
    return dict(zip(axes, resize.keeping_aspect(stretches, pick) if pick else stretches, strict=True))


def _cropped(stretches: Mapping[int, Stretch], roi: Tensor | None) -> dict[int, Stretch]:
    count, bounds = len(stretches), [] if roi is None else elements(roi)
    bounds = bounds or [scalar.const(bound, FLOAT32) for bound in (0, 1) for _ in stretches]
    if len(bounds) != 2 * count:
        raise ModelError(f"the roi must have {2 * count} values, but has {len(bounds)}")
    return {axis: replace(s, crop=(bounds[n], bounds[count + n])) for n, (axis, s) in enumerate(stretches.items())}


@handles("Upsample")
def upsample(call: OnnxCall) -> Tensor:
    """Also the first version of Resize, whose nearest mode rounds up when it shrinks."""
    scales = constant(call.attribute("scales"), FLOAT32) if "scales" in call.attributes else call[1]
    stretches, kernel = _stretches(call, scales), _kernel(call, "nearest")
    if kernel is not None:
        return resize.resize_filtered(call[0], stretches, resize.asymmetric, kernel)
    return resize.resize_nearest(
        call[0], stretches, resize.asymmetric, lambda p, scale: scalar.where(scale < 1, scalar.ceil(p), scalar.floor(p))
    )


@handles("Resize")
def resize_(call: OnnxCall) -> Tensor:
    if call.opset < 11:
        return upsample(call)
    sizes = [] if call.optional(3) is None else sizes_from(call, 3)
    stretches, kernel = _stretches(call, call.optional(2), sizes), _kernel(call, "nearest")
    transform = _option(call, "coordinate_transformation_mode", "half_pixel", _TRANSFORMS)
    if call.attribute("coordinate_transformation_mode", None) == "tf_crop_and_resize":
        stretches = _cropped(stretches, call.optional(1))
    fill = call.attribute("extrapolation_value", 0.0)
    if kernel is None:
        rounding = _option(call, "nearest_mode", "round_prefer_floor", _ROUNDINGS)
        return resize.resize_nearest(call[0], stretches, transform, rounding, fill)
    antialias, exclude_outside = bool(call.attribute("antialias", 0)), bool(call.attribute("exclude_outside", 0))
    return resize.resize_filtered(call[0], stretches, transform, kernel, fill, antialias, exclude_outside)


@handles("GridSample")
def grid_sample(call: OnnxCall) -> Tensor:
    kernel, padding = _kernel(call, "linear"), _option(call, "padding_mode", "zeros", _PADDINGS)
    return sampling.grid_sample(call[0], call[1], kernel, padding, bool(call.attribute("align_corners", 0)))


@handles("AffineGrid")
def affine_grid(call: OnnxCall) -> Tensor:
    batch, _, *lengths = sizes_from(call, 1)
    return sampling.affine_grid(call[0], batch, lengths, bool(call.attribute("align_corners", 0)))


@handles("RoiAlign")
def roi_align(call: OnnxCall) -> Tensor:
    shifts = {"half_pixel": True, "output_half_pixel": False}
    default = "half_pixel" if call.opset >= 16 else "output_half_pixel"
    return regions.roi_align(
        call[0],
        boxes=call[1],
        images=call[2],
        bins=(call.attribute("output_height", 1), call.attribute("output_width", 1)),
        scale=call.attribute("spatial_scale", 1.0),
        samples=call.attribute("sampling_ratio", 0),
        half_pixel=_option(call, "coordinate_transformation_mode", default, shifts),
        average=_option(call, "mode", "avg", {"avg": True, "max": False}),
    )


@handles("MaxRoiPool")
def max_roi_pool(call: OnnxCall) -> Tensor:
    rois = call[1]
    require_rank(rois, "the regions", 2, 2)
    count, width = rois.shape
    require(scalar.eq(width, 5), "a region must be a batch index and 4 coordinates, but has {} values", width)
    images, boxes = compute([count], lambda r: rois[r, 0]), compute((count, 4), lambda r, i: rois[r, i + 1])
    return regions.max_roi_pool(
        call[0], boxes, images, call.attribute("pooled_shape"), call.attribute("spatial_scale", 1.0)
    )
