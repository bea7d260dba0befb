"""Norms and softmax, with the additions before them."""

from __future__ import annotations

from tilewright.errors import UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus, standard, with_channels_first
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations, normalization
from tilewright.operators.elementwise import cast, widened
from tilewright.operators.sizes import normalize_axis
from tilewright.operators.views import flatten_at, missing_size, reshape


def epsilon_of(call: OnnxCall) -> float:
    return float(call.attribute("epsilon", 1e-12))


def _sum(call: OnnxCall, bias: Tensor | None) -> Tensor:
    return plus(plus(cast(call[0], call[0].dtype.working), bias), call[1], "the skip")


@handles("SkipLayerNormalization", inputs=5, attributes="epsilon")
def skip_layer_norm(call: OnnxCall) -> list[Tensor]:
    x, dtype = _sum(call, call.optional(4)), call[0].dtype
    y, *statistics = normalization.standardize(x, [-1], epsilon_of(call))
    return [cast(normalization.affine(y, call[2], call.optional(3)), dtype), *statistics, cast(x, dtype)]


@handles("SkipSimplifiedLayerNormalization", inputs=4, attributes="epsilon")
def skip_rms_norm(call: OnnxCall) -> list[Tensor | None]:
    x = _sum(call, call.optional(3))
    return [normalization.rms_norm(x, call[2], [-1], epsilon_of(call)), None, None, cast(x, call[0].dtype)]


@handles("SimplifiedLayerNormalization", inputs=2, attributes="axis epsilon stash_type", prefix="")
def rms_norm(call: OnnxCall) -> Tensor:
    """ONNX Runtime writes this one in the default domain."""
    return standard(call, "RMSNormalization", call[0], call[1])


@handles("GroupNorm", inputs=3, attributes="activation channels_last epsilon groups")
def group_norm(call: OnnxCall) -> Tensor:
    if (activation := call.attribute("activation")) not in (0, 1):
        raise UnsupportedError(f"the activation {activation} is not supported")
    groups, epsilon = call.attribute("groups"), call.attribute("epsilon", 1e-5)
    y = with_channels_first(
        lambda x: normalization.group_norm(x, call[1], call[2], groups, epsilon),
        call[0],
        call.attribute("channels_last", 1),
    )
    return widened(activations.swish, y) if activation else y


@handles("BiasSoftmax", inputs=2, attributes="axis is_inner_broadcast")
def bias_softmax(call: OnnxCall) -> Tensor:
    """Each row of the bias serves a run of the data's rows, or else its rows serve in turn."""
    x = flatten_at(call[0], normalize_axis(call.attribute("axis", 1), call[0].rank))
    rows, width = x.shape
    count = missing_size(call[1].shape, [width])
    bias = reshape(call[1], (count, width))
    require(scalar.lt(0, count), "the bias is empty")
    require(scalar.eq(rows % count, 0), "{} rows cannot share the {} of the bias evenly", rows, count)

    def element(row: Expr, column: Expr) -> Expr:
        source = row // scalar.maximum(rows // count, 1) if call.attribute("is_inner_broadcast") else row % count
        return x[row, column] + bias[source, column]

    return reshape(normalization.softmax(compute(x.shape, element), [1]), call[0].shape)
