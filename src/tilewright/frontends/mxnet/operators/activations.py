"""Activations, softmax, and the layers that do something only in training."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators import activations, normalization
from tilewright.operators.elementwise import cast, elementwise, onto, widened
from tilewright.operators.sizes import normalize_axis, replaced, require_shape
from tilewright.operators.views import reshape, stop_gradient

_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": activations.relu,
    "sigmoid": activations.sigmoid,
    "tanh": scalar.tanh,
    "softrelu": activations.softplus,
    "softsign": activations.softsign,
}


@handles("Activation")
def activation(call: MxnetCall) -> Tensor:
    return widened(_ACTIVATIONS[call.choice("act_type", _ACTIVATIONS)], call[0])


@handles("LeakyReLU")
def leaky_relu(call: MxnetCall) -> Tensor:
    x, slope = call[0], call.real("slope", 0.25)
    mean_slope = (call.real("lower_bound", 0.125) + call.real("upper_bound", 0.334)) / 2
    functions: dict[str, Callable[[Expr], Expr]] = {
        "leaky": functools.partial(activations.leaky_relu, alpha=slope),
        "rrelu": functools.partial(activations.leaky_relu, alpha=mean_slope),
        "elu": functools.partial(activations.elu, alpha=slope),
        "selu": activations.selu,
        "gelu": activations.gelu,
    }
    if (kind := call.choice("act_type", [*functions, "prelu"], "leaky")) != "prelu":
        return widened(functions[kind], x)
    slopes = reshape(call[1], [call[1].size, *[1] * (x.rank - 2)]) if call[1].rank == 1 else call[1]
    return onto(activations.leaky_relu, x, cast(slopes, x.dtype), what="the slopes")


@handles("hard_sigmoid")
def hard_sigmoid(call: MxnetCall) -> Tensor:
    alpha, beta = call.real("alpha", 0.2), call.real("beta", 0.5)
    return widened(lambda v: activations.hard_sigmoid(v, alpha, beta), call[0])


@handles("softmax", "softmin", "log_softmax")
def softmax(call: MxnetCall) -> Tensor:
    dtype = call.dtype("dtype", call[0].dtype)
    axis = normalize_axis(call.integer("axis", -1), call[0].rank)
    temperature = call.real("temperature", 1) * (-1 if call.operator == "softmin" else 1)
    x = cast(call[0], max(call[0].dtype.working, dtype, key=lambda kind: kind.bits))
    if temperature != 1:
        x = elementwise(lambda v: v / temperature, x)
    function = normalization.log_softmax if call.operator == "log_softmax" else normalization.softmax
    if not call.flag("use_length"):
        return cast(function(x, [axis]), dtype)
    lengths = call[1]
    require_shape(lengths, replaced(x.shape, axis), "the lengths")

    def masked(y: Tensor, fill: float) -> Tensor:
        return compute(
            y.shape, lambda *i: scalar.where(i[axis] < scalar.cast(lengths[replaced(i, axis)], INDEX), y[i], fill)
        )

    return cast(masked(function(masked(x, -math.inf), [axis]), 0), dtype)


@handles("SoftmaxActivation")
def softmax_activation(call: MxnetCall) -> Tensor:
    by_channel = call.choice("mode", ("instance", "channel"), "instance") == "channel"
    return normalization.softmax(call[0], [1 if by_channel else call[0].rank - 1])


@handles("SoftmaxOutput", "Softmax")
def softmax_output(call: MxnetCall) -> Tensor:
    x, by_channel, by_last = call[0], call.flag("multi_output"), call.flag("preserve_shape")
    return normalization.softmax(x, [1] if by_channel else [x.rank - 1] if by_last else range(1, x.rank))


@handles("LogisticRegressionOutput")
def logistic_output(call: MxnetCall) -> Tensor:
    return widened(activations.sigmoid, call[0])


@handles("LinearRegressionOutput", "MAERegressionOutput", "SVMOutput", "MakeLoss", "make_loss")
@handles("_copy", "identity", "IdentityAttachKLSparseReg")
@handles("_CrossDeviceCopy", "cast_storage", "_identity_with_attr_like_rhs")
def identity(call: MxnetCall) -> Tensor:
    return call[0]


@handles("BlockGrad", "stop_gradient")
def block_gradient(call: MxnetCall) -> Tensor:
    return stop_gradient(call[0])


@handles("Dropout")
def dropout(call: MxnetCall) -> Tensor:
    call.ignore("axes", "mode")
    if call.real("p", 0.5):
        call.choice("mode", ["training"], "training")
    return call[0]
