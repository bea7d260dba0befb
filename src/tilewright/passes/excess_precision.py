"""Keeps float32 between nodes of 16-bit floats, where the model does not itself ask for the rounding.

Such a node computes in float32 and rounds its result. This pass gives it a second result from before the rounding,
which the nodes after it read instead:

    p = float16(float32(d) * float32(d))      ->     p_wide = float32(d) * float32(d)
    v = float16(sum of float32(p))                   v = float16(sum of p_wide)

So a square beyond 65,504 does not become an infinity on its way to a mean. The rounded results remain where something
needs them: outputs, nodes other than computes, and contractions that the target multiplies in 16 bits.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.builder import Operands, compute, emit, opened
from tilewright.ir.definitions import Compute
from tilewright.ir.dtypes import FLOAT32, FLOAT64, HALVES
from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.intrinsics import select_intrinsic
from tilewright.ir.rewrite import rebuild
from tilewright.passes.reindex import contraction_in
from tilewright.passes.simplify import constant_tensors
from tilewright.target import Target


def keep_excess_precision(graph: Graph, target: Target) -> Graph:
    candidates = {node for node in graph.nodes if _may_stay_wide(node)}
    if not candidates:
        return graph
    candidates -= {tensor.node for tensor in constant_tensors(graph)}  # weights stay as small as they are stored
    candidates -= _nodes_of_16_bit_contractions(graph, target)
    unrounded: dict[Tensor, Tensor] = {}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if node not in candidates or not isinstance(definition, Compute):
            return None
        has_wide_input = any(tensor in unrounded or tensor.dtype in (FLOAT32, FLOAT64) for tensor in inputs)
        if _only_moves_data(definition) and not has_wide_input:
            return None
        if definition.reducer and definition.dtype in HALVES:
            return None
        widening = _Widening(unrounded)
        body = opened(Node(definition, inputs), definition.axes)
        operands = Operands()
        body = operands.close(widening.wide(body) if body.dtype in HALVES else widening.rewritten(body))
        with builder.originating(*node.origins):
            wider = Compute(operands.buffers, definition.shape, body, definition.reduce_shape, definition.reducer)
            result = emit(wider, operands.tensors).output
            if result.dtype is definition.dtype:
                return [result]
            rounded = compute(result.shape, lambda *i: scalar.cast(result[i], definition.dtype))
        unrounded[rounded] = result
        return [rounded]

    with builder.scope():
        return transform(graph, visit)


class _Widening:
    """Rewrites expressions so that no 16-bit float stands between two float32 operations."""

    def __init__(self, unrounded: Mapping[Tensor, Tensor]) -> None:
        self._unrounded = unrounded
        self._done: dict[Expr, Expr] = {}

    def rewritten(self, e: Expr) -> Expr:
        """Returns `e` in its own type, with the roundings to 16 bits taken out from under its casts."""
        if e not in self._done:
            if e.op == "cast" and e.args[0].dtype in HALVES:
                self._done[e] = scalar.cast(self.wide(e.args[0]), e.dtype)
            else:
                self._done[e] = rebuild(e, [self.rewritten(arg) for arg in e.args]) if e.args else e
        return self._done[e]

    def wide(self, half: Expr) -> Expr:
        """Returns what a 16-bit float was before its rounding, as a float32."""
        if half.op == "cast":
            return self.rewritten(half.args[0])
        if half.op == "select":
            condition, then, otherwise = half.args
            return scalar.where(self.rewritten(condition), self.wide(then), self.wide(otherwise))
        if half.op == "load" and half.value in self._unrounded:
            return scalar.load(self._unrounded[half.value], [self.rewritten(i) for i in half.args])
        return scalar.cast(self.rewritten(half), FLOAT32)


def _may_stay_wide(node: Node) -> bool:
    if not isinstance(node.definition, Compute) or not any(t.dtype in HALVES for t in (*node.inputs, node.output)):
        return False
    return bool(node.origins) and all(origin.may_stay_wide for origin in node.origins)


def _only_moves_data(definition: Compute) -> bool:
    """Whether a compute does no arithmetic on floats, as a view, a padding or a cast does none."""
    moves = ("load", "const", "fail", "select", "cast")
    return not definition.reducer and all(e.op in moves for e in walk(definition.body) if e.dtype.is_float)


def _nodes_of_16_bit_contractions(graph: Graph, target: Target) -> set[Node]:
    """Returns the contractions that the target may do in 16 bits, and the casts and views that widen their operands."""
    native_types = [dtype for dtype in HALVES if select_intrinsic(target.fast_intrinsics, [dtype], [dtype])]
    if not native_types:
        return set()
    is_contraction = functools.cache(contraction_in)
    computes = {node: node.definition for node in graph.nodes if isinstance(node.definition, Compute)}
    nodes = {node for node, definition in computes.items() if is_contraction(definition)}
    for node in reversed(computes):
        if node in nodes:
            producers = [tensor.node for tensor in node.inputs if tensor.dtype is FLOAT32]
            nodes.update(source for source in producers if source in computes and _only_moves_data(computes[source]))
    other_types = set(HALVES) - set(native_types)
    return {node for node in nodes if not any(tensor.dtype in other_types for tensor in node.inputs)}
