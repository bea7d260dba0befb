"""The attention of language models, over a cache in which each example has a length of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.cache_formats import cache_format
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.frontends.onnx.microsoft.sliding import SlidingWindow
from tilewright.frontends.onnx.operators.operands import single_index
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.attention import (
    attention_scores,
    attention_weights,
    extend_cache,
    merge_heads,
    rotate,
    split_heads,
    weighted_values,
)
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.normalization import rms_norm
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank, require_shape
from tilewright.operators.views import Span, reshape, split, take_spans

# The numbers of GroupQueryAttention's inputs, after the queries, keys and values.
_PAST_KEY, _PAST_VALUE, _LAST_POSITIONS, _TOTAL, _COS, _SIN, _POSITIONS, _BIAS, _SINKS = range(3, 12)
_KEY_SCALE, _VALUE_SCALE, _QUERY_NORM, _KEY_NORM, _QUERY_LENGTHS = range(12, 17)
_BEFORE_SOFTMAX, _AFTER_SOFTMAX = 1, 2  # the values of `qk_output`


class CachedStep(NamedTuple):
    """A call's new steps, once their keys and values have joined the cache."""

    query: Tensor
    key: Tensor  # the real values of the cache's rows, with the new ones among them
    value: Tensor
    present: list[Tensor]  # the keys and values to keep for the next call
    starts: Tensor  # for each example, the row of its first query
    ends: Tensor  # and the number of its rows
    total: Size  # of the positions so far, in the longest example
    window: SlidingWindow | None  # if a row's number is not its position

    def own_row(self, b: Expr, s: Expr) -> Expr:
        """Of a query. Padding stands at the last real step."""
        return scalar.minimum(scalar.cast(self.starts[b], INDEX) + s, scalar.cast(self.ends[b], INDEX) - 1)


@handles(
    "GroupQueryAttention",
    inputs=17,
    attributes="causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads local_window_size "
    "num_heads q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved scale sliding_window_cache smooth_softmax "
    "softcap v_quant_type",
)
def group_query_attention(call: OnnxCall) -> list[Tensor | None]:
    step = cached_step(call)
    scores = masked_scores(call, step)
    sinks = call.optional(_SINKS)
    if sinks is None and call.attribute("smooth_softmax", 0) == 1:
        sinks = full(step.query.shape[1:2], scalar.const(0, scores.dtype))
    weights = attention_weights(scores, sinks)
    y = merge_heads(weighted_values(weights, step.value))
    return [y, *step.present, _shown_scores(call, step, scores, weights) if call.wants(3) else None]


