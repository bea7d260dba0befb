"""Matrix products."""

from __future__ import annotations

from tilewright.frontends.tflite.call import Operand, TfliteCall, handles
from tilewright.frontends.tflite.contractions import Contraction, Rounding, RowQuantization
from tilewright.frontends.tflite.operators.options import fused_bounds
from tilewright.ir.graph import Tensor
from tilewright.operators.linalg import matmul
from tilewright.operators.sizes import require_rank
from tilewright.operators.views import missing_size, reshape, swap_axes


def dense_product(x: Tensor, weights: Tensor) -> Tensor:
    """The weights are [outputs, inputs]."""
    require_rank(weights, "the weights", 2, 2)
    return matmul(x, swap_axes(weights, 0, 1))


def row_quantization(call: TfliteCall) -> RowQuantization:
    return RowQuantization(rank=1, is_asymmetric=call.option("asymmetric_quantize_inputs", False))


@handles("FULLY_CONNECTED")
def fully_connected(call: TfliteCall) -> Tensor:
    call.redundant("quantized_bias_type")
    x, weights = call[0], call.operand(1)
    require_rank(weights.tensor, "the weights", 2, 2)
    if not call.option("keep_num_dims", False):
        width = weights.tensor.shape[1]
        x = reshape(x, [missing_size(x.shape, [width]), width])
    contraction = Contraction(dense_product, row_quantization(call), Rounding.ONCE)
    return contraction(Operand(x, call.info(0)), weights, call.optional(2), call.result, fused_bounds(call))


@handles("BATCH_MATMUL")
def batch_matmul(call: TfliteCall) -> Tensor:
    require_rank(call[0], "the first factor", 2)
    require_rank(call[1], "the second factor", 2)
    x = swap_axes(call[0], -1, -2) if call.option("adj_x", False) else call[0]
    is_transposed = call.option("adj_y", False)

    def product(left: Tensor, right: Tensor) -> Tensor:
        return matmul(left, swap_axes(right, -1, -2) if is_transposed else right)

    return Contraction(product, row_quantization(call))(Operand(x, call.info(0)), call.operand(1), None, call.result)
