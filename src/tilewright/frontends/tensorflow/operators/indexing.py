"""Gathers and scatters. Unlike in NumPy and ONNX, a negative index is out of range."""

from __future__ import annotations

from tilewright.frontends.tensorflow.call import TfCall, handles
from tilewright.frontends.tensorflow.values import zeros
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Size
from tilewright.ir.graph import Tensor
from tilewright.ir.interpret import constant_value
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM, Reducer
from tilewright.operators import gathering, scattering
from tilewright.operators.creation import full
from tilewright.operators.elementwise import elementwise
from tilewright.operators.gathering import non_negative
from tilewright.operators.joining import concat
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import normalize_axis, require_rank
from tilewright.operators.views import reshape, unsqueeze

_SCATTERS: dict[str, Reducer | None] = {
    "TensorScatterUpdate": None,
    "TensorScatterAdd": SUM,
    "TensorScatterSub": SUM,
    "TensorScatterMax": MAXIMUM,
    "TensorScatterMin": MINIMUM,
}


@handles("Gather", "GatherV2", "ResourceGather")
def gather(call: TfCall) -> Tensor:
    call.ignore("validate_indices", "dtype")  # on a CPU, TensorFlow always checks them
    x, indices, batch_rank = call[0], non_negative(call[1]), call.attribute("batch_dims", 0)
    batch_rank += indices.rank if batch_rank < 0 else 0
    axis = normalize_axis(call.integer(2) if call.operator == "GatherV2" else batch_rank, x.rank)
    return gathering.gather_in_batches(x, indices, axis, batch_rank)


@handles("GatherNd", "ResourceGatherNd")
def gather_nd(call: TfCall) -> Tensor:
    call.ignore("dtype")
    return gathering.gather_nd(call[0], _coordinates(call, 1))


@handles("ScatterNd")
def scatter_into_zeros(call: TfCall) -> Tensor:
    return scattering.scatter_nd(zeros(call.sizes(2), call[1].dtype), _coordinates(call, 0), call[1], SUM)


@handles(*_SCATTERS)
def scatter(call: TfCall) -> Tensor:
    updates = elementwise(scalar.neg, call[2]) if call.operator == "TensorScatterSub" else call[2]
    return scattering.scatter_nd(call[0], _coordinates(call, 1), updates, _SCATTERS[call.operator])


def _coordinates(call: TfCall, position: int) -> Tensor:
    call.choice("bad_indices_policy", ("", "DEFAULT", "ERROR"), "")
    return non_negative(call[position])


def scatter_rows(x: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """Returns `x` with some rows in place of those at some positions. Of several at one position, the last wins."""
    return scattering.scatter_nd(x, unsqueeze(non_negative(positions), [-1]), rows)


def count_covering(positions: Tensor) -> Size:
    """Returns the least number of rows among which are all these positions."""
    if (known := constant_value(positions)) is not None:
        return int(known.max(initial=-1)) + 1
    last = reduce(MAXIMUM, positions, range(positions.rank))[()]
    return bind_size(scalar.cast(scalar.maximum(last, -1), INDEX) + 1)


@handles("InvertPermutation")
def invert_permutation(call: TfCall) -> Tensor:
    require_rank(x := call[0], "the permutation", 1, 1)
    places = compute(x.shape, lambda i: scalar.cast(i, x.dtype))
    inverse = scatter_rows(full(x.shape, scalar.const(-1, x.dtype)), x, places)
    return elementwise(lambda i: scalar.where(i < 0, scalar.fail("an index is repeated", i.dtype), i), inverse)


@handles("DynamicStitch", "ParallelDynamicStitch")
def stitch(call: TfCall) -> Tensor:
    count = len(call.inputs) // 2
    pairs = list(zip(call.tensors[:count], call.tensors[count:], strict=True))
    positions = concat([reshape(indices, [indices.size]) for indices, _ in pairs], 0)
    rows = concat([reshape(data, [indices.size, *data.shape[indices.rank :]]) for indices, data in pairs], 0)
    return scatter_rows(zeros((count_covering(positions), *rows.shape[1:]), rows.dtype), positions, rows)
