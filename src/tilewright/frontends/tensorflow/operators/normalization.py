"""Softmax, the norms and cross entropy."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.operators.geometry import channel_axis
from tilewright.ir import scalar
from tilewright.ir.dtypes import INT64
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import normalization
from tilewright.operators.creation import one_hot
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.losses import negative_log_likelihood
from tilewright.operators.reduction import reduce, sum_of_squares
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import move_axis


@handles("Softmax")
def softmax(call: TfCall) -> Tensor:
    return normalization.softmax(call[0], [-1])


@handles("LogSoftmax")
def log_softmax(call: TfCall) -> Tensor:
    return normalization.log_softmax(call[0], [-1])


@handles("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3")
def batch_norm(call: TfCall) -> list[Tensor]:
    """Gives the running mean and variance too, but not the outputs that only its gradient reads."""
    channels, share = channel_axis(call), call.attribute("exponential_avg_factor")
    x, (scale, bias, mean, variance) = move_axis(call[0], channels, 1), call.tensors[1:]
    running = [mean, variance]
    if call.attribute("is_training"):
        mean, variance = normalization.batch_statistics(x)
        count = scalar.cast(scalar.product([x.shape[0], *x.shape[2:]]), variance.dtype)
        latest = [mean, elementwise(lambda v: v * count / scalar.maximum(count - 1, 1), variance)]
        if share != 1:
            latest = [
                normalization.moving_average(old, new, 1 - share) for old, new in zip(running, latest, strict=True)
            ]
        running = latest
    y = normalization.batch_norm(x, scale, bias, mean, variance, call.attribute("epsilon"))
    return [move_axis(y, 1, channels), *running]


@handles("LRN")
def local_response_norm(call: TfCall) -> Tensor:
    """Here alpha scales the sum of the squares, and not their mean."""
    size = 2 * call.attribute("depth_radius") + 1
    alpha, beta, bias = (call.attribute(name) for name in ("alpha", "beta", "bias"))
    return move_axis(
        normalization.local_response_norm(move_axis(call[0], -1, 1), size, alpha * size, beta, bias), 1, -1
    )


@handles("L2Loss")
def half_sum_of_squares(call: TfCall) -> Tensor:
    return elementwise(lambda v: v / 2, sum_of_squares(call[0], range(call[0].rank)))


@handles("SoftmaxCrossEntropyWithLogits")
def cross_entropy(call: TfCall) -> list[Tensor]:
    """Here and below, the second output is the gradient of the first."""
    logits, labels = call.tensors
    terms = elementwise(lambda log, label: -log * label, normalization.log_softmax(logits, [-1]), labels)
    return [reduce(SUM, terms, [-1]), elementwise(scalar.sub, normalization.softmax(logits, [-1]), labels)]


@handles("SparseSoftmaxCrossEntropyWithLogits")
def sparse_cross_entropy(call: TfCall) -> list[Tensor]:
    logits, labels = call[0], cast(call[1], INT64)
    require_rank(logits, "the logits", 2, 2)
    loss = negative_log_likelihood(normalization.log_softmax(logits, [-1]), labels, reduction="none")
    hot = one_hot(labels, logits.shape[1], -1, scalar.const(0, logits.dtype), scalar.const(1, logits.dtype))
    return [loss, elementwise(scalar.sub, normalization.softmax(logits, [-1]), hot)]
