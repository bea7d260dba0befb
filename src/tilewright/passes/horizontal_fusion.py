"""Stacks contractions that differ only in their weights, such as attention's three projections, into a wider one.

    q = x @ wq + bq        ->        stack[m] = x @ [wq, wk][m] + [bq, bk][m]
    k = x @ wk + bk                  q, k = stack[0], stack[1]

As here, what each then does alike with weights of its own is stacked too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.ir import builder
from tilewright.ir.builder import compute, constant
from tilewright.ir.contraction import contraction_of
from tilewright.ir.definitions import Compute, axes_of, operand
from tilewright.ir.expr import FAILURE, Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter, renaming

Family = tuple[Node, ...]  # nodes with one definition, which become one node


def fuse_horizontally(graph: Graph) -> Graph:
    families = _families(graph)
    stacks: dict[Family, Tensor] = {}

    def visit(node: Node, inputs: list[Tensor]) -> Sequence[Tensor] | None:
        if (family := families.get(node)) is None:
            return None
        with builder.originating(*dict.fromkeys(origin for member in family for origin in member.origins)):
            if family not in stacks:
                stacks[family] = _stacked(family, inputs, stacks)
        with builder.originating(*node.origins):
            return [compute(node.output.shape, lambda *i: stacks[family][(family.index(node), *i)])]

    with builder.scope():
        return transform(graph, visit) if families else graph


def _families(graph: Graph) -> dict[Node, Family]:
    readers = graph.readers()
    alike: dict[tuple[Compute, Tensor], list[Node]] = {}
    for node in graph.nodes:
        data = _data_of(node)
        contraction = None if data is None else contraction_of(_compute(node))
        if data is not None and contraction is not None and contraction.has_weights:
            alike.setdefault((_compute(node), data), []).append(node)
    families: dict[Node, Family] = {}
    for nodes in alike.values():
        family = tuple(nodes) if len(nodes) > 1 else None
        while family is not None:
            families |= dict.fromkeys(family, family)
            family = _next_family(family, readers)
    return families


def _next_family(family: Family, readers: Mapping[Tensor, Sequence[Node]]) -> Family | None:
    """Returns the members' readers, if each has just one, and they all do the same with weights of their own."""
    if any(len(readers.get(node.output, ())) != 1 for node in family):
        return None
    following = tuple(readers[node.output][0] for node in family)
    if len({node.definition for node in following}) != 1:
        return None
    if any(_data_of(node) is None or _compute(node).reducer for node in following):
        return None
    return following


def _data_of(node: Node) -> Tensor | None:
    """Returns the one input of a compute that is not a weight, if it has weights too and cannot fail."""
    if not isinstance(node.definition, Compute) or FAILURE in node.definition.body.sources:
        return None
    data = [tensor for tensor in node.inputs if tensor.array is None]
    return data[0] if len(data) == 1 and len(node.inputs) > 1 else None


def _compute(node: Node) -> Compute:
    assert isinstance(node.definition, Compute)
    return node.definition


def _stacked(family: Family, inputs: Sequence[Tensor], stacks: dict[Family, Tensor]) -> Tensor:
    """Returns the members' results along a new first axis. `inputs` are those of any member, in the new graph."""
    definition = _compute(family[0])
    sources = []
    for position, given in enumerate(inputs):
        of_members = [node.inputs[position] for node in family]
        weights = [tensor.array for tensor in of_members if tensor.array is not None]
        if weights:
            sources.append(constant(np.stack(weights), given.dtype))
        else:  # The data is the previous family's stack, or else one tensor that all the members share.
            producers = tuple(tensor.node for tensor in of_members)
            sources.append(stacks.get(producers, given))
    shape = (len(family), *definition.shape)
    member, *axes = axes_of(shape)
    buffers = {old: operand(position, sources[position]) for position, old in enumerate(definition.operands)}

    def read(old: Buffer, indices: list[Expr]) -> Expr:
        new = buffers[old]
        is_stacked = len(new.shape) > len(old.shape)
        return new.at(member, *indices) if is_stacked else new.at(*indices)

    body = Rewriter(read=read)(renaming(definition.axes, axes)(definition.body))
    stacked = Compute(tuple(buffers.values()), shape, body, definition.reduce_shape, definition.reducer)
    return builder.emit(stacked, sources).output
