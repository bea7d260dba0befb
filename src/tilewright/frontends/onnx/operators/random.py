"""Operators that draw at random."""

from __future__ import annotations

import struct
from collections.abc import Sequence

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import numeric_type, optional_single
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32, INT32, DType
from tilewright.ir.expr import FALSE, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.random import new_key
from tilewright.operators import random
from tilewright.operators.elementwise import cast


def _key(call: OnnxCall) -> Tensor:
    """Dropout's seed is an integer. The others' is a float, which counts by its bits."""
    seed = call.attribute("seed", None)
    if isinstance(seed, float):
        seed = int.from_bytes(struct.pack("<f", seed), "little")
    return new_key(None if seed is None else seed % 2**64)


def _drawn_type(call: OnnxCall) -> tuple[Sequence[Size], DType]:
    if call.operator.endswith("Like"):
        return call[0].shape, numeric_type(call, "dtype", call[0].dtype)
    return call.attribute("shape"), numeric_type(call, "dtype", FLOAT32)


@handles("RandomUniform", "RandomUniformLike")
def uniform(call: OnnxCall) -> Tensor:
    return random.uniform(*_drawn_type(call), _key(call), call.attribute("low", 0.0), call.attribute("high", 1.0))


@handles("RandomNormal", "RandomNormalLike")
def normal(call: OnnxCall) -> Tensor:
    return random.normal(*_drawn_type(call), _key(call), call.attribute("mean", 0.0), call.attribute("scale", 1.0))


@handles("Bernoulli")
def bernoulli(call: OnnxCall) -> Tensor:
    return random.bernoulli(call[0], numeric_type(call, "dtype", call[0].dtype), _key(call))


@handles("Multinomial")
def multinomial(call: OnnxCall) -> Tensor:
    classes = random.multinomial(call[0], call.attribute("sample_size", 1), _key(call))
    return cast(classes, numeric_type(call, "dtype", INT32))


@handles("Dropout")
def dropout(call: OnnxCall) -> list[Tensor]:
    ratio, training = optional_single(call, 1, "the ratio"), optional_single(call, 2, "the training mode")
    y, mask = random.dropout(
        call[0],
        scalar.const(0.5, FLOAT32) if ratio is None else ratio,
        _key(call),
        FALSE if training is None else training,
    )
    return [y, mask if call.opset >= 10 else cast(mask, y.dtype)]
