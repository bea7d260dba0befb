"""Softmax and the norms."""

from __future__ import annotations

from tilewright.frontends.onnx.call import Call, handles
from tilewright.ir.graph import Tensor
from tilewright.ops import normalization
from tilewright.ops.elementwise import cast
from tilewright.ops.sizes import normalize_axis

_SOFTMAXES = {"Softmax": normalization.softmax, "LogSoftmax": normalization.log_softmax}


def _axes_from(call: Call, default: int) -> range:
    return range(normalize_axis(call.attribute("axis", default), call[0].rank), call[0].rank)


@handles(*_SOFTMAXES)
def softmax(call: Call) -> Tensor:
    axes = _axes_from(call, -1)[:1] if call.opset >= 13 else _axes_from(call, 1)
    return _SOFTMAXES[call.operator](call[0], axes)


@handles("LayerNormalization")
def layer_norm(call: Call) -> list[Tensor]:
    y, *statistics = normalization.standardize(call[0], _axes_from(call, -1), call.attribute("epsilon", 1e-5))
    return [cast(normalization.affine(y, call[1], call.optional(2)), call[0].dtype), *statistics]


@handles("BatchNormalization")
def batch_norm(call: Call) -> Tensor:
    return normalization.batch_norm(call[0], call[1], call[2], call[3], call[4], call.attribute("epsilon", 1e-5))
