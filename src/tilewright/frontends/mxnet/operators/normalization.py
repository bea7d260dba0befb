"""The norms."""

from __future__ import annotations

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.frontends.mxnet.symbol import BATCH_NORMS
from tilewright.ir import scalar
from tilewright.ir.graph import Tensor
from tilewright.operators import normalization
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, relu, widened
from tilewright.operators.reduction import sum_of_squares
from tilewright.operators.sizes import normalize_axis, require_shape
from tilewright.operators.views import move_axis, unsqueeze


@handles(*BATCH_NORMS)
def batch_norm(call: MxnetCall) -> Tensor:
    call.refuse("output_mean_var")
    x, gamma, axis = call[0], call[1], call.integer("axis", 1)
    if call.flag("fix_gamma", True):  # whatever is stored
        gamma = full(gamma.shape, scalar.const(1, gamma.dtype))
    y = normalization.batch_norm(move_axis(x, axis, 1), gamma, call[2], call[3], call[4], call.real("eps", 1e-3))
    y = move_axis(y, 1, axis)
    return relu(y) if call.operator.endswith("WithReLU") else y


@handles("LayerNorm")
def layer_norm(call: MxnetCall) -> Tensor:
    call.refuse("output_mean_var")
    x = call[0]
    axis = normalize_axis(call.integer("axis", -1), x.rank)

    def along_axis(values: Tensor, what: str) -> Tensor:
        require_shape(values, [x.shape[axis]], what)
        return unsqueeze(values, range(1, x.rank - axis))

    y = normalization.standardize(x, [axis], call.real("eps", 1e-5))[0]
    return cast(normalization.affine(y, along_axis(call[1], "gamma"), along_axis(call[2], "beta")), x.dtype)


@handles("InstanceNorm")
def instance_norm(call: MxnetCall) -> Tensor:
    return normalization.instance_norm(call[0], call[1], call[2], call.real("eps", 1e-3))


@handles("GroupNorm")
def group_norm(call: MxnetCall) -> Tensor:
    call.refuse("output_mean_var")
    groups, epsilon = call.integer("num_groups", 1), call.real("eps", 1e-5)
    return normalization.group_norm(call[0], call[1], call[2], groups, epsilon, per_group=call[1].size == groups)


@handles("L2Normalization")
def l2_normalization(call: MxnetCall) -> Tensor:
    x, epsilon = call[0], call.real("eps", 1e-10)
    modes = {"instance": range(1, x.rank), "channel": range(1, 2), "spatial": range(2, x.rank)}
    squares = sum_of_squares(cast(x, x.dtype.working), modes[call.choice("mode", modes, "instance")], keep=True)
    return widened(lambda v, total: v / scalar.sqrt(total + epsilon), x, squares)


@handles("LRN")
def local_response_norm(call: MxnetCall) -> Tensor:
    alpha, beta, bias = call.real("alpha", 1e-4), call.real("beta", 0.75), call.real("knorm", 2)
    return normalization.local_response_norm(call[0], call.integer("nsize"), alpha, beta, bias)
