"""Recognises a product whose weights lie in panels already, as `passes/panels/` leaves them.

    y[i, j] = sum over k of x[i, k] * f(w[j // 16, k, j % 16])

Here `f` stands for whatever unpacks a weight, so this is no plain contraction, and no schedule packs it again.
"""

from __future__ import annotations

from tilewright.ir.contraction import is_weight
from tilewright.ir.definitions import Compute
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


def has_chosen_weights(compute: Compute) -> bool:
    """Whether it is such a product, and data chooses its panels, as it does an expert's."""
    return panel_width(compute) is not None and any(
        is_weight(load) and load.args[0].sources for load in compute.loads if load.args
    )
