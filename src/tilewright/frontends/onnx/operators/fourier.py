"""Fourier transforms."""

from __future__ import annotations

import onnx

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.operands import optional_single
from tilewright.frontends.onnx.reader import element_type
from tilewright.frontends.operands import single
from tilewright.ir.builder import bind_size
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.operators import fourier
from tilewright.operators.views import unsqueeze


def _optional_size(call: OnnxCall, position: int, what: str) -> Size | None:
    value = optional_single(call, position, what)
    return None if value is None else bind_size(value)


@handles("DFT")
def dft(call: OnnxCall) -> Tensor:
    (axis,) = call.known_ints(2, "axis") or [1 if call.opset < 20 else -2]
    inverse, onesided = bool(call.attribute("inverse", 0)), bool(call.attribute("onesided", 0))
    return fourier.dft(call[0], axis, _optional_size(call, 1, "the length"), inverse, onesided)


@handles("STFT")
def stft(call: OnnxCall) -> Tensor:
    step, onesided = bind_size(single(call[1], "the step")), bool(call.attribute("onesided", 1))
    signal = call[0]
    if signal.rank == 2:  # exporters leave out the last axis of a real signal, and ONNX Runtime accepts that
        signal = unsqueeze(signal, [2])
    return fourier.stft(signal, step, call.optional(2), _optional_size(call, 3, "the length of a frame"), onesided)


@handles("MelWeightMatrix")
def mel_weight_matrix(call: OnnxCall) -> Tensor:
    bands, length, sample_rate, lowest, highest = (single(call[n], f"input {n}") for n in range(5))
    dtype = element_type(call.attribute("output_datatype", onnx.TensorProto.FLOAT))
    return fourier.mel_weights(bind_size(bands), bind_size(length), sample_rate, lowest, highest, dtype)
