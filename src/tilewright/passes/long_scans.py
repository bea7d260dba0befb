"""Cuts a long running sum into blocks, so that a GPU has many scans to run side by side.

    totals[b] = sum of x[64 * b + k]        carried = the running sum of totals, cut in the same way if it is long
    y[64 * b + k] = the running sum of block b, which starts from carried[b - 1]

The same goes for a running minimum or maximum of integers. A product is left whole, as a block's might overflow.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.builder import compute, reduce, reduce_axis, scan
from tilewright.ir.definitions import Scan
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Expr, Size, as_size, index, walk
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import typical
from tilewright.ir.ordered import recurrence_of
from tilewright.ir.reducer import MAXIMUM, MINIMUM, SUM, Reducer
from tilewright.ir.rewrite import Rewriter, renaming
from tilewright.operators.sizes import replaced

BLOCK_STEPS = 64
MIN_STEPS = 8 * BLOCK_STEPS  # fewer do not repay the launches
ENOUGH_SCANS = 1 << 13  # to keep a GPU busy as they are

Term = Callable[[Sequence[Size]], Expr]


def split_long_scans(graph: Graph) -> Graph:
    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.definition, Scan):
            return None
        with builder.originating(*node.origins):
            return _split(node.definition, inputs)

    if not any(isinstance(node.definition, Scan) for node in graph.nodes):
        return graph
    with builder.scope():
        return transform(graph, visit)


def _split(definition: Scan, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    stage = definition.stage
    recurrence = recurrence_of(stage)
    assert recurrence is not None
    step, axis, length = recurrence.step, recurrence.axis, stage.shape[recurrence.axis]
    reducer = next((reducer for reducer in (SUM, MINIMUM, MAXIMUM) if reducer.operation == step.op), None)
    terms = [e for e in step.args if recurrence.state not in walk(e)]
    if reducer is None or recurrence.state not in step.args or len(terms) != 1:
        return None
    is_long = not isinstance(length, int) or length >= MIN_STEPS
    scans = math.prod(map(typical, replaced(stage.shape, axis)))
    if not is_long or scans >= ENOUGH_SCANS or recurrence.initial is not reducer.identity(step.dtype):
        return None
    term = Rewriter(read=lambda source, at: inputs[stage.operands.index(source)][at])(terms[0])

    def forwards(i: Sequence[Size]) -> Sequence[Size]:
        return replaced(i, axis, length - 1 - i[axis]) if recurrence.is_reversed else i

    def term_at(i: Sequence[Size]) -> Expr:
        return renaming(stage.axes, list(map(index, forwards(i))))(term)

    running = _in_blocks(stage.shape, axis, reducer, term_at, stage.dtype)
    return [compute(stage.shape, lambda *i: running(forwards(i)))]


def _in_blocks(shape: Sequence[Size], axis: int, reducer: Reducer, term: Term, dtype: DType) -> Term:
    """Returns a function that gives an element of the scan of some terms."""
    blocks = as_size(scalar.ceildiv(shape[axis], BLOCK_STEPS))
    totals_shape = replaced(shape, axis, blocks)

    def in_block(i: Sequence[Size], step: Expr) -> Expr:
        at = i[axis] * BLOCK_STEPS + step
        value = term(replaced(i, axis, at))
        return scalar.where(at < shape[axis], value, reducer.identity(value.dtype))

    k = reduce_axis(BLOCK_STEPS)
    totals = compute(totals_shape, lambda *i: reduce(reducer, in_block(i, k), [k]))
    identity = reducer.identity(totals.dtype)
    if typical(blocks) >= MIN_STEPS:
        carried = _in_blocks(totals_shape, axis, reducer, totals.__getitem__, totals.dtype)
    else:
        carried = scan(totals_shape, axis, identity, lambda state, *i: reducer.combine(state, totals[i])).__getitem__

    def step(state: Expr, *i: Expr) -> Expr:
        block, position = replaced(i, axis + 1), i[axis + 1]
        start = scalar.where(block[axis] > 0, carried(replaced(block, axis, block[axis] - 1)), identity)
        return reducer.combine(scalar.where(position > 0, state, start), in_block(block, position))

    blocked = scan(replaced(shape, axis, blocks, BLOCK_STEPS), axis + 1, identity, step, dtype)
    return lambda i: blocked[replaced(i, axis, i[axis] // BLOCK_STEPS, i[axis] % BLOCK_STEPS)]
