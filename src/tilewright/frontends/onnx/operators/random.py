"""Operators that draw at random. A model draws the same values on every run."""

from __future__ import annotations

import itertools
import struct
import weakref
from collections.abc import Iterator, Sequence

from tilewright.frontends.onnx.call import Call, Context, handles
from tilewright.frontends.onnx.operators.operands import numeric_type, optional_single
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expr import FALSE, Size
from tilewright.ir.graph import Tensor
from tilewright.ops import random
from tilewright.ops.elementwise import cast

_spare_seeds: weakref.WeakKeyDictionary[Context, Iterator[int]] = weakref.WeakKeyDictionary()


def _seed(call: Call) -> int:
    """The bits of the node's seed, or else a number that no other node of the model has."""
    if "seed" in call.attributes:
        return int.from_bytes(struct.pack("<f", call.attributes["seed"]), "little")
    return next(_spare_seeds.setdefault(call.context, itertools.count(2**32)))


def _drawn_type(call: Call) -> tuple[Sequence[Size], DType]:
    if call.operator.endswith("Like"):
        return call[0].shape, numeric_type(call, "dtype", call[0].dtype)
    return call.attribute("shape"), numeric_type(call, "dtype", FLOAT32)


@handles("RandomUniform", "RandomUniformLike")
def uniform(call: Call) -> Tensor:
    return random.uniform(*_drawn_type(call), _seed(call), call.attribute("low", 0.0), call.attribute("high", 1.0))


@handles("RandomNormal", "RandomNormalLike")
def normal(call: Call) -> Tensor:
    return random.normal(*_drawn_type(call), _seed(call), call.attribute("mean", 0.0), call.attribute("scale", 1.0))


@handles("Bernoulli")
def bernoulli(call: Call) -> Tensor:
    return random.bernoulli(call[0], numeric_type(call, "dtype", call[0].dtype), _seed(call))


@handles("Multinomial")
def multinomial(call: Call) -> Tensor:
    classes = random.multinomial(call[0], call.attribute("sample_size", 1), _seed(call))
    return cast(classes, numeric_type(call, "dtype", INT32))


@handles("Dropout")
def dropout(call: Call) -> list[Tensor]:
    ratio, training = optional_single(call, 1, "the ratio"), optional_single(call, 2, "the training mode")
    y, mask = random.dropout(
        call[0],
        scalar.const(0.5, FLOAT32) if ratio is None else ratio,
        _seed(call),
        FALSE if training is None else training,
    )
    return [y, mask if call.opset >= 10 else cast(mask, y.dtype)]
