"""Quantisation, and matmuls and convolutions of quantised tensors."""

from __future__ import annotations

import functools
import importlib

import numpy as np

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.onnx.operators.convolution import kernel_windows
from tilewright.frontends.onnx.operators.operands import numeric_type
from tilewright.ir.dtypes import FLOAT32, UINT8, DType
from tilewright.ir.graph import Tensor
from tilewright.operators import gguf, quantization
from tilewright.operators.elementwise import cast
from tilewright.operators.quantization import CHANNELS, COLUMNS, ROWS, Granularity


def _granularity(call: OnnxCall) -> Granularity:
    return Granularity(call.attribute("axis", 1 if call[0].rank > 1 else 0), call.attribute("block_size", 0))


def _precision_of(scale: Tensor) -> DType:
    return scale.dtype if scale.dtype.is_float and scale.dtype.bits > 8 else FLOAT32


@handles("QuantizeLinear")
def quantize(call: OnnxCall) -> Tensor:
    zero = call.optional(2)
    dtype = numeric_type(call, "output_dtype", UINT8 if zero is None else zero.dtype)
    if zero is not None and zero.dtype is not dtype:
        raise ModelError(f"the zero point must have the type of the output, {dtype}, but is {zero.dtype}")
    scale = cast(call[1], numeric_type(call, "precision", _precision_of(call[1])))
    return quantization.quantize(call[0], scale, zero, _granularity(call), dtype, bool(call.attribute("saturate", 1)))


@handles("DequantizeLinear")
def dequantize(call: OnnxCall) -> Tensor:
    dtype = numeric_type(call, "output_dtype", _precision_of(call[1]))
    return quantization.dequantize(call[0], call[1], call.optional(2), _granularity(call), dtype)


@handles("DynamicQuantizeLinear")
def dynamic_quantize(call: OnnxCall) -> tuple[Tensor, ...]:
    return quantization.dynamic_quantize(call[0])


@handles("MatMulInteger")
def integer_matmul(call: OnnxCall) -> Tensor:
    return quantization.integer_matmul(call[0], call.optional(2), call[1], call.optional(3))


@handles("QLinearMatMul")
def quantized_matmul(call: OnnxCall) -> Tensor:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = call.tensors
    scales = [(a_scale, ROWS if b.rank > 1 else COLUMNS), (b_scale, COLUMNS)]
    return quantization.requantize(quantization.integer_matmul(a, a_zero, b, b_zero), scales, scale, zero)


def _conv(call: OnnxCall, x_zero: Tensor | None, weights: Tensor, zero: Tensor | None, bias: Tensor | None) -> Tensor:
    windows = kernel_windows(call, weights)
    return quantization.integer_conv(call[0], x_zero, weights, zero, bias, windows, call.attribute("group", 1))


@handles("ConvInteger")
def integer_conv(call: OnnxCall) -> Tensor:
    return _conv(call, call.optional(2), call[1], call.optional(3), None)


@handles("QLinearConv")
def quantized_conv(call: OnnxCall) -> Tensor:
    sums = _conv(call, call[2], call[3], call[5], call.optional(8))
    return quantization.requantize(sums, [(call[1], CHANNELS), (call[4], CHANNELS)], call[6], call[7])


@handles("DequantizePacked")
def dequantize_packed(call: OnnxCall) -> Tensor:
    family, _, name = call.attribute("format").partition(":")
    if family != "gguf":
        raise UnsupportedError(f"the format {call.attribute('format')!r} does not begin with 'gguf:'")
    values = gguf.dequantize_blocks(call[0], name, call.attribute("shape"), _codebook)
    return cast(values, numeric_type(call, "output_dtype", FLOAT32))


@functools.cache
def _codebook(name: str) -> np.ndarray:
    """The tables are part of the operator's specification, and ship with the onnx package that defines it."""
    try:
        tables = importlib.import_module("onnx.reference.ops._gguf_codebooks").CODEBOOKS
    except ImportError:
        raise UnsupportedError(f"the installed onnx package lacks the codebook {name!r}") from None
    width, levels, bits, digits = tables[f"{name}_grid"]
    codes = [byte >> shift & (1 << bits) - 1 for byte in bytes.fromhex(digits) for shift in range(0, 8, bits)]
    return np.array([levels[code] for code in codes], np.float32).reshape(-1, width)
