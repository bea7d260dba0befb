"""The layers that stand in for attention with a state of a fixed size: linear attention, and a causal convolution."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, total
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.operators.attention import for_each_head
from tilewright.operators.convolution import add_channel_bias
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.iteration import Track, scan
from tilewright.operators.joining import concat
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank, require_shape
from tilewright.operators.views import Span, take_spans
from tilewright.operators.windows import Window

_POSITIONS = Track(axis=2)


def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    decay: Tensor | None,
    rate: Tensor | None,
    *,
    keep_history: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the results, the last state, and if asked the state after each position, as [batch, positions, ...].

    Data is [batch, heads, positions, features]. Each head of the values has a matrix S for its state, of
    [features of a key, features of a value]. At each position:

        S = exp(decay) * S
        S = S + outer(key, rate * (value - key @ S))      or, with no rate, S + outer(key, value)
        result = query @ S

    The decay has one feature, or those of a key. The rate has one. Several heads may share a query, a key or a state.
    """
    batch, heads, steps, value_features = value.shape
    key_features = query.shape[3]
    query_heads = query.shape[1]
    if isinstance(query_heads, int) and isinstance(heads, int) and query_heads < heads:
        query = for_each_head(query, heads)
    key = for_each_head(key, heads)
    require_shape(query, (batch, query.shape[1], steps, key_features), "the queries")
    require_shape(key, (batch, heads, steps, key_features), "the keys")
    require_shape(state, (batch, heads, key_features, value_features), "the state")

    tracks = {"query": query, "key": key, "value": value}
    if decay is not None:
        require_broadcasts_to(decay, key.shape, "the decay")
        tracks["kept"] = elementwise(scalar.exp, decay)
    if rate is not None:
        require_broadcasts_to(rate, value.shape, "the rate of the update")
        tracks["rate"] = rate

    def step(states: Sequence[Tensor], slices: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        now = dict(zip(tracks, slices, strict=True))
        updated = _updated(states[0], now["key"], now["value"], now.get("kept"), now.get("rate"))
        result = _read(for_each_head(updated, query.shape[1]), now["query"])
        return [updated], [result, updated] if keep_history else [result]

    written = [_POSITIONS, Track(axis=1)] if keep_history else [_POSITIONS]
    (last,), stacks = scan([state], list(tracks.values()), step, [_POSITIONS] * len(tracks), written)
    return stacks[0], last, stacks[1] if keep_history else None


def _updated(state: Tensor, key: Tensor, value: Tensor, kept: Tensor | None, rate: Tensor | None) -> Tensor:
    """One step of the recurrence. `kept` is the share of each row of the state that does not decay."""
    if rate is not None:
        # The decay goes on the key, so that the decayed state need not be stored.
        recalled = _read(state, key if kept is None else elementwise(scalar.mul, key, kept))
        value = elementwise(lambda v, old, share: share * (v - old), value, recalled, rate)

    def element(b: Expr, h: Expr, k: Expr, v: Expr) -> Expr:
        old = state[b, h, k, v] if kept is None else state[b, h, k, v] * broadcast_read(kept, [b, h, k])
        return scalar.add(old, key[b, h, k] * value[b, h, v])

    return compute(state.shape, element)


def _read(state: Tensor, probe: Tensor) -> Tensor:
    """probe @ state, for each head."""
    batch, heads, key_features, value_features = state.shape
    k = reduce_axis(key_features)
    return compute((batch, heads, value_features), lambda b, h, v: total(probe[b, h, k] * state[b, h, k, v], [k]))


def causal_conv(
    x: Tensor, weights: Tensor, bias: Tensor | None, past: Tensor | None, dilation: int = 1
) -> tuple[Tensor, Tensor]:
    """A depthwise convolution of [batch, channels, positions] that continues from the positions in `past`.

    Returns the result in the working type, and the positions that the next call needs as its `past`.
    """
    require_rank(x, "the data", 3, 3)
    require_rank(weights, "the weights", 3, 3)
    (batch, channels, steps), size = x.shape, weights.shape[2]
    require_shape(weights, (channels, 1, size), "the weights")
    reach = Window(size, dilation=dilation).span - 1
    if past is None:
        past = full((batch, channels, reach), scalar.const(0, x.dtype))
    require_shape(past, (batch, channels, reach), "the past")
    joined = concat([past, x], 2)
    data, kernel, tap = cast(joined, x.dtype.working), cast(weights, x.dtype.working), reduce_axis(size)
    y = compute(x.shape, lambda b, c, s: total(data[b, c, s + tap * dilation] * kernel[c, 0, tap], [tap]))
    return add_channel_bias(y, bias), take_spans(joined, {2: Span(steps, reach)})
