"""Linear attention and the convolution before it. ONNX has adopted both, so one handler serves the two domains."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import activations
from tilewright.operators.attention import merge_heads, split_heads
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.linear_attention import causal_conv, linear_attention
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import reshape, swap_axes, unsqueeze

_ATTENTION_ATTRIBUTES = "chunk_size kv_num_heads q_num_heads scale update_rule"  # chunk_size is only a hint
_UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")
_STATE, _DECAY, _RATE = 3, 4, 5  # the numbers of those inputs


@handles("LinearAttention", inputs=6, attributes=f"{_ATTENTION_ATTRIBUTES} v_num_heads", prefix="")
@handles("LinearAttention", inputs=6, attributes=_ATTENTION_ATTRIBUTES, state_window=0)
def attention(call: OnnxCall) -> list[Tensor | None]:
    """The keys may have fewer heads than the values. Their width tells how many."""
    if (rule := call.attribute("update_rule", "gated_delta")) not in _UPDATE_RULES:
        raise UnsupportedError(f"the update rule {rule!r} is not supported")
    dtype, heads = call[0].dtype.working, call.attribute("v_num_heads", 0) or call.attribute("kv_num_heads")
    query = split_heads(cast(call[0], dtype), call.attribute("q_num_heads"))
    value = split_heads(cast(call[2], dtype), heads)
    batch, _, _, features = query.shape
    key = _in_heads_of(cast(call[1], dtype), features)
    past = call.optional(_STATE) or full((batch, heads, features, value.shape[3]), scalar.const(0, call[0].dtype))
    decay = split_heads(cast(call[_DECAY], dtype), heads) if "gated" in rule else None
    rate = None
    if "delta" in rule:
        require_rank(call[_RATE], "the rate of the update", 3, 3)
        rate = unsqueeze(swap_axes(cast(call[_RATE], dtype), 1, 2), [3])

    y, last, history = linear_attention(query, key, value, cast(past, dtype), decay, rate, keep_history=call.wants(2))
    scale = call.attribute("scale", 0.0) or 1 / scalar.sqrt(scalar.cast(features, dtype))
    y = merge_heads(cast(elementwise(lambda v: v * scale, y), call[0].dtype))
    return [y, cast(last, past.dtype), None if history is None else cast(history, past.dtype)]


def _in_heads_of(key: Tensor, features: Size) -> Tensor:
    require_rank(key, "the keys", 3, 3)
    batch, steps, width = key.shape
    require(scalar.lt(0, features) & scalar.lt(0, width), "the queries and the keys must have some features")
    return swap_axes(reshape(key, (batch, steps, width // features, features)), 1, 2)


@handles("CausalConvWithState", inputs=4, attributes="activation dilation", prefix="")
@handles(
    "CausalConvWithState",
    inputs=4,
    attributes="activation channels_last dilation",
    input_channel_offset=0,
    input_channels=0,
    ndim=1,
    state_channels_last=-1,
    state_length=0,
    state_update_capacity=0,
    state_window=0,
)
def convolution(call: OnnxCall) -> list[Tensor]:
    """Channels that come last may take several axes."""
    if (activation := call.attribute("activation", "none")) not in ("none", "silu", "swish"):
        raise ModelError(f"the activation cannot be {activation!r}")
    x, past, channels_are_last = call[0], call.optional(3), call.attribute("channels_last", 0)
    channels = x.shape[2:]
    if channels_are_last:
        require_rank(x, "the data", 3)
        if past is not None:
            require_rank(past, "the past", x.rank, x.rank)
            require_shape(past, (*past.shape[:2], *channels), "the past")
            past = _channels_first(past)
        x = _channels_first(x)
    y, present = causal_conv(x, call[1], call.optional(2), past, call.attribute("dilation", 1))
    if activation != "none":
        y = elementwise(activations.swish, y)
    results = [cast(y, x.dtype), present]
    if channels_are_last:
        return [reshape(swap_axes(t, 1, 2), (t.shape[0], t.shape[2], *channels)) for t in results]
    return results


def _channels_first(x: Tensor) -> Tensor:
    return swap_axes(reshape(x, (*x.shape[:2], scalar.product(x.shape[2:]))), 1, 2)
