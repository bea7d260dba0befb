"""Stacks products that differ only in their weights, such as attention's three projections, into one wider product.

What each then does alike with weights of its own, such as adding a bias, is stacked too.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.ir import builder
from tilewright.ir.builder import compute, constant
from tilewright.ir.contraction import contraction_of
from tilewright.ir.definitions import Compute, axes_of, operand
from tilewright.ir.expr import FAILURE, Expr
from tilewright.ir.graph import Graph, Node, Tensor, transform
from tilewright.ir.loops import Buffer
from tilewright.ir.rewrite import Rewriter, renaming

Family = tuple[Node, ...]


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
    readers, alike = graph.readers(), dict[object, list[Node]]()
    for node in graph.nodes:
        if (data := _data_of(node)) and (found := contraction_of(_compute(node))) and found.has_weights:
            alike.setdefault((node.definition, data), []).append(node)
    families: dict[Node, Family] = {}
    for family in (tuple(nodes) for nodes in alike.values() if len(nodes) > 1):
        while family:
            families |= dict.fromkeys(family, family)
            following = tuple(readers[node.output][0] for node in family if len(readers.get(node.output, ())) == 1)
            is_alike = len(following) == len(family) and len({node.definition for node in following}) == 1
            is_next = is_alike and all(_data_of(node) and not _compute(node).reducer for node in following)
            family = following if is_next else ()
    return families


def _data_of(node: Node) -> Tensor | None:
    """The one input of a compute that is not a weight, if it has weights too."""
    data = [tensor for tensor in node.inputs if tensor.array is None]
    is_plain = isinstance(node.definition, Compute) and FAILURE not in node.definition.body.sources
    return data[0] if is_plain and len(data) == 1 < len(node.inputs) else None


def _compute(node: Node) -> Compute:
    assert isinstance(node.definition, Compute)
    return node.definition


def _stacked(family: Family, inputs: Sequence[Tensor], stacks: dict[Family, Tensor]) -> Tensor:
    """`inputs` are those of any member."""
    definition, sources = _compute(family[0]), []
    for given, each in zip(inputs, zip(*(node.inputs for node in family), strict=True), strict=True):
        arrays = [tensor.array for tensor in each if tensor.array is not None]
        producers = tuple(tensor.node for tensor in each)
        sources.append(constant(np.stack(arrays), given.dtype) if arrays else stacks.get(producers, given))
    shape = (len(family), *definition.shape)
    member, *axes = axes_of(shape)
    buffers = {old: operand(n, sources[n]) for n, old in enumerate(definition.operands)}

    def read(old: Buffer, indices: list[Expr]) -> Expr:
        return buffers[old].at(*[member][: len(buffers[old].shape) - len(old.shape)], *indices)

    body = Rewriter(read=read)(renaming(definition.axes, axes)(definition.body))
    stacked = Compute(tuple(buffers.values()), shape, body, definition.reduce_shape, definition.reducer)
    return builder.emit(stacked, sources).output
