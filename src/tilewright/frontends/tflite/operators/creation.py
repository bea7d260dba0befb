"""Tensors made from sizes, from a few numbers, or at random."""

from __future__ import annotations

from tilewright.frontends.tensorflow.sizes import exact
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, literal
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.random import new_key
from tilewright.operators import random
from tilewright.operators.creation import arange, full
from tilewright.operators.elementwise import cast
from tilewright.operators.sizes import broadcast_shapes, normalize_axis, replaced

SEED_BITS = 32  # that each of an operator's two seeds gives to its key


@handles("SHAPE")
def shape(call: TfliteCall) -> Tensor:
    call.redundant("out_type")
    return literal(call[0].shape, dtype=call.result.dtype)


@handles("RANK")
def rank(call: TfliteCall) -> Tensor:
    return literal([call[0].rank], (), call.result.dtype)


@handles("BROADCAST_ARGS")
def broadcast_args(call: TfliteCall) -> Tensor:
    return literal(broadcast_shapes(call.sizes(0), call.sizes(1)), dtype=call.result.dtype)


@handles("FILL")
def fill(call: TfliteCall) -> Tensor:
    return full(call.sizes(0), call.single(1))


@handles("ZEROS_LIKE")
def zeros_like(call: TfliteCall) -> Tensor:
    return full(call[0].shape, scalar.const(0, call[0].dtype))


@handles("RANGE")
def range_(call: TfliteCall) -> Tensor:
    dtype, bounds = call[0].dtype, [call.single(position) for position in range(3)]
    start, stop, step = map(exact, bounds) if dtype.is_integer else bounds
    return cast(arange(start, stop, step), dtype)


@handles("ONE_HOT")
def one_hot(call: TfliteCall) -> Tensor:
    """An index that is negative or too large marks nothing."""
    indices, depth, on, off = call[0], call.size(1), call.single(2), call.single(3)
    axis = normalize_axis(call.option("axis", 0), indices.rank + 1)

    def element(*i: Expr) -> Expr:
        return scalar.where(scalar.eq(i[axis], scalar.cast(indices[replaced(i, axis)], INDEX)), on, off)

    return compute([*indices.shape[:axis], depth, *indices.shape[axis:]], element)


def _key(call: TfliteCall) -> Tensor:
    """Two seeds of zero mean none."""
    high, low = (call.option(name, 0) % 2**SEED_BITS for name in ("seed", "seed2"))
    return new_key(high << SEED_BITS | low or None)


@handles("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")
def draw(call: TfliteCall) -> Tensor:
    distribution = random.uniform if call.kind == "RANDOM_UNIFORM" else random.normal
    return distribution(call.sizes(0), call.result.dtype, _key(call))


@handles("MULTINOMIAL")
def multinomial(call: TfliteCall) -> Tensor:
    return cast(random.multinomial(call[0], call.size(1), _key(call)), call.result.dtype)
