"""Dense layers, matrix products, and the fused halves of attention."""

from __future__ import annotations

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.graph import Tensor
from tilewright.operators.elementwise import widened
from tilewright.operators.linalg import gemm, matmul
from tilewright.operators.sizes import require_rank, require_shape, same_size
from tilewright.operators.views import flatten_at, move_axis, reshape, split, transpose


@handles("FullyConnected")
def fully_connected(call: MxnetCall) -> Tensor:
    x, units = flatten_at(call[0], 1) if call.flag("flatten", True) else call[0], call.integer("num_hidden")
    require_rank(call[1], "the weights", 2, 2)
    same_size(call[1].shape[0], units, "the rows of the weights and num_hidden")
    same_size(x.shape[-1], call[1].shape[1], "the features of the data and of the weights")
    bias = None if call.flag("no_bias") else reshape(call[2], [units])
    return gemm(x, transpose(call[1], [1, 0]), bias)


@handles("dot")
def dot(call: MxnetCall) -> Tensor:
    """Contracts the last axis of one with the first of the other. To transpose an operand is to take its other end."""
    a = move_axis(call[0], 0, -1) if call.flag("transpose_a") else call[0]
    b = move_axis(call[1], -1, 0) if call.flag("transpose_b") else call[1]
    return reshape(matmul(a, flatten_at(b, 1)), [*a.shape[:-1], *b.shape[1:]])


@handles("batch_dot")
def batch_dot(call: MxnetCall) -> Tensor:
    return matmul(*_factors(call))


@handles("_linalg_gemm", "linalg_gemm", "_linalg_gemm2", "linalg_gemm2")
def general_product(call: MxnetCall) -> Tensor:
    call.choice("axis", ["-2"], "-2")
    addend = None if call.operator.endswith("2") else call[2]
    return gemm(*_factors(call), addend, call.real("alpha", 1), call.real("beta", 1))


@handles("_contrib_div_sqrt_dim")
def divide_by_root_of_width(call: MxnetCall) -> Tensor:
    return _over_root_of_width(call[0])


@handles("_contrib_interleaved_matmul_selfatt_qk")
def self_attention_scores(call: MxnetCall) -> Tensor:
    queries, keys, _ = _projections(call[0], call.integer("heads"), 3)
    return _scores(queries, keys)


@handles("_contrib_interleaved_matmul_encdec_qk")
def cross_attention_scores(call: MxnetCall) -> Tensor:
    heads = call.integer("heads")
    return _scores(_projections(call[0], heads, 1)[0], _projections(call[1], heads, 2)[0])


@handles("_contrib_interleaved_matmul_selfatt_valatt", "_contrib_interleaved_matmul_encdec_valatt")
def attended_values(call: MxnetCall) -> Tensor:
    values = _projections(call[0], call.integer("heads"), 3 if "selfatt" in call.operator else 2)[-1]
    batch, heads, length, width = values.shape
    require_rank(call[1], "the attention", 3, 3)
    queries = call[1].shape[1]
    require_shape(call[1], [batch * heads, queries, length], "the attention")
    attended = matmul(reshape(call[1], [batch, heads, queries, length]), values)
    return reshape(transpose(attended, [2, 0, 1, 3]), [queries, batch, heads * width])


def _factors(call: MxnetCall) -> tuple[Tensor, Tensor]:
    a = move_axis(call[0], -1, -2) if call.flag("transpose_a") else call[0]
    return a, move_axis(call[1], -1, -2) if call.flag("transpose_b") else call[1]


def _projections(x: Tensor, heads: int, count: int) -> list[Tensor]:
    """From [length, batch, heads * count * width], `count` tensors of [batch, heads, length, width]."""
    require_rank(x, "the projections", 3, 3)
    length, batch, features = x.shape
    require(heads > 0, "the number of heads must be positive, but is {}", heads)
    require(scalar.eq(features % (heads * count), 0), "{} features do not divide among {} heads", features, heads)
    width = features // (heads * count)
    return split(transpose(reshape(x, [length, batch, heads, count * width]), [1, 2, 0, 3]), 3, [width] * count)


def _scores(queries: Tensor, keys: Tensor) -> Tensor:
    same_size(queries.shape[0], keys.shape[0], "the batches of the queries and of the keys")
    scores = matmul(_over_root_of_width(queries), move_axis(keys, -1, -2))
    return reshape(scores, [scores.shape[0] * scores.shape[1], *scores.shape[2:]])


def _over_root_of_width(x: Tensor) -> Tensor:
    return widened(lambda v: v * (1 / scalar.sqrt(scalar.cast(x.shape[-1], v.dtype))), x)
