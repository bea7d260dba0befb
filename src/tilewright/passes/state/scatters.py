"""Says which rows of a state each scatter overwrites, so that it may work in place and still be undone."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.ir import builder, scalar
from tilewright.ir.appends import bases_of
from tilewright.ir.definitions import Scatter, axes_of
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.indexing import flatten
from tilewright.ir.rewrite import Rewriter
from tilewright.ir.state import Preserve, state_inputs


def with_scatters_preserved(graph: Graph) -> Graph:
    from_state = set(state_inputs(graph))
    for node in graph.nodes:
        if not node.definition.regions and not from_state.isdisjoint(bases_of(node)):
            from_state.update(node.outputs)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if not isinstance(node.definition, Scatter) or node.output not in from_state:
            return None
        with builder.originating(*node.origins):
            base = _preserved(node.definition, inputs)
        return Node(node.definition, [base, *inputs[1:]], node.origins).outputs

    with builder.scope():  # whose checks are needless, as nothing here is larger than a scatter's domain
        return transform(graph, visit)


def _preserved(scatter: Scatter, inputs: Sequence[Tensor]) -> Tensor:
    base, tensors = inputs[0], dict(zip(scatter.operands, inputs, strict=True))
    whole = _whole_axes(scatter)
    first = [*scatter.indices[: base.rank - whole], *[ZERO] * whole]
    start = scalar.where(scatter.condition, flatten(first, base.shape) * base.dtype.bytes, -1)
    opened = Rewriter(read=lambda source, at: tensors[source][at])(start)
    starts = builder.compute(scatter.domain[: len(scatter.domain) - whole], lambda *_: opened)
    row_bytes = (*base.shape[base.rank - whole :], base.dtype.bytes)
    return builder.emit(Preserve(base.type, row_bytes), [base, starts]).output


def _whole_axes(scatter: Scatter) -> int:
    """Counts the last axes of the base that every update covers from end to end."""
    axes, shape = axes_of(scatter.domain), scatter.operands[0].shape

    def is_whole(n: int) -> bool:
        others: list[Expr] = [*scatter.indices[:-n], scatter.condition]
        is_direct = scatter.indices[-n] is axes[-n] and scatter.domain[-n] == shape[-n]
        return is_direct and not any(axes[-n] in e.variables for e in others)

    count = 0
    while count < min(len(axes), len(shape)) and is_whole(count + 1):
        count += 1
    return count
