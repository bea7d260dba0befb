"""Finds the computes that only change the end of a value that a loop carries, and writes them as `Append`.

    y[i] = where(i < n, x[i], row[i - n])     becomes     tail[i] = row[i]
                                                          y = Append(x, tail), keeping n rows of x

The memory plan can then leave the kept rows where they are, so that an iteration costs what it adds.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.ir import scalar
from tilewright.ir.definitions import Append, Branch, Compute, Loop, Scatter, axes_of
from tilewright.ir.expr import FALSE, Expr, Size, as_size, index
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.rewrite import renaming


class _Prefix(NamedTuple):
    """A compute's result starts with the first `rows` of one of its operands, along `axis`."""

    operand: int
    axis: int
    rows: Size


def with_appends(graph: Graph, old: Collection[Tensor], new: Iterable[Tensor]) -> Graph:
    """The graph with an `Append` for each compute that can be one, on the way from `old` inputs to `new` outputs."""
    bases = {node: bases_of(node) for node in graph.nodes}
    from_old, to_new = set(old), set(new)
    for node in graph.nodes:
        if not from_old.isdisjoint(bases[node]):
            from_old.update(node.outputs)
    for node in reversed(graph.nodes):
        if not to_new.isdisjoint(node.outputs):
            to_new.update(bases[node])
    on_the_way = from_old & to_new

    def arm(region: Graph, given: Sequence[Tensor], results: Sequence[Tensor]) -> Graph:
        inputs = [inner for inner, outer in zip(region.inputs, given, strict=True) if outer in from_old]
        outputs = [inner for inner, outer in zip(region.outputs, results, strict=True) if outer in to_new]
        return with_appends(region, inputs, outputs)

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        definition = node.definition
        if on_the_way.isdisjoint(node.outputs):
            return None
        if isinstance(definition, Branch):
            split = 1 + len(definition.then.inputs)
            then = arm(definition.then, node.inputs[1:split], node.outputs)
            otherwise = arm(definition.otherwise, node.inputs[split:], node.outputs)
            return Node(definition.with_regions([then, otherwise]), inputs, node.origins).outputs
        if isinstance(definition, Compute) and not definition.is_reshape and (prefix := _prefix(definition)):
            tail, read = _tail(definition, prefix)
            rows = Node(tail, [inputs[position] for position in read], node.origins).output
            append = Append(node.output.type, prefix.axis, prefix.rows)
            return Node(append, [inputs[prefix.operand], rows], node.origins).outputs
        return None

    return transform(graph, visit)


def bases_of(node: Node) -> Sequence[Tensor]:
    """The inputs whose memory a node's results might take."""
    match definition := node.definition:
        case Branch() | Loop():
            return node.inputs
        case Append() | Scatter():
            return node.inputs[:1]
        case Compute() if definition.is_reshape:
            return node.inputs
        case Compute() if prefix := _prefix(definition):
            return [node.inputs[prefix.operand]]
    return ()


def _prefix(compute: Compute) -> _Prefix | None:
    """What the result keeps of an operand, along the outermost axis in memory. A fixed size has nothing to gain."""
    axis = next((axis for axis, size in enumerate(compute.shape) if size != 1), None)
    if compute.reducer or axis is None or isinstance(compute.shape[axis], int):
        return None
    first, rows = compute.body, index(compute.shape[axis])
    while first.op == "select" and (end := _upper_bound(first.args[0], compute.axes[axis])) is not None:
        first, rows = first.args[1], scalar.minimum(rows, scalar.maximum(end, 0))
    if first.op != "load" or first.args != compute.axes:
        return None
    sizes = enumerate(zip(first.value.shape, compute.shape, strict=True))
    has_same_rows = scalar.all_of(scalar.eq(old, new) for other, (old, new) in sizes if other != axis)
    if has_same_rows is FALSE:
        return None
    return _Prefix(compute.operands.index(first.value), axis, as_size(scalar.where(has_same_rows, rows, 0)))


def _upper_bound(condition: Expr, variable: Expr) -> Expr | None:
    """The size `n`, if the condition is `variable < n`."""
    if condition.op != "lt" or condition.args[0] is not variable:
        return None
    bound = condition.args[1]
    return bound if not bound.sources and all(v.op == "symbol" for v in bound.variables) else None


def _tail(compute: Compute, prefix: _Prefix) -> tuple[Compute, list[int]]:
    """The rows of a compute that follow its prefix, and the positions of the operands that they still read."""
    shape = list(compute.shape)
    shape[prefix.axis] = as_size(index(shape[prefix.axis]) - prefix.rows)
    at = list(axes_of(shape))
    at[prefix.axis] += prefix.rows
    body = renaming(compute.axes, at)(compute.body)
    read = [position for position, operand in enumerate(compute.operands) if operand in body.sources]
    operands = tuple(compute.operands[position] for position in read)
    return replace(compute, operands=operands, shape=tuple(shape), body=body), read
