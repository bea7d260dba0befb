"""Random tensors. Each element is a hash of a key and its own position, so neither order nor threads can change it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes

from tilewright.errors import ModelError
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import FLOAT64, INT32, INT64, UINT64, DType
from tilewright.ir.expr import TRUE, Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import flatten
from tilewright.ir.random import hashed
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import arg_extremum
from tilewright.operators.sizes import require_rank
from tilewright.operators.sorting import top_k


def uniform(shape: Sequence[Size], dtype: DType, key: Tensor, low: float = 0, high: float = 1) -> Tensor:
    _require_float(dtype)
    return compute(shape, lambda *i: scalar.cast(_draw(key, flatten(i, shape), dtype) * (high - low) + low, dtype))


def normal(shape: Sequence[Size], dtype: DType, key: Tensor, mean: float = 0, deviation: float = 1) -> Tensor:
    """By the Box-Muller transform."""
    _require_float(dtype)

    def element(*i: Expr) -> Expr:
        u, v = (_draw(key, flatten(i, shape) * 2 + n, dtype.working) for n in range(2))
        standard = scalar.sqrt(scalar.log(1 - u) * -2) * scalar.unary("cos", v * math.tau)
        return scalar.cast(standard * deviation + mean, dtype)

    return compute(shape, element)


def integers(shape: Sequence[Size], low: Expr, high: Expr, key: Tensor) -> Tensor:
    """From `low` up to but not including `high`, in their type."""
    count = scalar.cast(high, UINT64) - scalar.cast(low, UINT64)

    def element(*i: Expr) -> Expr:
        drawn = low + scalar.cast(scalar.rem(hashed(key[()], flatten(i, shape)), count), low.dtype)
        return scalar.where(low < high, drawn, scalar.fail("the lower bound must be less than the upper", low.dtype))

    return compute(shape, element)


def permutation(count: Size, key: Tensor) -> Tensor:
    return top_k(compute([count], lambda n: hashed(key[()], n)), count, 0, largest=False)[1]


def bernoulli(chances: Tensor, dtype: DType, key: Tensor) -> Tensor:
    wide = cast(chances, chances.dtype.working)
    return cast(elementwise(scalar.lt, uniform(wide.shape, wide.dtype, key), wide), dtype)


def multinomial(logits: Tensor, samples: Size, key: Tensor) -> Tensor:
    """Classes drawn by unnormalised log-probabilities [batch, classes]: each is the largest under Gumbel noise."""
    require_rank(logits, "the log-probabilities", 2, 2)
    noise = uniform((logits.shape[0], samples, logits.shape[1]), logits.dtype.working, key)

    def element(n: Expr, s: Expr, c: Expr) -> Expr:
        return scalar.cast(logits[n, c], noise.dtype) - scalar.log(-scalar.log(noise[n, s, c]))

    return arg_extremum(MAXIMUM, compute(noise.shape, element), -1)


def dropout(x: Tensor, ratio: Expr, key: Tensor, training: Expr = TRUE) -> tuple[Tensor, Tensor]:
    """`x` with a share of its elements zeroed and the rest scaled up, and which were kept."""
    if training.is_const and not training:
        return x, compute(x.shape, lambda *_: TRUE)
    asked = scalar.cast(ratio, x.dtype.working)
    valid = scalar.where((asked >= 0) & (asked < 1), asked, scalar.fail("the ratio must be in [0, 1)", asked.dtype))
    share = compute((), lambda: scalar.where(training, valid, 0))
    kept = elementwise(scalar.le, share, uniform(x.shape, share.dtype, key))
    scaled = elementwise(lambda v, k, r: scalar.cast(v, r.dtype) * scalar.cast(k, r.dtype) / (1 - r), x, kept, share)
    return cast(scaled, x.dtype), kept


def _require_float(dtype: DType) -> None:
    if not dtype.is_float:
        raise ModelError(f"random values must be floats, not {dtype}")


def _draw(key: Tensor, counter: Expr, dtype: DType) -> Expr:
    """A value in [0, 1), of the working type of `dtype`. It has only the digits of `dtype`, so it never rounds to 1."""
    bits = hashed(key[()], counter)
    digits = ml_dtypes.finfo(dtype.numpy).nmant + 1  # type: ignore[no-untyped-call]
    whole = INT64 if dtype is FLOAT64 else INT32
    return scalar.cast(scalar.cast(bits >> 64 - digits, whole), dtype.working) * 2.0**-digits
