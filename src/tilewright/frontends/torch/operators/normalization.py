"""Softmax and the norms. The `native` forms also give the statistics, which their gradients read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, axes_in, handles, number
from tilewright.ir import scalar
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import normalization
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise

_SOFTMAXES = {
    "_softmax": normalization.softmax,
    "_log_softmax": normalization.log_softmax,
    "_safe_softmax": normalization.masked_softmax,
}


@handles(*_SOFTMAXES)
def softmax(call: TorchCall, x: Tensor, dim: int, result_type: Any) -> Tensor:
    return _SOFTMAXES[call.name](cast(x, call.dtype), axes_in(x, dim))


@handles("native_layer_norm")
def layer_norm(
    call: TorchCall, x: Tensor, shape: Sequence[Size], scale: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    y, *statistics = normalization.standardize(x, range(x.rank - len(shape), x.rank), epsilon)
    return [normalization.affine(y, scale, bias), *statistics]


def _channel_factors(x: Tensor, scale: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    return scale or full(x.shape[1:2], number(1, x.dtype)), bias or full(x.shape[1:2], number(0, x.dtype))


@handles("native_group_norm")
def group_norm(
    call: TorchCall,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    area: Size,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    y, *statistics = normalization.standardize_groups(x, groups, epsilon)
    return [normalization.channel_affine(y, *_channel_factors(x, scale, bias)), *statistics]


@handles("_native_batch_norm_legit_functional")
def batch_norm(
    call: TorchCall,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    """The last two results are the new running statistics."""
    if not training:
        found = fixed_batch_norm(call, x, scale, bias, running_mean, running_variance, momentum, epsilon)
        return [*found, running_mean, running_variance]
    y, center, inverse_deviation, variance = _by_own_statistics(x, scale, bias, epsilon)
    count = number(scalar.product((x.shape[0], *x.shape[2:])), variance.dtype)
    unbiased = elementwise(lambda v: v * (count / (count - 1)), variance)
    pairs = (running_mean, center), (running_variance, unbiased)
    return [y, center, inverse_deviation, *(normalization.moving_average(*pair, 1 - momentum) for pair in pairs)]


@handles("_native_batch_norm_legit_no_training")
def fixed_batch_norm(
    call: TorchCall,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    center: Tensor,
    variance: Tensor,
    momentum: float,
    epsilon: float,
) -> list[Tensor]:
    y = normalization.batch_norm(x, *_channel_factors(x, scale, bias), center, variance, epsilon)
    return [y, *(full(unused.shape, number(0, x.dtype)) for unused in call.node.meta["val"][1:3])]


@handles("_native_batch_norm_legit.no_stats")
def stateless_batch_norm(
    call: TorchCall,
    x: Tensor,
    scale: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Sequence[Tensor]:
    if not training:
        raise UnsupportedError("with training=False")
    return _by_own_statistics(x, scale, bias, epsilon)[:3]


def _by_own_statistics(x: Tensor, scale: Tensor | None, bias: Tensor | None, epsilon: float) -> Sequence[Tensor]:
    center, variance = normalization.batch_statistics(x)
    inverse_deviation = elementwise(lambda v: 1 / scalar.sqrt(v + epsilon), variance)
    y = normalization.batch_norm(x, *_channel_factors(x, scale, bias), center, variance, epsilon)
    return y, center, inverse_deviation, variance
