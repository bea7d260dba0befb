"""Fourier transforms."""

from __future__ import annotations

import onnx

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import Call, elements, handles
from tilewright.frontends.onnx.reader import element_type
from tilewright.ir.builder import bind_size
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ops import fourier


def _number(call: Call, position: int) -> Expr:
    values = elements(call[position])
    if len(values) != 1:
        raise ModelError(f"input {position} must be a single number, but has shape {list(call[position].shape)}")
    return values[0]


def _optional_size(call: Call, position: int) -> Size | None:
    return None if call.optional(position) is None else bind_size(_number(call, position))


@handles("DFT")
def dft(call: Call) -> Tensor:
    (axis,) = call.known_ints(2, "axis") or [1 if call.opset < 20 else -2]
    inverse, onesided = bool(call.attribute("inverse", 0)), bool(call.attribute("onesided", 0))
    return fourier.dft(call[0], axis, _optional_size(call, 1), inverse, onesided)


@handles("STFT")
def stft(call: Call) -> Tensor:
    step, onesided = bind_size(_number(call, 1)), bool(call.attribute("onesided", 1))
    return fourier.stft(call[0], step, call.optional(2), _optional_size(call, 3), onesided)


@handles("MelWeightMatrix")
def mel_weight_matrix(call: Call) -> Tensor:
    bands, length, sample_rate, lowest, highest = (_number(call, position) for position in range(5))
    dtype = element_type(call.attribute("output_datatype", onnx.TensorProto.FLOAT))
    return fourier.mel_weights(bind_size(bands), bind_size(length), sample_rate, lowest, highest, dtype)
