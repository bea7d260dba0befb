"""Mixtures of experts: each token goes through the few feed-forward layers that its router scores highest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.blocks import INT8_ACCURACY, block_weights
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, reduce_axis, rounding_data, total
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import activations
from tilewright.operators.bit_fields import fields_per_byte
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.experts import Routing
from tilewright.operators.gathering import gather_elements
from tilewright.operators.normalization import softmax
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape, same_size
from tilewright.operators.sorting import top_k
from tilewright.operators.views import flatten_at, reshape, swap_axes

_ATTRIBUTES = "k activation_type activation_alpha activation_beta normalize_routing_weights swiglu_fusion swiglu_limit"
_ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": activations.relu,
    "gelu": activations.tanh_gelu,
    "silu": activations.swish,
    "identity": lambda x: x,
}
_CONCATENATED = 2  # the `swiglu_fusion` whose gates all come first; otherwise they alternate with the linear parts


class _Layer(NamedTuple):
    weights: Tensor  # [experts, K, N]
    bias: Tensor | None


@handles("MoE", inputs=8, attributes=_ATTRIBUTES, use_sparse_mixer=0, swiglu_limit_after_activation=0)
def mixture(call: OnnxCall) -> Tensor:
    def layer(position: int) -> _Layer:
        require_rank(call[position], "the weights of the experts", 3, 3)
        return _Layer(swap_axes(call[position], 1, 2), call.optional(position + 1))

    return _mixed(call, layer(2), layer(4), layer(6) if call.optional(6) else None)


@handles(
    "QMoE",
    inputs=15,
    attributes=f"{_ATTRIBUTES} accuracy_level block_size expert_weight_bits",
    quant_type="int",
    use_sparse_mixer=0,
    swiglu_limit_after_activation=0,
    weights_prepacked=-1,
)
def quantized_mixture(call: OnnxCall) -> Tensor:
    bits = call.attribute("expert_weight_bits", 4)

    def layer(position: int, zero_position: int) -> _Layer:
        packed, scale = call[position], call[position + 1]
        require_rank(packed, "the weights of the experts", 3, 3)
        experts, columns, row_bytes = packed.shape
        if not isinstance(row_bytes, int):
            raise UnsupportedError("the weights of the experts must have a fixed width")
        depth = row_bytes * fields_per_byte(bits)
        block = call.attribute("block_size", 0) if scale.rank == 3 else depth
        zero = call.optional(zero_position)
        if zero is not None and scale.rank != 3:
            raise UnsupportedError("zero points without blocks are not supported")
        weights = block_weights(packed, scale, zero, (experts * columns, depth), bits, block, call[0].dtype.working)
        return _Layer(swap_axes(reshape(weights, (experts, columns, depth)), 1, 2), call.optional(position + 2))

    layers = layer(2, 11), layer(5, 12), layer(8, 13) if call.optional(8) else None
    with rounding_data(call.attribute("accuracy_level", 0) == INT8_ACCURACY):
        return _mixed(call, *layers, shares=call.optional(14))


def _mixed(call: OnnxCall, first: _Layer, last: _Layer, linear: _Layer | None, shares: Tensor | None = None) -> Tensor:
    """`shares` weigh the experts, where the router's scores only choose them."""
    require_rank(call[0], "the data", 2, 3)
    dtype, count = call[0].dtype.working, call.attribute("k", 1)
    if count < 1:
        raise ModelError(f"each token must take at least one expert, not {count}")
    x, scores = flatten_at(cast(call[0], dtype), -1), cast(call[1], dtype)
    tokens, experts = x.shape[0], first.weights.shape[0]
    require_shape(scores, (tokens, experts), "the router's scores")
    _, chosen = top_k(scores, count, axis=-1, largest=True)
    if shares is not None:
        require_shape(shares, scores.shape, "the router's weights")
    shares = gather_elements(softmax(scores, [-1]) if shares is None else cast(shares, dtype), chosen, axis=1)
    if call.attribute("normalize_routing_weights", 0):
        shares = elementwise(scalar.div, shares, reduce(SUM, shares, [-1], keep=True))

    routing = Routing(reshape(chosen, [tokens * count]), experts)
    tiles = routing.gathered(lambda row, k: x[row // count, k], x.shape[1])
    hidden = _activated(call, routing.product(tiles, *first), routing.product(tiles, *linear) if linear else None)
    y, choice = routing.product(hidden, *last), reduce_axis(count)
    shape = (tokens, same_size(x.shape[1], y.shape[2], "the widths of the data and of the result"))
    mixed = compute(shape, lambda m, n: total(shares[m, choice] * routing.result(y, m * count + choice, n), [choice]))
    return reshape(cast(mixed, call[0].dtype), call[0].shape)


def _activated(call: OnnxCall, x: Tensor, linear: Tensor | None) -> Tensor:
    name, fusion = call.attribute("activation_type", "relu"), call.attribute("swiglu_fusion", 0)
    if name in _ACTIVATIONS:
        y = elementwise(_ACTIVATIONS[name], x)
        return y if linear is None else elementwise(scalar.mul, y, linear)
    if name not in ("swiglu", "geglu"):
        raise UnsupportedError(f"the activation {name!r} is not supported")
    alpha, beta = call.attribute("activation_alpha", 1.0), call.attribute("activation_beta", 0.0)
    limit = call.attribute("swiglu_limit", math.inf)

    def gated(gate: Expr, value: Expr) -> Expr:
        if name == "geglu":
            return activations.tanh_gelu(gate) * value
        gate, value = scalar.minimum(gate, limit), scalar.clamp(value, -limit, limit)
        return scalar.mul(activations.swish(gate, alpha), value + beta)

    if linear is not None:
        return elementwise(gated, x, linear)
    width = x.shape[2] // 2
    same_size(2 * width, x.shape[2], "twice the gates and the outputs of the first layer")
    step, apart = (1, width) if fusion == _CONCATENATED else (2, 1)
    return compute((*x.shape[:2], width), lambda t, r, n: gated(x[t, r, n * step], x[t, r, n * step + apart]))