def cached_step(call: OnnxCall) -> CachedStep:
    """The cache keeps its length if it has room for the new steps, and else grows to the total that is given.

    A layer that shares another's cache has no keys and values of its own. Its queries are the cache's last steps.
    """
    query, key, value = _heads(call)
    (batch, _, new, features), steps = key.shape, query.shape[2]
    require(scalar.eq(new, steps) | scalar.eq(new, 0), "there are {} new keys for {} queries", new, steps)
    require_shape(query, (batch, query.shape[1], steps, features), "the queries")
    require_shape(value, key.shape, "the values")
    held = _rows_held(call)
    total = bind_size(single_index(call[_TOTAL], "the total length"))
    slides = call.attribute("sliding_window_cache", 0)
    most = total if slides else scalar.minimum(scalar.maximum(total, held), held + new)
    lengths = _lengths(reshape(call[_LAST_POSITIONS], [batch]), most)

    if call.optional(_QUERY_LENGTHS) is None:
        require(scalar.le(steps, total), "the total length is {}, which is less than the {} new steps", total, steps)
        earlier = _positions_before(lengths, steps)
        kept = earlier if new == steps else _positions_before(lengths, new)
    else:
        require(scalar.eq(new, steps), "query_seqlens needs a key for each of {} queries, but has {}", steps, new)
        kept = earlier = _positions_before_chunk(call, lengths, steps, total if slides else held)
    if call.optional(_QUERY_NORM) or call.optional(_KEY_NORM):
        query = _normalized(call, query, call[_QUERY_NORM], "q_norm_epsilon")
        key = _normalized(call, key, call[_KEY_NORM], "k_norm_epsilon")
    if call.attribute("do_rotary", 0):
        position, interleaved = (
            _positions(call, earlier, lengths, steps, total),
            call.attribute("rotary_interleaved", 0),
        )
        query, key = (rotate(x, call[_COS], call[_SIN], position, interleaved) for x in (query, key))

    window, starts, ends = None, earlier, lengths
    if slides:
        window = SlidingWindow(call, held, kept)
        kept, starts, ends = map(window.in_cache, (kept, earlier, lengths))
    room = as_size(held + new if slides else scalar.maximum(total, held))

    def joined(x: Tensor, past: Tensor | None, attribute: str, scale: Tensor | None) -> tuple[Tensor, Tensor]:
        """Returns the real values to attend to, and the cache to keep."""
        form = cache_format(call, attribute, x, past, scale)
        rows = form.encoded(x)
        shape = (*rows.shape[:2], held, rows.shape[3])
        past = past or full(shape, scalar.const(0, rows.dtype))
        require_shape(past, shape, "the past")
        cache = extend_cache(past, rows, kept, room)
        return form.decoded(cache), cache if window is None else window.evicted(cache, lengths)

    key, present_key = joined(key, call.optional(_PAST_KEY), "k_quant_type", call.optional(_KEY_SCALE))
    value, present_value = joined(value, call.optional(_PAST_VALUE), "v_quant_type", call.optional(_VALUE_SCALE))
    return CachedStep(query, key, value, [present_key, present_value], starts, ends, total, window)


def _heads(call: OnnxCall) -> list[Tensor]:
    """The queries, keys and values, which may all be in the first input."""
    counts = [call.attribute(name) for name in ("num_heads", "kv_num_heads", "kv_num_heads")]
    if min(counts) < 1:
        raise ModelError(f"the numbers of heads must be positive, but are {counts[:2]}")
    if call.optional(1) is None:
        return split(split_heads(call[0], sum(counts)), 1, counts)
    return [split_heads(call[position], count) for position, count in enumerate(counts)]


def _rows_held(call: OnnxCall) -> Size:
    if call.optional(_PAST_KEY) is None and call.optional(_PAST_VALUE) is None:
        return 0
    for past in (call[_PAST_KEY], call[_PAST_VALUE]):
        require_rank(past, "the past", 4, 4)
    return call[_PAST_KEY].shape[2]


def _lengths(last: Tensor, most: Size) -> Tensor:
    """Of each example, with the new steps, from its last position."""

    def length(b: Expr) -> Expr:
        position = scalar.cast(last[b], INDEX)
        failure = scalar.fail("seqlens_k is negative, or more than the cache and the new steps hold", INDEX)
        return scalar.where(scalar.within(position, most), position + 1, failure)

    return compute(last.shape, length)


def _positions_before(lengths: Tensor, count: Size) -> Tensor:
    """An example that is shorter than the steps is a prompt with padding after it."""
    return compute(lengths.shape, lambda b: scalar.maximum(scalar.cast(lengths[b], INDEX) - count, 0))


def _positions_before_chunk(call: OnnxCall, lengths: Tensor, steps: Size, most: Size) -> Tensor:
    """Where `query_seqlens` says how many of each example's steps are not padding."""
    counts = reshape(call[_QUERY_LENGTHS], lengths.shape)

    def before(b: Expr) -> Expr:
        count = scalar.cast(counts[b], INDEX)
        earlier = scalar.cast(lengths[b], INDEX) - count
        failure = scalar.fail("query_seqlens does not fit the new steps, seqlens_k and the cache", INDEX)
        return scalar.where(scalar.within(count, steps + 1) & scalar.within(earlier, most + 1), earlier, failure)

    return compute(lengths.shape, before)


