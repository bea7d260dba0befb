"""Activation functions."""

from __future__ import annotations

import functools
from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.elementwise import as_real, elementwise, onto, relu, widened
from tilewright.operators.views import unsqueeze

_ACTIVATIONS: dict[str, Callable[..., Expr]] = {
    "Sigmoid": activations.sigmoid,
    "HardSigmoid": activations.hard_sigmoid,
    "Swish": activations.swish,
    "HardSwish": activations.hard_swish,
    "Softplus": activations.softplus,
    "Softsign": activations.softsign,
    "Mish": activations.mish,
    "LeakyRelu": activations.leaky_relu,
    "Elu": activations.elu,
    "Selu": activations.selu,
    "Celu": activations.celu,
    "ThresholdedRelu": activations.thresholded_relu,
    "Shrink": activations.shrink,
}


@handles(*_ACTIVATIONS)
def activation(call: OnnxCall) -> Tensor:
    """The parameters of these functions have the names and defaults of ONNX's attributes."""
    function = functools.partial(_ACTIVATIONS[call.operator], **call.attributes)
    return as_real(lambda x: elementwise(function, x), call[0])


@handles("Relu")
def rectify(call: OnnxCall) -> Tensor:
    return relu(call[0])


@handles("PRelu")
def prelu(call: OnnxCall) -> Tensor:
    x, slope = call[0], call[1]
    if call.opset < 7 and slope.rank == 1:  # it then had one for each channel
        slope = unsqueeze(slope, range(1, x.rank - 1))
    return onto(activations.leaky_relu, x, slope, what="the slope")


@handles("Gelu")
def gelu(call: OnnxCall) -> Tensor:
    if (approximation := call.attribute("approximate", "none")) not in activations.GELUS:
        raise ModelError(f"the approximation must be none or tanh, but is {approximation!r}")
    return widened(activations.GELUS[approximation], call[0])
