"""Attention whose keys and values, if it has earlier ones, grow by concatenation."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus
from tilewright.frontends.onnx.microsoft.quantized import real_product
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import linalg
from tilewright.operators.attention import attend, attention_scores, merge_heads, split_heads
from tilewright.operators.elementwise import cast
from tilewright.operators.joining import concat, stack
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank
from tilewright.operators.views import split, squeeze, unsqueeze

_COMMON = "mask_filter_value num_heads scale unidirectional"


@handles(
    "Attention",
    inputs=6,
    attributes=f"{_COMMON} qkv_hidden_sizes",
    do_rotary=0,
    rotary_embedding_dim=0,
    past_present_share_buffer=0,
)
def attention(call: OnnxCall) -> list[Tensor]:
    projected = plus(linalg.matmul(call[0], call[1]), call.optional(2))
    return _self_attention(call, projected, call.optional(3), call.optional(4), call.optional(5))


@handles("QAttention", inputs=9, attributes=_COMMON, do_rotary=0, past_present_share_buffer=0)
def quantized_attention(call: OnnxCall) -> list[Tensor]:
    projected = plus(real_product(call[0], call[3], call.optional(6), call[1], call[4], call.optional(7)), call[2])
    return _self_attention(call, cast(projected, call[2].dtype), call.optional(5), call.optional(8), None)


@handles("MultiHeadAttention", inputs=8, attributes=_COMMON)
def multi_head_attention(call: OnnxCall) -> list[Tensor]:
    """Keys and values of rank 4 are in heads already, and have had their bias."""
    if call[0].rank == 5 or call[1].rank == 5:
        raise UnsupportedError("queries, keys and values that are packed into one tensor are not supported")
    heads, operands = call.attribute("num_heads"), [call[0], call[1], call[2]]
    widths = [x.shape[1] * x.shape[3] if x.rank == 4 else x.shape[-1] for x in operands]
    biases = [None] * 3 if call.optional(3) is None else split(call[3], 0, widths)
    query, key, value = (
        x if x.rank == 4 else split_heads(plus(x, bias), heads) for x, bias in zip(operands, biases, strict=True)
    )
    past = [call[6], call[7]] if call.optional(6) or call.optional(7) else []
    return _attention(call, query, key, value, past, call.optional(4), call.optional(5))


def _self_attention(
    call: OnnxCall, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The past and the present stack keys and values along a first axis."""
    require_rank(projected, "the data", 3, 3)
    widths = call.attribute("qkv_hidden_sizes", None) or [projected.shape[-1] // 3] * 3
    query, key, value = (split_heads(x, call.attribute("num_heads")) for x in split(projected, -1, widths))
    earlier = [] if past is None else [squeeze(x, [0]) for x in split(past, 0, [1, 1])]
    y, *present = _attention(call, query, key, value, earlier, mask, bias)
    return [y, stack(present, 0)] if call.wants(1) else [y]


def _attention(
    call: OnnxCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past: list[Tensor],
    mask: Tensor | None,
    bias: Tensor | None,
) -> list[Tensor]:
    """The result, and all the keys and values."""
    earlier: Size = 0
    if past:
        key, value, earlier = concat([past[0], key], 2), concat([past[1], value], 2), past[0].shape[2]
    scores = plus(attention_scores(query, key, call.attribute("scale", 0) or None), bias, "the attention bias")
    if mask is not None:
        scores = plus(scores, _penalties(mask, scores, call.attribute("mask_filter_value", -10000.0)), "the mask")
    if call.attribute("unidirectional", 0):
        scores = _causal(scores, earlier)
    return [merge_heads(attend(scores, value)), key, value]


def _causal(scores: Tensor, earlier: Size) -> Tensor:
    """A lone query sees every key."""
    queries, keys = scores.shape[2], scores.shape[3] - earlier
    is_lone = scalar.eq(queries, 1)
    require(
        is_lone | scalar.eq(queries, keys), "unidirectional attention has {} queries for {} new keys", queries, keys
    )
    return compute(scores.shape, lambda *i: scalar.where(is_lone | (i[3] <= i[2] + earlier), scores[i], -math.inf))


def _penalties(mask: Tensor, scores: Tensor, penalty: float) -> Tensor:
    """What a mask adds to the scores: positive elements mark the keys to see, for all the queries or for each."""
    batch, _, queries, keys = scores.shape
    if not mask.dtype.is_integer:
        raise ModelError(f"the mask must hold integers, not {mask.dtype}")
    if mask.rank not in (1, 2, 3):
        raise UnsupportedError(f"a mask of rank {mask.rank} is not supported")
    if mask.rank == 1:
        is_seen = _between_bounds(mask, batch)
    else:
        marks = unsqueeze(mask, [1]) if mask.rank == 2 else mask
        require_broadcasts_to(marks, (batch, queries, keys), "the mask")
        is_seen = lambda *i: broadcast_read(marks, i) > 0  # noqa: E731
    shape, nothing = (batch, 1, queries if mask.rank == 3 else 1, keys), scalar.const(0, scores.dtype)
    return compute(shape, lambda b, _, i, j: scalar.where(is_seen(b, i, j), nothing, penalty))


def _between_bounds(mask: Tensor, batch: Size) -> Callable[..., Expr]:
    """A vector holds where the keys of each example end, and then perhaps where they start."""
    has_starts = scalar.eq(mask.shape[0], 2 * batch)
    require(
        scalar.eq(mask.shape[0], batch) | has_starts,
        "a mask of rank 1 must have one or two elements for each of {} examples, but has {}",
        batch,
        mask.shape[0],
    )

    def is_seen(b: Expr, _: Expr, j: Expr) -> Expr:
        start = scalar.where(has_starts, scalar.cast(mask[batch + b], INDEX), 0)
        return (j >= start) & (j < scalar.cast(mask[b], INDEX))

    return is_seen
