"""Rotary positions, as operators of their own."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.frontends.onnx.operators.operands import single_index
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require
from tilewright.ir.dtypes import INDEX
from tilewright.ir.expr import Expr, Size
from tilewright.ir.graph import Tensor
from tilewright.ir.indexing import unflatten
from tilewright.operators.attention import merge_heads, rotate, split_heads
from tilewright.operators.elementwise import widened
from tilewright.operators.sizes import broadcast_read, require_broadcasts_to, require_rank, require_shape, same_size

_ATTRIBUTES = "interleaved num_heads rotary_embedding_dim"
_STREAMS = 3  # a token of an image or a video has a time, a row and a column
_IN_SECTIONS, _IN_TURN = 0, 1  # the values of `mrope_layout`


@handles("RotaryEmbedding", inputs=4, attributes=_ATTRIBUTES, is_packed_batching=0, scale=1.0)
def rotary_embedding(call: OnnxCall) -> Tensor:
    """The positions are those of every step, or else that of the first."""
    positions = call[1]
    heads, cos, sin = _heads_and_tables(call)
    if positions.rank == 2:
        require_broadcasts_to(positions, (heads.shape[0], heads.shape[2]), "the positions")

    def position(b: Expr, s: Expr, _: Expr) -> Expr:
        if positions.rank == 2:
            return scalar.cast(broadcast_read(positions, [b, s]), INDEX)
        return single_index(positions, "the first position") + s

    y = rotate(heads, cos, sin, position, call.attribute("interleaved", 0))
    return y if call[0].rank == 4 else merge_heads(y)


@handles(
    "MRotaryEmbedding", inputs=4, attributes=f"{_ATTRIBUTES} mrope_layout mrope_section scale", is_packed_batching=0
)
def multimodal_rotary_embedding(call: OnnxCall) -> Tensor:
    """There are three streams of positions, and each pair of features turns by one of them."""
    positions = call[1]
    heads, cos, sin = _heads_and_tables(call)
    require_shape(positions, (_STREAMS, heads.shape[0], heads.shape[2]), "the positions")
    if (scale := call.attribute("scale", 1.0)) != 1:
        cos, sin = (widened(lambda v: v * scale, table) for table in (cos, sin))
    stream_of = _streams(call, cos.shape[1])

    def position(b: Expr, s: Expr, pair: Expr) -> Expr:
        return scalar.cast(positions[stream_of(pair), b, s], INDEX)

    y = rotate(heads, cos, sin, position, call.attribute("interleaved", 0))
    return y if call[0].rank == 4 else merge_heads(y)


def _streams(call: OnnxCall, pairs: Size) -> Callable[[Expr], Expr]:
    """Returns a function from a pair of features to the number of its stream."""
    sections, layout = call.attribute("mrope_section"), call.attribute("mrope_layout", _IN_SECTIONS)
    if len(sections) != _STREAMS or min(sections) < 0:
        raise ModelError(f"mrope_section must be three sizes, but is {sections}")
    if layout not in (_IN_SECTIONS, _IN_TURN):
        raise UnsupportedError(f"the attribute mrope_layout={layout} is not supported")
    same_size(sum(sections), pairs, "the sum of the sections and the pairs that turn")
    times, rows, columns = sections

    def stream_of(pair: Expr) -> Expr:
        if layout == _IN_SECTIONS:
            return scalar.cast(pair >= times, INDEX) + scalar.cast(pair >= times + rows, INDEX)
        # The streams take turns, and time takes the turns of one that has had its share.
        turn = pair % _STREAMS
        share = scalar.where(scalar.eq(turn, 1), rows, columns)
        return scalar.where(pair // _STREAMS < scalar.cast(share, INDEX), turn, 0)

    return stream_of


def _heads_and_tables(call: OnnxCall) -> tuple[Tensor, Tensor, Tensor]:
    """The data in heads, and the cosines and sines with a column for each pair that turns."""
    x, cos, sin = call[0], call[2], call[3]
    require_rank(x, "the data", 3, 4)
    require_rank(cos, "the table of cosines", 2, 2)
    require_shape(sin, cos.shape, "the table of sines")
    covered = 2 * cos.shape[1]
    heads = x if x.rank == 4 else split_heads(x, call.attribute("num_heads", 0) or x.shape[2] // covered)
    turning = call.attribute("rotary_embedding_dim", 0) or heads.shape[3]
    require(
        scalar.eq(covered, turning) | (scalar.eq(covered, heads.shape[3]) & scalar.le(turning, covered)),
        "the tables cover {} features, but {} are to turn, in heads of {}",
        covered,
        turning,
        heads.shape[3],
    )
    return heads, _with_rows_of(cos, turning // 2), _with_rows_of(sin, turning // 2)


def _with_rows_of(table: Tensor, pairs: Size) -> Tensor:
    """ONNX Runtime reads a table that is wider than it needs as if the narrower rows lay end to end in it."""
    if table.shape[1] == pairs:
        return table
    return compute((table.shape[0], pairs), lambda row, pair: table[unflatten(row * pairs + pair, table.shape)])
