"""Reductions along axes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from tilewright.frontends.onnx.call import OnnxCall, handles
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import reduction

_REDUCTIONS: dict[str, Callable[[Tensor, Sequence[int], bool], Tensor]] = {
    "ReduceSum": functools.partial(reduction.reduce, SUM),
    "ReduceProd": functools.partial(reduction.reduce, PRODUCT),
    "ReduceMin": functools.partial(reduction.reduce, MINIMUM),
    "ReduceMax": functools.partial(reduction.reduce, MAXIMUM),
    "ReduceMean": reduction.mean,
    "ReduceL1": reduction.l1_norm,
    "ReduceL2": reduction.l2_norm,
    "ReduceSumSquare": reduction.sum_of_squares,
    "ReduceLogSum": reduction.log_sum,
    "ReduceLogSumExp": reduction.log_sum_exp,
}


@handles(*_REDUCTIONS)
def reduce(call: OnnxCall) -> Tensor:
    given = call.optional(1)
    axes = None if given is not None and given.size == 0 else call.known_ints(1, "axes")
    if not axes:
        axes = [] if call.attribute("noop_with_empty_axes", 0) else list(range(call[0].rank))
    return _REDUCTIONS[call.operator](call[0], axes, bool(call.attribute("keepdims", 1)))


@handles("ArgMax", "ArgMin")
def arg_extremum(call: OnnxCall) -> Tensor:
    reducer = MINIMUM if call.operator == "ArgMin" else MAXIMUM
    keep, last = bool(call.attribute("keepdims", 1)), bool(call.attribute("select_last_index", 0))
    return reduction.arg_extremum(reducer, call[0], call.attribute("axis", 0), keep, last)
