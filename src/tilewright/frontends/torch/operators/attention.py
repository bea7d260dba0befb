"""Scaled dot-product attention, as its definition: the schedule makes one kernel of it."""

from __future__ import annotations

import math

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import Call, handles, number
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import BOOL, FLOAT64
from tilewright.ir.graph import Tensor
from tilewright.ops import linalg, normalization, reduction, views
from tilewright.ops.elementwise import cast, elementwise


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> list[Tensor]:
    """The result, and the logarithm of the sum that normalises each of its rows."""
    if dropout:
        raise UnsupportedError("with dropout: call .eval() on the module")
    query, key, value = (cast(x, x.dtype.working) for x in (query, _shared(key, query), _shared(value, query)))
    factor = number(1 / scalar.sqrt(number(query.shape[-1], FLOAT64)) if scale is None else scale, query.dtype)
    products = linalg.matmul(query, views.move_axis(key, -1, -2))
    scores = compute(
        products.shape, lambda *i: scalar.where(i[-1] <= i[-2] if is_causal else True, products[i] * factor, -math.inf)
    )
    if mask is not None:
        if mask.dtype is BOOL:
            mask = elementwise(lambda seen: scalar.where(seen, number(0, query.dtype), -math.inf), mask)
        scores = elementwise(scalar.add, scores, cast(mask, query.dtype))
    weights = (normalization.softmax if mask is None else normalization.masked_softmax)(scores, [-1])
    return [linalg.matmul(weights, value), reduction.log_sum_exp(scores, [-1])]


def _shared(x: Tensor, query: Tensor) -> Tensor:
    """Keys or values for each head of the query, where several of those share one."""
    if min(x.rank, query.rank) < 3 or 1 in (x.shape[-3], query.shape[-3]) or x.shape[-3] == query.shape[-3]:
        return x
    heads = query.shape[-3]
    group = heads // x.shape[-3]
    return compute([*x.shape[:-3], heads, *x.shape[-2:]], lambda *i: x[[*i[:-3], i[-3] // group, *i[-2:]]])


@handles("scaled_dot_product_attention")
def attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    return attend(query, key, value, mask, dropout, is_causal, scale)[0]


@handles("_scaled_dot_product_flash_attention_for_cpu")
def flash_attention(
    call: Call,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    return attend(query, key, value, attn_mask, dropout, is_causal, scale)
