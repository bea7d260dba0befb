"""Reads and writes at positions that a tensor gives, and operators that find positions."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import ModelError
from tilewright.frontends.tflite.call import TfliteCall, handles
from tilewright.frontends.tflite.contractions import channel_scales
from tilewright.ir import scalar
from tilewright.ir.builder import bind_size, compute, constant, reduce_axis, require, scatter, total
from tilewright.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from tilewright.ir.expr import TRUE, Expr, index
from tilewright.ir.graph import Tensor
from tilewright.ir.interpret import constant_value
from tilewright.ir.reducer import SUM
from tilewright.operators import gathering, scattering, selection
from tilewright.operators.conversion import reinterpret
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast, elementwise
from tilewright.operators.sizes import normalize_axis, require_rank, same_size
from tilewright.operators.sorting import top_k
from tilewright.operators.views import expand, reshape, swap_axes


def _not_negative(indices: Tensor) -> Tensor:
    """The operator library counts a negative index from the end. TFLite refuses it."""
    known = constant_value(indices)
    if known is not None and not (known < 0).any():
        return indices
    return elementwise(lambda i: scalar.where(i < 0, scalar.fail("an index is negative", i.dtype), i), indices)


@handles("GATHER")
def gather(call: TfliteCall) -> Tensor:
    x, indices = call[0], _not_negative(call[1])
    axis, batch_rank = normalize_axis(call.option("axis", 0), x.rank), call.option("batch_dims", 0)
    batch_rank += indices.rank if batch_rank < 0 else 0
    if not batch_rank:
        return gathering.gather(x, indices, axis)
    if not 0 <= batch_rank <= min(axis, indices.rank):
        raise ModelError(f"there cannot be {batch_rank} batch axes before axis {axis}")
    for size, other in zip(x.shape[:batch_rank], indices.shape, strict=False):
        same_size(size, other, "the batches of data and indices")
    size, end = x.shape[axis], axis + indices.rank - batch_rank

    def element(*i: Expr) -> Expr:
        position, is_valid = gathering.position(indices, [*i[:batch_rank], *i[axis:end]], size)
        return gathering.checked(is_valid, x[[*i[:axis], position, *i[end:]]], [size])

    return compute([*x.shape[:axis], *indices.shape[batch_rank:], *x.shape[axis + 1 :]], element)


@handles("GATHER_ND")
def gather_nd(call: TfliteCall) -> Tensor:
    return gathering.gather_nd(call[0], _not_negative(call[1]))


@handles("EMBEDDING_LOOKUP")
def embedding_lookup(call: TfliteCall) -> Tensor:
    ids, table = _not_negative(call[0]), call.operand(1)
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
    return scattering.scatter_nd(zeros, _not_negative(call[0]), call[1], SUM)


@handles("SPARSE_TO_DENSE")
def sparse_to_dense(call: TfliteCall) -> Tensor:
    call.redundant("validate_indices")  # TFLite's kernel does not check their order either
    indices = _not_negative(call[0])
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
    """Counts the boundaries that each element has reached."""
    x, boundaries = call[0], constant(call.option("boundaries", []), FLOAT32)
    common, k = x.dtype if x.dtype.is_float else FLOAT32, reduce_axis(boundaries.size)

    def element(*i: Expr) -> Expr:
        is_below = scalar.cast(x[i], common) < scalar.cast(boundaries[k], common)
        return total(scalar.cast(~is_below, INT32), [k])

    return compute(x.shape, element)
