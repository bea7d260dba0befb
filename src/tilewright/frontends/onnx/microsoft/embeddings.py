"""BERT's embeddings: the sum of a row for each word, position and segment, normalised."""

from __future__ import annotations

from collections.abc import Callable

from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.domain import handles, plus
from tilewright.frontends.onnx.microsoft.normalization import epsilon_of
from tilewright.frontends.onnx.microsoft.quantized import decoded
from tilewright.ir import scalar
from tilewright.ir.builder import require
from tilewright.ir.dtypes import INT32
from tilewright.ir.graph import Tensor
from tilewright.ir.reducer import SUM
from tilewright.operators import normalization
from tilewright.operators.creation import full
from tilewright.operators.elementwise import cast
from tilewright.operators.gathering import gather
from tilewright.operators.reduction import reduce
from tilewright.operators.sizes import require_rank, require_shape
from tilewright.operators.views import Span, take_spans

_WORDS, _POSITIONS, _SEGMENTS, _SCALE, _BIAS, _MASK = range(2, 8)


@handles("EmbedLayerNormalization", inputs=9, attributes="epsilon mask_index_type")
def embed(call: OnnxCall) -> list[Tensor]:
    y, lengths, sums = _embed(call, call.optional(8), lambda x, _: cast(x, x.dtype.working))
    return [cast(y, call[_WORDS].dtype), lengths, cast(sums, call[_WORDS].dtype)]


@handles("QEmbedLayerNormalization", inputs=18, attributes="epsilon mask_index_type")
def quantized_embed(call: OnnxCall) -> tuple[Tensor, ...]:
    """The scales of the five operands follow the mask, and their zero points follow those."""
    return _embed(call, None, lambda x, position: decoded(x, call[position + 6], call[position + 11]))[:2]


def _embed(
    call: OnnxCall, positions: Tensor | None, real: Callable[[Tensor, int], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """`real` gives the values of a part of the input at some position. Tables stay as they are stored."""
    require_rank(call[0], "the words", 2, 2)
    require_rank(table := call[_POSITIONS], "the table of positions", 2, 2)
    batch, steps = call[0].shape
    if positions is None:
        require(scalar.le(steps, table.shape[0]), "{} words are more than the {} positions", steps, table.shape[0])
    rows = take_spans(table, {0: Span(0, steps)}) if positions is None else gather(table, positions, 0)
    sums = plus(real(gather(call[_WORDS], call[0], 0), _WORDS), real(rows, _POSITIONS), "the positions' embedding")
    if (segments := call.optional(1)) is not None:
        sums = plus(sums, real(gather(call[_SEGMENTS], segments, 0), _SEGMENTS), "the segments' embedding")
    y = normalization.standardize(sums, [-1], epsilon_of(call))[0]
    y = normalization.affine(y, real(call[_SCALE], _SCALE), real(call[_BIAS], _BIAS))
    if (mask := call.optional(_MASK)) is None:
        return y, full([batch], scalar.const(0, INT32)), sums
    require_shape(mask, (batch, steps), "the mask")
    return y, reduce(SUM, mask, [1], of=lambda v: scalar.cast(scalar.eq(v, 1), INT32)), sums
