"""Activations, with the additions before them."""

from __future__ import annotations

from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.elementwise import cast, elementwise, widened
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import split

_GELUS = {"Gelu": activations.gelu, "BiasGelu": activations.gelu, "FastGelu": activations.tanh_gelu}


def _biased(call: OnnxCall) -> Tensor:
    return plus(cast(call[0], call[0].dtype.working), call.optional(1))


@handles(*_GELUS, inputs=2)
def gelu(call: OnnxCall) -> Tensor:
    return cast(elementwise(_GELUS[call.operator], _biased(call)), call[0].dtype)


@handles("QuickGelu", inputs=1, attributes="alpha")
def quick_gelu(call: OnnxCall) -> Tensor:
    return widened(lambda x: activations.swish(x, call.attribute("alpha", 1.702)), call[0])


@handles("BiasSplitGelu", inputs=2)
def gated_gelu(call: OnnxCall) -> Tensor:
    require_rank(call[0], "the data", 1)
    halves = split(_biased(call), -1, [call[0].shape[-1] // 2] * 2)
    return cast(elementwise(lambda x, gate: x * activations.gelu(gate), *halves), call[0].dtype)


@handles("BiasAdd", inputs=3)
def bias_add(call: OnnxCall) -> Tensor:
    return cast(plus(_biased(call), call[2], "the skip"), call[0].dtype)
