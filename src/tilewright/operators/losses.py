"""Losses."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import FALSE, Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, same_size


def negative_log_likelihood(
    scores: Tensor, labels: Tensor, weights: Tensor | None = None, ignored: int | None = None, reduction: str = "mean"
) -> Tensor:
    """Scores are log-probabilities, [batch, classes, ...]. The reduction is "none", "sum" or a weighted "mean"."""
    if reduction not in ("none", "sum", "mean"):
        raise ModelError(f"the reduction must be none, sum or mean, but is {reduction!r}")
    require_rank(scores, "the scores", 2)
    require_rank(labels, "the labels", scores.rank - 1, scores.rank - 1)
    batch, classes, *rest = scores.shape
    shape = [same_size(a, b, "the labels and the scores") for a, b in zip(labels.shape, (batch, *rest), strict=True)]
    if weights is not None:
        require_rank(weights, "the weights", 1, 1)
        same_size(weights.shape[0], classes, "the weights and the classes")
    wide = cast(scores, scores.dtype.working)

    def weighted(value: Callable[[list[Expr]], Expr]) -> Tensor:
        def element(*i: Expr) -> Expr:
            label = scalar.cast(labels[i], INDEX)
            found = value([i[0], label, *i[1:]]) * (1 if weights is None else scalar.cast(weights[label], wide.dtype))
            unknown = scalar.fail("a label is negative, or not below the number of classes", wide.dtype)
            skipped = FALSE if ignored is None else scalar.eq(label, ignored)
            return scalar.where(skipped, 0, scalar.where(scalar.within(label, classes), found, unknown))

        return compute(shape, element)

    loss = weighted(lambda at: -wide[at])
    if reduction != "none":
        loss = reduce(SUM, loss, range(labels.rank))
    if reduction == "mean":
        shares = weighted(lambda _: scalar.const(1, wide.dtype))
        loss = elementwise(scalar.div, loss, reduce(SUM, shares, range(labels.rank)))
    return cast(loss, scores.dtype)
