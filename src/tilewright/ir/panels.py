"""Recognises a product whose weights lie in panels already, as `passes/panels/` leaves them.

    y[i, j] = sum over k of x[i, k] * f(w[j // 16, k, j % 16])

Here `f` stands for whatever unpacks a weight, so this is no plain contraction, and no schedule packs it again.

Where a matrix unit suits many rows and vectors suit few, the term is `where(rows < n, one formula, another)`. Its
kernel is compiled once with each, and the host program chooses.
"""

from __future__ import annotations

from tilewright.ir.contraction import is_weight
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import BFLOAT16
from tilewright.ir.expr import FALSE, TRUE, Expr
from tilewright.ir.kernel import Kernel, SizeRewriter
from tilewright.ir.reducer import SUM


def panel_width(compute: Compute) -> int | None:
    """Returns the columns in a panel, if the compute is such a product."""
    if compute.reducer is not SUM or not compute.shape:
        return None
    column = compute.axes[-1]
    for load in compute.loads:
        if is_weight(load) and len(load.args) > 2 and load.args[-1].op == "mod":
            width = load.value.shape[-1]
            if not isinstance(width, int) or load.args[-1] is not column % width:
                continue
            first_panel = load.args[0] - column // width  # which data may choose, as it does an expert
            if column not in first_panel.variables:
                return width
    return None


def few_rows_condition(kernel: Kernel) -> Expr | None:
    """Returns the condition on sizes that chooses between the two formulas of a product, if one has two."""
    return next(iter(_conditions(kernel)), None)


def with_one_formula(kernel: Kernel, *, for_few_rows: bool) -> Kernel:
    """Settles that condition. Any product with another condition takes its formula for few rows, which suits all."""
    conditions = _conditions(kernel)
    if not conditions:
        return kernel
    choices = dict.fromkeys(conditions, TRUE) | {conditions[0]: TRUE if for_few_rows else FALSE}
    return SizeRewriter(choices.get).kernel(kernel)


def _conditions(kernel: Kernel) -> list[Expr]:
    products = (compute for _, compute in kernel.stages if compute.body.op == "select" and panel_width(compute))
    conditions = (compute.body.args[0] for compute in products)
    return [e for e in conditions if not e.sources and all(v.op == "symbol" for v in e.variables)]


def multiplies_bfloat16(compute: Compute) -> bool:
    """Whether it is such a product, and rounds both its factors to bfloat16."""
    factors = compute.body.args if compute.body.op == "mul" and panel_width(compute) else ()
    return bool(factors) and all(e.op == "cast" and e.args[0].dtype is BFLOAT16 for e in factors)


def has_chosen_weights(compute: Compute) -> bool:
    """Whether it is such a product, and data chooses its panels, as it does an expert's."""
    return panel_width(compute) is not None and any(
        is_weight(load) and load.args[0].sources for load in compute.loads if load.args
    )
