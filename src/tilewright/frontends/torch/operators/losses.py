"""Losses whose decompositions have worse gradients than eager mode gives them."""

from __future__ import annotations

from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.frontends.torch.operators.elementwise import pointwise
from tilewright.ir import scalar
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators.reduction import mean, reduce

UNREDUCED, MEAN = 0, 1  # ATen's numbers for a loss's reduction; the third is the sum
LEAST_LOGARITHM = -100


@handles("binary_cross_entropy")
def binary_cross_entropy(call: TorchCall, x: Tensor, targets: Tensor, weights: Tensor | None, reduction: int) -> Tensor:
    """As one formula, so that a chance of exactly 0 or 1 puts no NaN in the gradient."""

    def bounded(logarithm: Expr) -> Expr:
        return scalar.where(logarithm < LEAST_LOGARITHM, LEAST_LOGARITHM, logarithm)

    def loss(chance: Expr, target: Expr, weight: Expr) -> Expr:
        return ((target - 1) * bounded(scalar.unary("log1p", -chance)) - target * bounded(scalar.log(chance))) * weight

    losses = pointwise(loss, call.dtype, x, targets, 1 if weights is None else weights)
    if reduction == UNREDUCED:
        return losses
    return mean(losses, range(losses.rank)) if reduction == MEAN else reduce(SUM, losses, range(losses.rank))
