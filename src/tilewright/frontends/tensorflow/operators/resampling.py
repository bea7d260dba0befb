"""Resizing and cropping of images."""

from __future__ import annotations

from tilewright.frontends.operands import elements
from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir.graph import Tensor
from tilewright.operators import image_resize
from tilewright.operators.image_resize import FILTERS, PixelGrid

_METHODS = {
    "ResizeNearestNeighbor": image_resize.resize_nearest,
    "ResizeBilinear": image_resize.resize_bilinear,
    "ResizeBicubic": image_resize.resize_bicubic,
    "ResizeArea": image_resize.resize_area,
}


@handles(*_METHODS)
def resize(call: TfCall) -> Tensor:
    grid = PixelGrid(call.attribute("align_corners"), call.attribute("half_pixel_centers", False))
    return _METHODS[call.operator](call[0], call.sizes(1), grid)


@handles("ScaleAndTranslate")
def scale_and_translate(call: TfCall) -> Tensor:
    kernel, antialias = FILTERS[call.choice("kernel_type", FILTERS)], call.attribute("antialias")
    scales, shifts = elements(call[2]), elements(call[3])
    return image_resize.scale_and_translate(call[0], call.sizes(1), scales, shifts, kernel, antialias)


@handles("CropAndResize")
def crop_and_resize(call: TfCall) -> Tensor:
    is_nearest, fill = (
        call.choice("method", ("bilinear", "nearest")) == "nearest",
        call.attribute("extrapolation_value"),
    )
    return image_resize.crop_and_resize(call[0], call[1], call[2], call.sizes(3), fill, nearest=is_nearest)
