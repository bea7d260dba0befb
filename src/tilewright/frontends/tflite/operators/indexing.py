"""Reads and writes at positions that a tensor gives, and operators that find positions."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.contractions import channel_scales
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, constant, require, scatter
from tilewright.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import gathering, scattering, selection
from tilewright.operators.conversion import reinterpret
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.gathering import non_negative
from tilewright.operators.sizes import normalize_axis, require_rank
from tilewright.operators.sorting import search_sorted, top_k
from tilewright.operators.views import expand, reshape, swap_axes


@handles("GATHER")
def gather(call: TfliteCall) -> Tensor:
    x, indices = call[0], non_negative(call[1])
    axis, batch_rank = normalize_axis(call.option("axis", 0), x.rank), call.option("batch_dims", 0)
    batch_rank += indices.rank if batch_rank < 0 else 0
    return gathering.gather_in_batches(x, indices, axis, batch_rank)


@handles("GATHER_ND")
def gather_nd(call: TfliteCall) -> Tensor:
    return gathering.gather_nd(call[0], non_negative(call[1]))


@handles("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfliteCall) -> Tensor:
    ids, table = non_negative(call[0]), call.operand(1)
    if not call.result.dtype.is_float or not table.info.is_quantized:
        return gathering.gather(table.tensor, ids, 0)
    # As in a hybrid product, the integers are signed and have no zero point.
    rows = gathering.gather(reinterpret(table.tensor, INT8) if table.info.dtype is UINT8 else table.tensor, ids, 0)
    scales = constant(channel_scales(table.info))
    if scales.size != 1:
        scales = gathering.gather(reshape(scales, [table.tensor.shape[0], *[1] * (table.tensor.rank - 1)]), ids, 0)
    return elementwise(lambda v, scale: scalar.cast(v, FLOAT32) * scale, rows, scales)


@handles("SCATTER_ND")
def scatter_nd(call: TfliteCall) -> Tensor:
    zeros = full(call.sizes(2), scalar.const(0, call[1].dtype))
    return scattering.scatter_nd(zeros, non_negative(call[0]), call[1], SUM)


@handles("SPARSE_TO_DENSE")
def sparse_to_dense(call: TfliteCall) -> Tensor:
    call.redundant("validate_indices")  # TFLite's kernel does not check their order either
    indices = non_negative(call[0])
    if indices.rank < 2:
        indices = reshape(indices, [indices.size, 1])
    return scattering.scatter_nd(full(call.sizes(1), call.single(3)), indices, expand(call[2], indices.shape[:1]))


@handles("DYNAMIC_UPDATE_SLICE")
def update_slice(call: TfliteCall) -> Tensor:
    """A start moves as far as it must for the update to fit."""
    x, update = call[0], call[1]
    require_rank(update, "the update", x.rank, x.rank)
    starts = []
    for start, size, length in zip(call.indices(2), x.shape, update.shape, strict=True):
        require(scalar.le(length, size), "an update of {} does not fit an axis of {}", length, size)
        starts.append(0 if length == size else bind_size(scalar.clamp(start, 0, index(size) - length)))

    def place(*i: Expr) -> tuple[Sequence[Expr], Expr, Expr]:
        return list(map(scalar.add, i, starts)), update[i], TRUE

    return scatter(x, update.shape, place)


@handles("WHERE")
def true_positions(call: TfliteCall) -> Tensor:
    return swap_axes(selection.nonzero(call[0]), 0, 1)


@handles("TOPK_V2")
def largest(call: TfliteCall) -> list[Tensor]:
    values, positions = top_k(call[0], call.size(1), -1, largest=True)
    return [values, cast(positions, call.results[1].dtype)]


@handles("UNIQUE")
def unique(call: TfliteCall) -> list[Tensor]:
    call.redundant("idx_out_type")
    found = selection.unique(call[0], 0, ascending=False)
    return [found.values, cast(found.inverse, call.results[1].dtype)]


@handles("BUCKETIZE")
def bucketize(call: TfliteCall) -> Tensor:
    x = call[0] if call[0].dtype.is_float else cast(call[0], FLOAT32)
    return cast(search_sorted(constant(call.option("boundaries", []), x.dtype), x, right=True), INT32)
