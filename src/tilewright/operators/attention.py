"""The steps of attention, of which the schedule makes one kernel. Data is [batch, heads, positions, features]."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import BOOL, FLOAT64, INDEX
from tilewright.ir.expr import Expr, Size, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, SUM
from tilewright.operators.doubles import computed_in
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.linalg import matmul
from tilewright.operators.normalization import masked_softmax
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import move_axis, reshape, swap_axes


def split_heads(x: Tensor, heads: Size) -> Tensor:
    """From [batch, positions, heads * features]."""
    require_rank(x, "the data to split into heads", 3, 3)
    if isinstance(heads, int) and heads < 1:
        raise ModelError(f"the number of heads must be positive, but is {heads}")
    batch, positions, width = x.shape
    require(scalar.eq(width % heads, 0), "{} features do not divide into {} heads", width, heads)
    return move_axis(reshape(x, (batch, positions, heads, width // heads)), 2, 1)


def merge_heads(x: Tensor) -> Tensor:
    batch, heads, positions, features = x.shape
    return reshape(move_axis(x, 1, 2), (batch, positions, heads * features))


def for_each_head(x: Tensor, heads: Size) -> Tensor:
    """Keys or values, where several heads of the query may share one. The batch may have any number of axes."""
    *batch, shared, positions, features = x.shape
    if shared == heads:
        return x
    require(scalar.eq(heads % shared, 0), "{} heads cannot share {} keys or values evenly", heads, shared)
    return compute((*batch, heads, positions, features), lambda *i: x[[*i[:-3], i[-3] // (heads // shared), *i[-2:]]])


def scaled_products(query: Tensor, key: Tensor, scale: Value | None, is_causal: bool = False) -> Tensor:
    """Of each query with each key, in the working type. The scale is by default one over the root of the features."""
    dtype = query.dtype.working
    exact = 1 / scalar.sqrt(scalar.cast(query.shape[-1], FLOAT64)) if scale is None else scale
    factor = computed_in(scalar.expression(exact, FLOAT64), dtype)
    products = matmul(cast(query, dtype), swap_axes(cast(key, dtype), -2, -1))
    return compute(
        products.shape, lambda *i: scalar.where(i[-1] <= i[-2] if is_causal else True, products[i] * factor, -math.inf)
    )


def attention_scores(query: Tensor, key: Tensor, scale: float | None = None) -> Tensor:
    """[batch, heads, queries, keys]."""
    return scaled_products(query, for_each_head(key, query.shape[1]), scale)


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """The scores plus a mask of floats. A mask of bools says which of them count."""
    if mask.dtype is BOOL:
        mask = elementwise(lambda seen: scalar.where(seen, scalar.const(0, scores.dtype), -math.inf), mask)
    return elementwise(scalar.add, scores, cast(mask, scores.dtype))


def attend(scores: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
    """The values, weighted by the softmax of the scores. A head's sink is one more score, whose value is zero.

    A query whose every key is masked gives zeros, and has a gradient of zero.
    """
    return weighted_values(attention_weights(scores, sinks), value)


def attention_weights(scores: Tensor, sinks: Tensor | None = None) -> Tensor:
    return masked_softmax(scores, [-1]) if sinks is None else _softmax_beside(scores, sinks)


def weighted_values(weights: Tensor, value: Tensor) -> Tensor:
    return cast(matmul(weights, for_each_head(cast(value, weights.dtype), weights.shape[1])), value.dtype)


def rotate(
    x: Tensor, cos: Tensor, sin: Tensor, position: Callable[[Expr, Expr, Expr], Expr], interleaved: bool
) -> Tensor:
    """Turns as many pairs of features as the tables have columns, by the angles in row `position(batch, step, pair)`.

    A pair is two neighbours if `interleaved`, and else has a feature in each half of those that turn.
    """
    require_rank(cos, "the table of cosines", 2, 2)
    require_shape(sin, cos.shape, "the table of sines")
    (batch, _, steps, features), (rows, pairs) = x.shape, cos.shape
    require(scalar.le(2 * pairs, features), "{} pairs cannot turn in a head of {} features", pairs, features)

    def angles(table: Tensor) -> Tensor:
        def element(b: Expr, s: Expr, pair: Expr) -> Expr:
            row, failure = position(b, s, pair), scalar.fail("a position lies outside the table of angles", table.dtype)
            return scalar.cast(scalar.where(scalar.within(row, rows), table[row, pair], failure), x.dtype.working)

        return compute((batch, steps, pairs), element)

    cosines, sines, wide = angles(cos), angles(sin), cast(x, x.dtype.working)

    def element(b: Expr, h: Expr, s: Expr, f: Expr) -> Expr:
        pair, is_first, apart = (f // 2, scalar.eq(f % 2, 0), 1) if interleaved else (f % pairs, f < pairs, pairs)
        other = scalar.where(is_first, -wide[b, h, s, f + apart], wide[b, h, s, f - apart])
        turned = wide[b, h, s, f] * cosines[b, s, pair] + other * sines[b, s, pair]
        return scalar.where(f < 2 * pairs, turned, wide[b, h, s, f])

    return cast(compute(x.shape, element), x.dtype)


def extend_cache(past: Tensor, new: Tensor, kept: Tensor, length: Size) -> Tensor:
    """For each example, the first `kept` positions of the past, which must have that many, then the new, then zeros."""
    batch, heads, steps, features = new.shape

    def element(b: Expr, h: Expr, j: Expr, f: Expr) -> Expr:
        step = j - scalar.cast(kept[b], INDEX)
        return scalar.where(step < 0, past[b, h, j, f], scalar.where(step < steps, new[b, h, step, f], 0))

    return compute((batch, heads, length, features), element)


def _softmax_beside(scores: Tensor, sinks: Tensor) -> Tensor:
    require_shape(sinks, scores.shape[1:2], "the sinks")
    sinks = reshape(cast(sinks, scores.dtype), (*sinks.shape, 1, 1))
    highest = elementwise(scalar.maximum, reduce(MAXIMUM, scores, [-1], keep=True), sinks)
    peak = elementwise(lambda v: scalar.where(scalar.eq(v, -math.inf), 0, v), highest)
    powers, drained = (elementwise(lambda v, p: scalar.exp(v - p), x, peak) for x in (scores, sinks))
    sums = elementwise(scalar.add, reduce(SUM, powers, [-1], keep=True), drained)
    scale = elementwise(lambda v: 1 / scalar.where(scalar.eq(v, 0), 1, v), sums)
    return elementwise(scalar.mul, powers, scale)
