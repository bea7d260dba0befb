"""The experimental operators of opsets 1 to 9. ONNX has dropped them, but ONNX Runtime still runs them."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.views import slice_
from tilewright.ir import scalar
from tilewright.ir.builder import constant, require
from tilewright.ir.graph import Tensor
from tilewright.operators.activations import softplus
from tilewright.operators.elementwise import widened
from tilewright.operators.sizes import require_rank, same_size
from tilewright.operators.views import Span, reshape, take_spans

handles("DynamicSlice")(slice_)


@handles("Affine")
def affine(call: OnnxCall) -> Tensor:
    alpha, beta = call.attribute("alpha", 1.0), call.attribute("beta", 0.0)
    return widened(lambda v: v * alpha + beta, call[0])


@handles("Scale")
def scale(call: OnnxCall) -> Tensor:
    factor = call.attribute("scale", 1.0)
    return widened(lambda v: v * factor, call[0])


@handles("ScaledTanh")
def scaled_tanh(call: OnnxCall) -> Tensor:
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    return widened(lambda v: scalar.tanh(v * beta) * alpha, call[0])


@handles("ParametricSoftplus")
def parametric_softplus(call: OnnxCall) -> Tensor:
    alpha, beta = call.attribute("alpha"), call.attribute("beta")
    return widened(lambda v: softplus(v * beta) * alpha, call[0])


@handles("ImageScaler")
def image_scaler(call: OnnxCall) -> Tensor:
    """Scales every element, and adds a bias for each channel."""
    x, biases, factor = call[0], call.attribute("bias", []), call.attribute("scale", 1.0)
    require_rank(x, "the images", 4, 4)
    if not biases:
        return scale(call)
    same_size(len(biases), x.shape[1], "the bias and the channels of the images")
    bias = reshape(constant(biases, x.dtype.working), (len(biases), 1, 1))
    return widened(lambda v, b: v * factor + b, x, bias)


@handles("Crop")
def crop(call: OnnxCall) -> Tensor:
    """Cuts off a border. With `scale`, it keeps that height and width from the top left corner of what remains."""
    x, border, kept = call[0], call.attribute("border"), call.attribute("scale", [])
    require_rank(x, "the images", 4, 4)
    if len(border) != 4 or len(kept) not in (0, 2) or min(*border, *kept) < 0:
        raise ModelError(f"the border must be 4 sizes and the scale 2, but they are {border} and {kept}")
    left, top, right, bottom = border
    height, width = kept or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    spans = {2: Span(top, height), 3: Span(left, width)}
    for axis, span in spans.items():
        end = span.first + span.length
        require(scalar.le(end, x.shape[axis]), "the crop ends at {}, on an axis of {}", end, x.shape[axis])
    return take_spans(x, spans)
