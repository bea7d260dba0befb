"""Softmax, the norms, and the losses built on them."""

from __future__ import annotations

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import numeric_type
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.graph import Tensor
from tilewright.operators import losses, normalization, reduction
from tilewright.operators.elementwise import cast, widened
from tilewright.operators.sizes import normalize_axis

MASKED_SOFTMAX = "tilewright::MaskedSoftmax"  # stands for Softmax in the body of Attention

_SOFTMAXES = {"Softmax": normalization.softmax, "LogSoftmax": normalization.log_softmax, "Hardmax": reduction.hardmax}


def _axes_from(call: OnnxCall, default: int) -> range:
    return range(normalize_axis(call.attribute("axis", default), call[0].rank), call[0].rank)


def _epsilon(call: OnnxCall) -> float:
    return float(call.attribute("epsilon", 1e-5))


@handles(*_SOFTMAXES)
def softmax(call: OnnxCall) -> Tensor:
    axes = _axes_from(call, -1)[:1] if call.opset >= 13 else _axes_from(call, 1)
    return _SOFTMAXES[call.operator](call[0], axes)


@handles(MASKED_SOFTMAX)
def masked_softmax(call: OnnxCall) -> Tensor:
    return normalization.masked_softmax(call[0], [call.attribute("axis", -1)])


@handles("LayerNormalization")
def layer_norm(call: OnnxCall) -> list[Tensor]:
    y, *statistics = normalization.standardize(call[0], _axes_from(call, -1), _epsilon(call))
    stash = numeric_type(call, "stash_type", FLOAT32)
    y = cast(normalization.affine(y, call[1], call.optional(2)), call[0].dtype)
    return [y, *(cast(statistic, stash) for statistic in statistics)]


@handles("RMSNormalization")
def rms_norm(call: OnnxCall) -> Tensor:
    return normalization.rms_norm(call[0], call[1], _axes_from(call, -1), _epsilon(call))


@handles("BatchNormalization")
def batch_norm(call: OnnxCall) -> list[Tensor]:
    x, scale, bias, center, variance = call.tensors
    if not (call.attribute("training_mode", 0) if call.opset >= 14 else any(call.wanted[1:])):
        return [normalization.batch_norm(x, scale, bias, center, variance, _epsilon(call))]
    latest = normalization.batch_statistics(x, scale.rank)
    running = [
        normalization.moving_average(old, new, call.attribute("momentum", 0.9))
        for old, new in zip((center, variance), latest, strict=True)
    ]
    y = normalization.batch_norm(x, scale, bias, *latest, _epsilon(call))
    return [y, *running, *(cast(statistic, x.dtype) for statistic in latest)]


@handles("InstanceNormalization")
def instance_norm(call: OnnxCall) -> Tensor:
    return normalization.instance_norm(call[0], call[1], call[2], _epsilon(call))


@handles("GroupNormalization")
def group_norm(call: OnnxCall) -> Tensor:
    groups = call.attribute("num_groups")
    return normalization.group_norm(call[0], call[1], call[2], groups, _epsilon(call), per_group=call.opset < 21)


@handles("MeanVarianceNormalization")
def mean_variance_norm(call: OnnxCall) -> Tensor:
    """Before opset 9 the operator was experimental, and had two flags in place of its axes."""
    x = call[0]
    axes = call.attribute("axes", [0, 1, 2, 3] if call.attribute("across_channels", 0) else [0, 2, 3]) or range(x.rank)
    if not call.attribute("normalize_variance", 1):
        return widened(scalar.sub, x, reduction.mean(cast(x, x.dtype.working), axes, keep=True))
    return normalization.mean_variance_norm(x, axes, call.attribute("epsilon", 1e-9))


@handles("LpNormalization")
def lp_norm(call: OnnxCall) -> Tensor:
    return normalization.lp_norm(call[0], call.attribute("axis", -1), call.attribute("p", 2))


@handles("LRN")
def local_response_norm(call: OnnxCall) -> Tensor:
    alpha, beta, bias = call.attribute("alpha", 1e-4), call.attribute("beta", 0.75), call.attribute("bias", 1.0)
    return normalization.local_response_norm(call[0], call.attribute("size"), alpha, beta, bias)


def _loss(call: OnnxCall, scores: Tensor) -> Tensor:
    ignored, combined = call.attribute("ignore_index", None), call.attribute("reduction", "mean")
    return losses.negative_log_likelihood(scores, call[1], call.optional(2), ignored, combined)


@handles("NegativeLogLikelihoodLoss")
def negative_log_likelihood(call: OnnxCall) -> Tensor:
    return _loss(call, call[0])


@handles("SoftmaxCrossEntropyLoss")
def cross_entropy(call: OnnxCall) -> list[Tensor]:
    dtype = call[0].dtype
    scores = normalization.log_softmax(cast(call[0], dtype.working), [1])
    return [cast(_loss(call, scores), dtype), cast(scores, dtype)]