def _normalized(call: OnnxCall, x: Tensor, scale: Tensor, attribute: str) -> Tensor:
    require_shape(scale, x.shape[3:], "the scale of a norm")
    return cast(rms_norm(x, scale, [-1], call.attribute(attribute, call.attribute("qk_norm_epsilon", 1e-6))), x.dtype)


def _positions(
    call: OnnxCall, earlier: Tensor, lengths: Tensor, steps: Size, total: Size
) -> Callable[[Expr, Expr, Expr], Expr]:
    """The rows of the tables of angles. Where positions are given, a first prompt counts on from the first of them."""
    given, is_chunk = call.optional(_POSITIONS), call.optional(_QUERY_LENGTHS) is not None
    if given is not None:
        require_shape(given, (earlier.shape[0], steps), "the positions")

    def position(b: Expr, s: Expr, _: Expr) -> Expr:
        if given is None:
            own = scalar.cast(earlier[b], INDEX) + s
            # A chunk's padding may run past the end of the tables.
            return scalar.minimum(own, scalar.cast(lengths[b], INDEX) - 1) if is_chunk else own
        own = scalar.cast(given[b, s], INDEX)
        return own if is_chunk else scalar.where(scalar.eq(steps, total), scalar.cast(given[0, 0], INDEX) + s, own)

    return position


def masked_scores(call: OnnxCall, step: CachedStep) -> Tensor:
    """A step sees the keys up to its own, or a window of them, or with `causal=0` all that its example has."""
    window, is_causal = call.attribute("local_window_size", -1), call.attribute("causal", 1)
    if window == 0:
        raise ModelError("the window must hold at least one key")
    if window > 0 and not is_causal:
        raise ModelError("only causal attention can have a window")
    scores = attention_scores(step.query, step.key, call.attribute("scale", 0) or None)
    if (cap := call.attribute("softcap", 0)) > 0:
        scores = elementwise(lambda v: scalar.tanh(v / cap) * cap, scores)
    if (bias := call.optional(_BIAS)) is not None:
        require_rank(bias, "the attention bias", 4, 4)
        require(scalar.le(step.total, bias.shape[3]), "the attention bias has {} keys of {}", bias.shape[3], step.total)
        require_broadcasts_to(bias, (*scores.shape[:3], bias.shape[3]), "the attention bias")
        bias = cast(bias, scores.dtype)

    def element(b: Expr, h: Expr, s: Expr, j: Expr) -> Expr:
        last = step.own_row(b, s) if is_causal else scalar.cast(step.ends[b], INDEX) - 1
        score = scores[b, h, s, j]
        if bias is not None:
            position = j if step.window is None else step.window.position(b, j)
            score += scalar.where(position < bias.shape[3], broadcast_read(bias, [b, h, s, position]), 0)
        return scalar.where((j <= last) & (j > last - window) if window > 0 else j <= last, score, -math.inf)

    return compute(scores.shape, element)


def _shown_scores(call: OnnxCall, step: CachedStep, scores: Tensor, weights: Tensor) -> Tensor:
    """The output `output_qk`, which is zero for a key that the query does not see."""
    if (stage := call.attribute("qk_output", 0)) not in (_BEFORE_SOFTMAX, _AFTER_SOFTMAX):
        raise ModelError(f"the output output_qk needs a qk_output of 1 or 2, not {stage}")
    if step.window is not None:
        raise UnsupportedError("the output output_qk is not supported with a sliding cache")
    shown = weights
    if stage == _BEFORE_SOFTMAX:
        shown = elementwise(lambda v: scalar.where(scalar.eq(v, -math.inf), 0, v), scores)
    return cast(take_spans(shown, {3: Span(0, step.total)}), step.query.dtype)
