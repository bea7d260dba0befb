"""Resizing, and pools over regions."""

from __future__ import annotations

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.dtypes import FLOAT32, INT64
from tilewright.ir.graph import Tensor
from tilewright.operators import regions, resize
from tilewright.operators.elementwise import cast, fold
from tilewright.operators.interpolation import LINEAR
from tilewright.operators.joining import concat
from tilewright.operators.resize import Stretch
from tilewright.operators.sizes import require_rank
from tilewright.operators.transposed_convolution import conv_transpose
from tilewright.operators.views import split, squeeze
from tilewright.operators.windows import Window


@handles("UpSampling")
def upsample(call: MxnetCall) -> Tensor:
    x, scale, channels = call[0], call.integer("scale"), call.integer("num_filter", 0)
    join = call.choice("multi_input_mode", ("concat", "sum"), "concat")
    require_rank(x, "the data", 4, 4)
    if call.choice("sample_type", ("nearest", "bilinear")) == "bilinear":  # by stored weights, which may be any
        window = Window(2 * scale - scale % 2, scale, 1, scale // 2, scale // 2)
        return conv_transpose(x, call[1], None, [window] * 2, groups=channels)

    def enlarged(part: Tensor) -> Tensor:
        """To the size that the first input grows to."""
        require_rank(part, "the data", 4, 4)
        stretches = {axis: Stretch.to_size(part.shape[axis], x.shape[axis] * scale) for axis in (2, 3)}
        for s in stretches.values():
            require(scalar.eq(s.size % s.length, 0), "{} elements cannot be repeated to make {}", s.length, s.size)
        return resize.resize_nearest(part, stretches, resize.pixel_centers, lambda point, _: scalar.floor(point))

    parts = list(map(enlarged, call.inputs))
    return concat(parts, 1) if join == "concat" else fold(scalar.add, parts)


@handles("_contrib_BilinearResize2D")
def bilinear_resize(call: MxnetCall) -> Tensor:
    x, like = call[0], call.choice("mode", ("size", "like"), "size") == "like"
    require_rank(x, "the data", 4, 4)
    stretches = {}
    for axis, name in ((2, "height"), (3, "width")):
        length, given, scale = x.shape[axis], call.integer(name, 1), call.real(f"scale_{name}", 0)
        scaled = Stretch.by_scale(length, scalar.const(scale, FLOAT32)).size if scale else given
        stretches[axis] = Stretch.to_size(length, call[1].shape[axis] if like else scaled)
    transform = resize.align_corners if call.flag("align_corners", True) else resize.half_pixel_unless_single
    return resize.resize_filtered(x, stretches, transform, LINEAR)


@handles("ROIPooling", "_contrib_ROIAlign")
def pool_regions(call: MxnetCall) -> Tensor:
    require_rank(call[1], "the regions", 2, 2)
    column, boxes = split(call[1], 1, [1, 4])
    images, bins, scale = cast(squeeze(column, [1]), INT64), call.integers("pooled_size"), call.real("spatial_scale")
    if call.operator == "ROIPooling":
        return regions.max_roi_pool(call[0], boxes, images, bins, scale)
    call.refuse("position_sensitive")
    samples = max(call.integer("sample_ratio", -1), 0)
    return regions.roi_align(call[0], boxes, images, bins, scale, samples, half_pixel=call.flag("aligned"))
