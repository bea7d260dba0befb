"""Attention whose keys and values, if it has earlier ones, have one length for the whole batch."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus
from tilewright.frontends.onnx.microsoft.quantized import real_product
from tilewright.frontends.onnx.operators.operands import single_index
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require, scatter
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.operators import linalg
from tilewright.operators.attention import attend, attention_scores, merge_heads, split_heads
from tilewright.operators.conversion import saturated
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.joining import concat, stack
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank, require_shape, same_size
from tilewright.operators.views import Span, split, squeeze, take_spans, unsqueeze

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


@handles("MultiHeadAttention", inputs=9, attributes=_COMMON)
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
    filled = call.optional(8)
    cache = _appended(past, key, value) if filled is None or not past else _written(past, key, value, filled)
    y, scores = _attention(call, query, cache, call.optional(4), call.optional(5))
    # ONNX Runtime shows a key that lies ahead of its query as the lowest finite score.
    return [y, *cache.present, elementwise(lambda score: saturated(score, y.dtype), scores)]


@handles(
    "DecoderMaskedMultiHeadAttention",
    inputs=11,
    attributes="mask_filter_value num_heads output_qk past_present_share_buffer scale",
)
def decoder_attention(call: OnnxCall) -> list[Tensor]:
    """MultiHeadAttention for one token, with its inputs in another order."""
    mask, attention_bias, past_key, past_value, filled, _, beams, bias = map(call.optional, range(3, 11))
    if beams is not None:
        raise UnsupportedError("the input cache_indirection is not supported")
    if past_key is not None and not (filled and call.attribute("past_present_share_buffer", 0)):
        raise ModelError("a past needs past_present_share_buffer=1 and past_sequence_length")
    if call.optional(1) is None:
        raise UnsupportedError("queries, keys and values that are packed into one tensor are not supported")
    operands = [call[0], call[1], call[2], bias, mask, attention_bias, past_key, past_value, filled]
    return multi_head_attention(replace(call, inputs=list(operands)))


class _Cache(NamedTuple):
    key: Tensor  # all that the queries attend to
    value: Tensor
    earlier: Size  # how many of them come from the past
    present: list[Tensor]  # the keys and values for the next call


def _appended(past: list[Tensor], key: Tensor, value: Tensor) -> _Cache:
    if past:
        key, value = concat([past[0], key], 2), concat([past[1], value], 2)
    return _Cache(key, value, past[0].shape[2] if past else 0, [key, value])


def _written(past: list[Tensor], key: Tensor, value: Tensor, filled: Tensor) -> _Cache:
    """The past is a buffer of a fixed length, and the new rows go after those that are `filled`."""
    earlier = bind_size(single_index(filled, "the length of the past"))

    def with_rows(buffer: Tensor, new: Tensor) -> Tensor:
        require_rank(buffer, "the past", 4, 4)
        batch, heads, steps, features = new.shape
        room = buffer.shape[2]
        require_shape(buffer, (batch, heads, room, features), "the past")
        require(scalar.le(earlier + steps, room), "a cache of {} cannot hold {} positions", room, earlier + steps)
        return scatter(buffer, new.shape, lambda b, h, s, f: ([b, h, earlier + s, f], new[b, h, s, f], TRUE))

    present, used = [with_rows(past[0], key), with_rows(past[1], value)], {2: Span(0, earlier + key.shape[2])}
    same_size(key.shape[2], value.shape[2], "the numbers of keys and of values")
    return _Cache(take_spans(present[0], used), take_spans(present[1], used), earlier, present)


def _self_attention(
    call: OnnxCall, projected: Tensor, mask: Tensor | None, past: Tensor | None, bias: Tensor | None
) -> list[Tensor]:
    """The past and the present stack keys and values along a first axis."""
    require_rank(projected, "the data", 3, 3)
    widths = call.attribute("qkv_hidden_sizes", None) or [projected.shape[-1] // 3] * 3
    query, key, value = (split_heads(x, call.attribute("num_heads")) for x in split(projected, -1, widths))
    cache = _appended([] if past is None else [squeeze(x, [0]) for x in split(past, 0, [1, 1])], key, value)
    y, _ = _attention(call, query, cache, mask, bias)
    return [y, stack(cache.present, 0)] if call.wants(1) else [y]


def _attention(
    call: OnnxCall, query: Tensor, cache: _Cache, mask: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The result, and the scores before the softmax."""
    scores = plus(attention_scores(query, cache.key, call.attribute("scale", 0) or None), bias, "the attention bias")
    if mask is not None:
        scores = plus(scores, _penalties(mask, scores, call.attribute("mask_filter_value", -10000.0)), "the mask")
    if call.attribute("unidirectional", 0):
        scores = _causal(scores, cache.earlier)
    return merge_heads(attend(scores, cache.value)), scores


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
