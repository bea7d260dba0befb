"""Histograms."""

from __future__ import annotations

from tilewright.errors import ModelError
from tilewright.frontends.torch.call import TorchCall, handles
from tilewright.ir import scalar
from tilewright.ir.builder import scatter
from tilewright.ir.dtypes import INDEX, INT64
from tilewright.ir.expr import Expr
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast
from tilewright.operators.reduction import reduce
from tilewright.operators.views import reshape


@handles("histc")
def histogram(call: TorchCall, x: Tensor, bins: int, least: float, most: float) -> Tensor:
    """Equal limits stand for those of the data. Values outside the limits are left out."""
    if bins < 1 or least > most or not x.dtype.is_float:
        raise ModelError(f"it takes floats, some bins and rising limits, not {x.dtype}, {bins}, {least} and {most}")
    values = reshape(cast(x, x.dtype.working), [x.size])
    low, high = scalar.const(least, values.dtype), scalar.const(most, values.dtype)
    if least == most:
        low, high = reduce(MINIMUM, values, [0])[()], reduce(MAXIMUM, values, [0])[()]
        low, high = scalar.where(low < high, low, low - 1), scalar.where(low < high, high, high + 1)

    def count(n: Expr) -> tuple[list[Expr], Expr, Expr]:
        position = scalar.cast(scalar.cast((values[n] - low) * bins / (high - low), INT64), INDEX)
        return [scalar.clamp(position, 0, bins - 1)], scalar.const(1, INT64), (values[n] >= low) & (values[n] <= high)

    return cast(scatter(full([bins], scalar.const(0, INT64)), values.shape, count, SUM), x.dtype)
