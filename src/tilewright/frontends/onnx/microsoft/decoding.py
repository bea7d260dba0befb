"""The attention of language models: rotary positions, and a cache in which each example has a length of its own."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.frontends.onnx.microsoft.sliding import SlidingWindow
from tilewright.frontends.onnx.operators.operands import single_index
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.operators.attention import attend, attention_scores, extend_cache, merge_heads, rotate, split_heads
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank, require_shape
from tilewright.operators.views import reshape, split


@handles(
    "RotaryEmbedding",
    inputs=4,
    attributes="interleaved num_heads rotary_embedding_dim",
    is_packed_batching=0,
    scale=1.0,
)
def rotary_embedding(call: OnnxCall) -> Tensor:
    """The positions are those of every step, or else that of the first."""
    x, positions, cos, sin = call[0], call[1], call[2], call[3]
    require_rank(x, "the data", 3, 4)
    require_rank(cos, "the table of cosines", 2, 2)
    require_shape(sin, cos.shape, "the table of sines")
    covered = 2 * cos.shape[1]
    heads = x if x.rank == 4 else split_heads(x, call.attribute("num_heads", 0) or x.shape[2] // covered)
    turning = call.attribute("rotary_embedding_dim", 0) or heads.shape[3]
    require(
        scalar.eq(covered, turning) | (scalar.eq(covered, heads.shape[3]) & scalar.le(turning, covered)),
        "the tables cover {} features, but {} are to turn, in heads of {}",
        covered,
        turning,
        heads.shape[3],
    )
    cos, sin = _with_rows_of(cos, turning // 2), _with_rows_of(sin, turning // 2)
    if positions.rank == 2:
        require_broadcasts_to(positions, (heads.shape[0], heads.shape[2]), "the positions")

    def position(b: Expr, s: Expr) -> Expr:
        if positions.rank == 2:
            return scalar.cast(broadcast_read(positions, [b, s]), INDEX)
        return single_index(positions, "the first position") + s

    y = rotate(heads, cos, sin, position, call.attribute("interleaved", 0))
    return y if x.rank == 4 else merge_heads(y)


def _with_rows_of(table: Tensor, pairs: Size) -> Tensor:
    """ONNX Runtime reads a table that is wider than it needs as if the narrower rows lay end to end in it."""
    if table.shape[1] == pairs:
        return table
    return compute((table.shape[0], pairs), lambda row, pair: table[unflatten(row * pairs + pair, table.shape)])


@handles(
    "GroupQueryAttention",
    inputs=12,
    attributes="do_rotary kv_num_heads local_window_size num_heads rotary_interleaved scale sliding_window_cache "
    "smooth_softmax softcap",
    causal=1,
    k_quant_type="NONE",
    v_quant_type="NONE",
    kv_cache_bit_width=0,
    qk_output=0,
)
def group_query_attention(call: OnnxCall) -> list[Tensor]:
    """The cache keeps its length if it has room for the new steps, and else grows to the total that is given.

    A layer that shares another's cache has no keys and values of its own. Its queries are the cache's last steps.
    """
    query, key, value = _heads(call)
    (batch, shared, new, features), steps = key.shape, query.shape[2]
    require(scalar.eq(new, steps) | scalar.eq(new, 0), "there are {} new keys for {} queries", new, steps)
    require_shape(query, (batch, query.shape[1], steps, features), "the queries")
    require_shape(value, key.shape, "the values")
    empty = full((batch, shared, 0, features), scalar.const(0, key.dtype))
    past = [call[3], call[4]] if call.optional(3) or call.optional(4) else [empty, empty]
    require_rank(past[0], "the past", 4, 4)
    for x in past:
        require_shape(x, (batch, shared, past[0].shape[2], features), "the past")
    total = bind_size(single_index(call[6], "the total length"))
    require(scalar.le(steps, total), "the total length is {}, which is less than the {} new steps", total, steps)
    slides, held = call.attribute("sliding_window_cache", 0), past[0].shape[2]
    most = total if slides else scalar.minimum(scalar.maximum(total, held), held + new)
    lengths = _lengths(reshape(call[5], [batch]), most)

    def positions_before(count: Size) -> Tensor:
        # An example that is shorter than the steps is a prompt with padding after it.
        return compute([batch], lambda b: scalar.maximum(scalar.cast(lengths[b], INDEX) - count, 0))

    earlier = positions_before(steps)
    kept = earlier if new == steps else positions_before(new)
    if call.attribute("do_rotary", 0):
        position, interleaved = _positions(call, earlier, steps, total), call.attribute("rotary_interleaved", 0)
        query, key = (rotate(x, call[7], call[8], position, interleaved) for x in (query, key))
    if slides:
        window = SlidingWindow(call, held, kept)
        kept, earlier, lengths, absolute = *map(window.in_cache, (kept, earlier, lengths)), lengths
    room = as_size(held + new if slides else scalar.maximum(total, held))
    key, value = extend_cache(past[0], key, kept, room), extend_cache(past[1], value, kept, room)
    present = [window.evicted(x, absolute) for x in (key, value)] if slides else [key, value]
    scores = _masked(call, _scores(call, query, key), earlier, lengths, total)
    sinks = call.optional(11)
    if sinks is None and call.attribute("smooth_softmax", 0) == 1:
        sinks = full(query.shape[1:2], scalar.const(0, scores.dtype))
    return [merge_heads(attend(scores, value, sinks)), *present]


def _heads(call: OnnxCall) -> list[Tensor]:
    """The queries, keys and values, which may all be in the first input."""
    counts = [call.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if min(counts) < 1:
        raise ModelError(f"the numbers of heads must be positive, but are {counts[:2]}")
    if call.optional(1) is None:
        return split(split_heads(call[0], sum(counts)), 1, counts)
    return [split_heads(call[position], count) for position, count in enumerate(counts)]


def _lengths(last: Tensor, most: Size) -> Tensor:
    """Of each example, with the new steps, from its last position."""

    def length(b: Expr) -> Expr:
        position = scalar.cast(last[b], INDEX)
        failure = scalar.fail("seqlens_k is negative, or more than the cache and the new steps hold", INDEX)
        return scalar.where(scalar.within(position, most), position + 1, failure)

    return compute(last.shape, length)


def _positions(call: OnnxCall, kept: Tensor, steps: Size, total: Size) -> Callable[[Expr, Expr], Expr]:
    """Where positions are given, a first prompt counts on from the first of them."""
    if (given := call.optional(9)) is None:
        return lambda b, s: scalar.cast(kept[b], INDEX) + s
    require_shape(given, (kept.shape[0], steps), "the positions")
    return lambda b, s: scalar.where(
        scalar.eq(steps, total), scalar.cast(given[0, 0], INDEX) + s, scalar.cast(given[b, s], INDEX)
    )


def _scores(call: OnnxCall, query: Tensor, key: Tensor) -> Tensor:
    scores, cap = attention_scores(query, key, call.attribute("scale", 0) or None), call.attribute("softcap", 0)
    return elementwise(lambda v: scalar.tanh(v / cap) * cap, scores) if cap > 0 else scores


def _masked(call: OnnxCall, scores: Tensor, kept: Tensor, lengths: Tensor, total: Size) -> Tensor:
    """A step sees the keys up to its own, or a window of them. Padding sees what the last real step does."""
    window = call.attribute("local_window_size", -1)
    if window == 0:
        raise ModelError("the window must hold at least one key")
    if (bias := call.optional(10)) is not None:
        require_rank(bias, "the attention bias", 4, 4)
        require(scalar.le(total, bias.shape[3]), "the attention bias has {} keys of {}", bias.shape[3], total)
        require_broadcasts_to(bias, (*scores.shape[:3], bias.shape[3]), "the attention bias")
        bias = cast(bias, scores.dtype)

    def element(b: Expr, h: Expr, s: Expr, j: Expr) -> Expr:
        own = scalar.minimum(scalar.cast(kept[b], INDEX) + s, scalar.cast(lengths[b], INDEX) - 1)
        score = scores[b, h, s, j]
        if bias is not None:
            score += scalar.where(j < bias.shape[3], broadcast_read(bias, [b, h, s, j]), 0)
        return scalar.where((j <= own) & (j > own - window) if window > 0 else j <= own, score, -math.inf)

    return compute(scores.shape, element)
