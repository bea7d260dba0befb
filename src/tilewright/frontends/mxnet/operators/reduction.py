"""Reductions and sorts. The positions that they give are floats, unless a type is asked for."""

from __future__ import annotations

from tilewright.frontends.mxnet.call import MxnetCall, handles
from tilewright.ir import scalar
from tilewright.ir.dtypes import FLOAT32
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import MAXIMUM, MINIMUM, PRODUCT, SUM
from tilewright.operators import normalization, reduction
from tilewright.operators.cumulative import cumulative
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import normalize_axes, normalize_axis
from tilewright.operators.sorting import top_k
from tilewright.operators.views import reshape, squeeze

_REDUCERS = {"sum": SUM, "prod": PRODUCT, "max": MAXIMUM, "min": MINIMUM, "nansum": SUM, "nanprod": PRODUCT}


@handles(*_REDUCERS, "sum_axis", "max_axis", "min_axis")
def combine(call: MxnetCall) -> Tensor:
    x, reducer = call[0], _REDUCERS[call.operator.removesuffix("_axis")]
    if call.operator.startswith("nan"):
        x = elementwise(lambda v: scalar.where(scalar.is_nan(v), reducer.identity(v.dtype), v), x)
    return reduction.reduce(reducer, x, _axes(call), call.flag("keepdims"))


@handles("mean")
def mean(call: MxnetCall) -> Tensor:
    return reduction.mean(call[0], _axes(call), call.flag("keepdims"))


@handles("norm")
def norm(call: MxnetCall) -> Tensor:
    function = reduction.l1_norm if call.choice("ord", ("1", "2"), "2") == "1" else reduction.l2_norm
    return function(cast(call[0], call.dtype("out_dtype", call[0].dtype)), _axes(call), call.flag("keepdims"))


@handles("moments")
def moments(call: MxnetCall) -> list[Tensor]:
    axes, keep = _axes(call, "axes"), call.flag("keepdims")
    return [cast(y if keep else squeeze(y, axes), call[0].dtype) for y in normalization.moments(call[0], axes)]


@handles("argmax", "argmin", "argmax_channel")
def arg_extremum(call: MxnetCall) -> Tensor:
    x, keep = call[0], call.flag("keepdims")
    axis = 1 if call.operator == "argmax_channel" else call.optional_integer("axis")
    if axis is None:
        x, axis = reshape(x, [*[1] * (x.rank - 1 if keep else 0), x.size]), -1
    return cast(reduction.arg_extremum(MINIMUM if call.operator == "argmin" else MAXIMUM, x, axis, keep), x.dtype)


@handles("topk")
def topk(call: MxnetCall) -> list[Tensor]:
    values, positions = _sorted(call, call.integer("k", 1), call.flag("is_ascend"))
    results = {"value": [values], "indices": [positions], "both": [values, positions]}
    return results[call.choice("ret_typ", results, "indices")]


@handles("sort", "argsort")
def sort(call: MxnetCall) -> Tensor:
    return _sorted(call, 0, call.flag("is_ascend", True))[call.operator == "argsort"]


@handles("_np_cumsum", "cumsum")
def cumulative_sum(call: MxnetCall) -> Tensor:
    x, axis = cast(call[0], call.dtype("dtype", call[0].dtype)), call.optional_integer("axis")
    return cumulative(SUM, reshape(x, [x.size]) if axis is None else x, axis or 0)


def _axes(call: MxnetCall, name: str = "axis") -> list[int]:
    """No axes means all of them, even with `exclude`."""
    rank, exclude = call[0].rank, call.flag("exclude")
    axes = normalize_axes(call.integers(name, ()), rank)
    return [axis for axis in range(rank) if not axes or (axis in axes) != exclude]


def _sorted(call: MxnetCall, count: int, ascending: bool) -> tuple[Tensor, Tensor]:
    """The first `count` values, or all for a count below 1, and their positions."""
    x = reshape(call[0], [call[0].size]) if call.attributes.get("axis") == "None" else call[0]
    axis = normalize_axis(call.integer("axis", -1), x.rank)
    values, positions = top_k(x, count if count > 0 else x.shape[axis], axis, largest=not ascending)
    return values, cast(positions, call.dtype("dtype", FLOAT32))
