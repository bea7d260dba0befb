"""The four-bit weights of bitsandbytes, in which each code names one of sixteen values."""

from __future__ import annotations

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, constant
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.integers import ceil_div
from tilewright.operators import linalg
from tilewright.operators.bit_fields import unpack_fields
from tilewright.operators.views import reshape, swap_axes

_FP4_MAGNITUDES = [twelfths / 12 for twelfths in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_FP4 = [*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES)]
# Quantiles of the normal distribution, scaled to end at -1 and 1.
_NF4 = [
    *(-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0),
    *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
]
_CODEBOOKS = {0: _FP4, 1: _NF4}  # by `quant_type`


@handles("MatMulBnb4", inputs=3, attributes="K N block_size quant_type training_mode transB")
def matmul(call: OnnxCall) -> Tensor:
    """The weights [N, K] are one long vector, so a block may span two of their rows."""
    if (kind := call.attribute("quant_type")) not in _CODEBOOKS:
        raise UnsupportedError(f"the attribute quant_type={kind} is not supported")
    rows, width, block = call.attribute("N"), call.attribute("K"), call.attribute("block_size")
    if block < 1:
        raise ModelError(f"the size of a block must be positive, but is {block}")
    byte_count = ceil_div(rows * width, 2)
    codes = unpack_fields(reshape(call[1], [byte_count]), 4, 2 * byte_count)
    scales = reshape(call[2], [ceil_div(rows * width, block)])
    values = constant(_CODEBOOKS[kind], scales.dtype)

    def element(n: Expr, k: Expr) -> Expr:
        position = n * width + k
        code = codes[position // 2 * 2 + 1 - position % 2]  # the high half of a byte comes first
        return scalar.mul(values[scalar.cast(code, INDEX)], scales[position // block])

    weights = compute((rows, width), element)
    return linalg.matmul(call[0], swap_axes(weights, 0, 1) if call.attribute("transB", 1) else weights)
