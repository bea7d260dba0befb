"""Operators that draw at random. They have PyTorch's distributions, but not its sequences."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import UnsupportedError
from tilewright.frontends.handlers import Handlers
from tilewright.frontends.torch.call import HANDLERS, Handler, Operand, TorchCall, number, shape_of, size_of, tensor_of
from tilewright.frontends.torch.operators.elementwise import pointwise
from tilewright.frontends.torch.operators.numbers import require_all
from tilewright.ir import scalar
from tilewright.ir.dtypes import BOOL, FLOAT32, INT64
from tilewright.ir.expr import Size, Value
from tilewright.ir.graph import Tensor
from tilewright.ir.random import new_key
from tilewright.ir.reducer import MAXIMUM
from tilewright.operators import random, views
from tilewright.operators.arithmetic import is_finite
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import broadcast_shapes
from tilewright.operators.sorting import top_k

DRAWS = Handlers[Handler]()  # a table of their own, as `torch.compile` leaves them out
handles = DRAWS.handles


def _key(generator: Any = None) -> Tensor:
    if generator is not None:
        raise UnsupportedError("with a generator of its own: use tilewright.compile(..., seed=)")
    return new_key(None)


def _shape(like: Tensor | Sequence[Size]) -> Sequence[Size]:
    return like.shape if isinstance(like, Tensor) else shape_of(like)


@handles("rand", "rand.generator", "rand_like", "uniform")
def uniform(
    call: TorchCall, like: Tensor | Sequence[Size], low: float = 0, high: float = 1, generator: Any = None
) -> Tensor:
    return random.uniform(_shape(like), call.dtype, _key(generator), low, high)


@handles("randn", "randn.generator", "randn_like", "normal_functional")
def normal(
    call: TorchCall, like: Tensor | Sequence[Size], mean: float = 0, deviation: float = 1, generator: Any = None
) -> Tensor:
    return random.normal(_shape(like), call.dtype, _key(generator), mean, deviation)


@handles("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor", "normal.float_float")
def normal_around(
    call: TorchCall, mean: Operand, deviation: Operand, shape: Sequence[Size] = (), generator: Any = None
) -> Tensor:
    shape = broadcast_shapes(shape_of(shape), *(x.shape for x in (mean, deviation) if isinstance(x, Tensor)))
    standard = random.normal(shape, call.dtype, _key(generator))
    return pointwise(lambda v, center, spread: center + v * spread, call.dtype, standard, mean, deviation)


@handles("randint.low", "randint.low_generator")
def integers(call: TorchCall, low: Size, high: Size, like: Tensor | Sequence[Size], generator: Any = None) -> Tensor:
    return random.integers(_shape(like), number(low, INT64), number(high, INT64), _key(generator))


@handles("randint", "randint.generator")
def integers_from_zero(call: TorchCall, high: Size, shape: Sequence[Size], generator: Any = None) -> Tensor:
    return integers(call, 0, high, shape, generator)


@handles("randint_like", "randint_like.low_dtype", "random.to", "random.from")
def integers_like(call: TorchCall, x: Tensor, *bounds: Size, generator: Any = None) -> Tensor:
    low, high = (0, *bounds)[-2:]
    if high is None:
        raise UnsupportedError("with no upper bound")
    return integers(call, low, high, x, generator)


@handles("randperm", "randperm.generator")
def permutation(call: TorchCall, count: Size, generator: Any = None) -> Tensor:
    return random.permutation(size_of(count), _key(generator))


@handles("bernoulli", "bernoulli.Tensor", "bernoulli.p")
def bernoulli(call: TorchCall, x: Tensor, given: Operand | None = None, generator: Any = None) -> Tensor:
    """`x` holds the chances, unless they are given apart."""
    chances = x if given is None else tensor_of(given, FLOAT32)
    require_all(elementwise(lambda v: (v >= 0) & (v <= 1), chances), "a probability must be from 0 to 1")
    return random.bernoulli(views.expand(chances, x.shape), call.dtype, _key(generator))


@handles("native_dropout")
def dropout(call: TorchCall, x: Tensor, ratio: Value, train: bool | None) -> Sequence[Tensor]:
    if train is False:
        return x, full(x.shape, number(True))
    if ratio == 1:
        return elementwise(lambda v: v * 0, x), full(x.shape, number(False))
    return random.dropout(x, number(ratio), _key())


@handles("multinomial")
def multinomial(call: TorchCall, weights: Tensor, samples: Size, replacement: bool, generator: Any) -> Tensor:
    rows, count = views.flatten_at(cast(weights, weights.dtype.working), -1), size_of(samples)
    require_all(elementwise(lambda v: (v >= 0) & is_finite(v), rows), "a probability is negative, infinite or NaN")
    require_all(reduce(MAXIMUM, cast(rows, BOOL), [1]), "the probabilities of a row are all zero")
    logits = elementwise(scalar.log, rows)
    if replacement:
        drawn = random.multinomial(logits, count, _key(generator))
    else:  # the classes that are largest under Gumbel noise
        noise = random.uniform(logits.shape, logits.dtype, _key(generator))
        scores = elementwise(lambda logit, u: logit - scalar.log(-scalar.log(u)), logits, noise)
        _, drawn = top_k(scores, count, 1, largest=True)
    return views.reshape(drawn, (*weights.shape[:-1], count))


HANDLERS.update(DRAWS)
