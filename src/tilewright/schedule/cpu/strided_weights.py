"""Rearranges weights at compile time, where vectors would otherwise have to gather them."""

from __future__ import annotations

from tilewright.ir.contraction import stride
from tilewright.ir.definitions import Compute
from tilewright.ir.expr import ONE, ZERO, Expr
from tilewright.schedule.cost.accesses import can_be_packed
from tilewright.schedule.schedule import Stage


def pack_strided_weights(stage: Stage) -> None:
    """Has a stage read each of its strided weights from a copy that is contiguous along its last axis."""
    if not stage.axes:
        return
    for load in stage.compute.loads:
        if is_gathered(stage.compute, load) and can_be_packed(stage.compute, load):
            stage.cache_read(stage.compute.loads.index(load))


def is_gathered(compute: Compute, load: Expr) -> bool:
    """Returns whether a vector along the last axis would gather a load, at indices that do not depend on data."""
    return stride(load, compute.axes[-1]) not in (ZERO, ONE) and len(load.sources) == 1
