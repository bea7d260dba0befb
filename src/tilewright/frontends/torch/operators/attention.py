"""Scaled dot-product attention, as its definition: the schedule makes one kernel of it."""

from __future__ import annotations

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import TorchCall, handles, number
from tilewright.ir.graph import Tensor
from tilewright.ir.random import new_key
from tilewright.operators import linalg, normalization, random, reduction
from tilewright.operators.attention import for_each_head, masked, scaled_products
from tilewright.operators.elementwise import cast, elementwise


def attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, is_causal: bool, scale: float | None
) -> list[Tensor]:
    """The result, and the logarithm of the sum that normalises each of its rows."""
    scores = scaled_products(query, _shared(key, query), scale, is_causal)
    if mask is not None:
        scores = masked(scores, mask)
    weights = (normalization.softmax if mask is None else normalization.masked_softmax)(scores, [-1])
    if dropout == 1:
        weights = elementwise(lambda v: v * 0, weights)
    elif dropout:
        weights, _ = random.dropout(weights, number(dropout), new_key(None))
    return [linalg.matmul(weights, cast(_shared(value, query), scores.dtype)), reduction.log_sum_exp(scores, [-1])]


def _shared(x: Tensor, query: Tensor) -> Tensor:
    """Heads that are absent or single broadcast, as in any matmul."""
    broadcasts = min(x.rank, query.rank) < 3 or 1 in (x.shape[-3], query.shape[-3])
    return x if broadcasts else for_each_head(x, query.shape[-3])


@handles("scaled_dot_product_attention")
def attention(
    call: TorchCall,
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
    call: TorchCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    is_causal: bool,
    attn_mask: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    if dropout:  # `torch.compile` comes this way, and its draws must be PyTorch's own
        raise UnsupportedError("with dropout")
    return attend(query, key, value, attn_mask, dropout, is_causal, scale)
