"""Operators that draw at random. They have TensorFlow's distributions, but not its sequences."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute
from tilewright.ir.dtypes import UINT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.random import hashed, new_key
from tilewright.operators import random
from tilewright.operators.elementwise import cast
from tilewright.operators.gathering import gather

MAX_DEVIATIONS = 2  # of a truncated normal
TRUNCATED_DRAWS = 8  # all of which fall outside once in 5e10 elements


def key_of(call: TfCall) -> Tensor:
    """The two seeds are the graph's and the node's. If both are zero, there is none."""
    first, second = (scalar.const(call.attribute(name), UINT64) for name in ("seed", "seed2"))
    return new_key(hashed(first, second).value if first.value or second.value else None)


@handles("RandomUniform")
def uniform(call: TfCall) -> Tensor:
    return random.uniform(call.sizes(0), call.dtype("dtype"), key_of(call))


@handles("RandomUniformInt")
def uniform_integers(call: TfCall) -> Tensor:
    return random.integers(call.sizes(0), call.scalar(1), call.scalar(2), key_of(call))


@handles("RandomStandardNormal")
def normal(call: TfCall) -> Tensor:
    return random.normal(call.sizes(0), call.dtype("dtype"), key_of(call))


@handles("TruncatedNormal")
def truncated_normal(call: TfCall) -> Tensor:
    shape = call.sizes(0)
    draws = random.normal((TRUNCATED_DRAWS, *shape), call.dtype("dtype"), key_of(call))

    def element(*i: Expr) -> Expr:
        value = scalar.const(0, draws.dtype)
        for n in range(TRUNCATED_DRAWS):
            value = scalar.where(scalar.absolute(draws[[n, *i]]) < MAX_DEVIATIONS, draws[[n, *i]], value)
        return value

    return compute(shape, element)


@handles("RandomShuffle")
def shuffle(call: TfCall) -> Tensor:
    x, key = call[0], key_of(call)
    if not x.rank:
        return x
    return gather(x, random.permutation(x.shape[0], key), 0)


@handles("Multinomial")
def multinomial(call: TfCall) -> Tensor:
    return cast(random.multinomial(call[0], call.size(1), key_of(call)), call.dtype("output_dtype"))
