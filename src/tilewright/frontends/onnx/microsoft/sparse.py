"""GroupQueryAttention in which each block of queries sees only some blocks of keys.

Every score is computed, and then masked. So the result is right, but costs what dense attention does.
"""

from __future__ import annotations

import math
from dataclasses import replace

from tilewright.errors import ModelError
from tilewright.frontends.onnx.call import OnnxCall
from tilewright.frontends.onnx.microsoft.decoding import CachedStep, cached_step, masked_scores
from tilewright.frontends.onnx.microsoft.domain import handles
from tilewright.ir import scalar
from tilewright.ir.builder import compute, require, scatter
from tilewright.ir.dtypes import BOOL, INDEX
from tilewright.ir.expr import TRUE, Expr, as_size
from tilewright.ir.graph import Tensor
from tilewright.operators.attention import attend, merge_heads
from tilewright.operators.creation import full
from tilewright.operators.elementwise import elementwise
from tilewright.operators.sizes import require_rank, same_size

_ROW_STARTS, _COLUMNS, _TOTAL, _LENGTHS, _COS, _SIN = range(5, 11)  # the numbers of those inputs


@handles(
    "SparseAttention",
    inputs=11,
    attributes="do_rotary kv_num_heads num_heads rotary_interleaved scale sparse_block_size",
)
def sparse_attention(call: OnnxCall) -> list[Tensor]:
    """The heads take the layouts in turn."""
    if (block := call.attribute("sparse_block_size")) < 1:
        raise ModelError(f"the size of a block must be positive, but is {block}")
    last_positions = elementwise(lambda length: length - 1, call[_LENGTHS])
    operands = [call.optional(n) for n in range(_ROW_STARTS)]
    dense = replace(call, inputs=[*operands, last_positions, call[_TOTAL], call.optional(_COS), call.optional(_SIN)])
    step = cached_step(dense)
    scores = masked_scores(dense, step)
    seen = _seen_blocks(call[_ROW_STARTS], call[_COLUMNS], step, block)
    _, layouts, _, blocks = seen.shape

    def element(b: Expr, h: Expr, s: Expr, j: Expr) -> Expr:
        row = (scalar.cast(step.starts[b], INDEX) % block + s) // block
        is_seen = scalar.where(j // block < blocks, seen[b, h % layouts, row, j // block], False)
        return scalar.where(is_seen, scores[b, h, s, j], -math.inf)

    return [merge_heads(attend(compute(scores.shape, element), step.value)), *step.present]


def _seen_blocks(row_starts: Tensor, columns: Tensor, step: CachedStep, block: int) -> Tensor:
    """Expands the layouts, which are in CSR form, to bools of [batch, layouts, blocks of queries, blocks of keys].

    Only the rows that this call's queries fall in are expanded, as a whole layout may have millions of blocks.
    """
    require_rank(row_starts, "the starts of the rows", 2, 2)
    require_rank(columns, "the columns", 2, 2)
    layouts = same_size(row_starts.shape[0], columns.shape[0], "the numbers of layouts")
    blocks, (batch, _, steps, _) = row_starts.shape[1] - 1, step.query.shape
    require(scalar.lt(0, layouts), "there are no layouts")
    covered = blocks * block
    require(scalar.le(step.total, covered), "the layouts cover {} positions of {}", covered, step.total)

    def mark(b: Expr, layout: Expr, offset: Expr, n: Expr) -> tuple[list[Expr], Expr, Expr]:
        """Marks the n-th block of a row, if the row has so many."""
        row = scalar.minimum(scalar.cast(step.starts[b], INDEX) // block + offset, blocks - 1)
        entry = scalar.cast(row_starts[layout, row], INDEX) + n
        is_in_row = entry < scalar.cast(row_starts[layout, row + 1], INDEX)
        column = scalar.where(scalar.within(entry, columns.shape[1]), scalar.cast(columns[layout, entry], INDEX), -1)
        failure = scalar.fail("a sparse layout names a block that does not exist", BOOL)
        applies = scalar.where(is_in_row & ~scalar.within(column, blocks), failure, is_in_row)
        return [b, layout, offset, column], TRUE, applies

    shape = (batch, layouts, as_size(scalar.ceildiv(steps, block) + 1), blocks)
    return scatter(full(shape, scalar.const(False, BOOL)), shape, mark)
