"""Running sums and the like."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.frontends.operands import known_value
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import PRODUCT, SUM
from tilewright.operators import cumulative


@handles("CumSum", "CumProd")
def accumulate(call: OnnxCall) -> Tensor:
    axis = known_value(call[1])
    if axis.size != 1:
        raise ModelError(f"the axis must be a single value, but has {axis.size} elements")
    exclusive, reverse = (bool(call.attribute(name, 0)) for name in ("exclusive", "reverse"))
    return cumulative.cumulative(
        SUM if call.operator == "CumSum" else PRODUCT, call[0], int(axis.item()), exclusive, reverse
    )


@handles("LogCumSumExp")
def log_cum_sum_exp(call: OnnxCall) -> Tensor:
    return cumulative.log_cumulative_sum_exp(call[0], call.attribute("axis", 0))
