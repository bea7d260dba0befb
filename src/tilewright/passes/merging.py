"""Rebuilds a graph in which some computes have absorbed the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Definition, Graph, Node, Origin, Tensor, copy, is_effect


class MergedNode(NamedTuple):
    """What replaces a compute. Its inputs are tensors of the old graph."""

    definition: Definition
    inputs: Sequence[Tensor]
    origins: tuple[Origin, ...]


def with_merged_computes(graph: Graph, merged: Mapping[Node, MergedNode]) -> Graph:
    """Replaces each compute in `merged`, drops every other compute, and copies the remaining nodes."""
    new_tensors = {tensor: tensor for tensor in graph.inputs}
    effects = []
    for node in graph.nodes:
        if node in merged:
            definition, inputs, origins = merged[node]
            new_node = Node(definition, [new_tensors[tensor] for tensor in inputs], origins)
        elif isinstance(node.definition, Compute):
            continue
        else:
            new_node = copy(node, [new_tensors[tensor] for tensor in node.inputs])
            if is_effect(new_node):
                effects.append(new_node)
        new_tensors.update(zip(node.outputs, new_node.outputs, strict=True))
    return Graph(graph.inputs, tuple(new_tensors[tensor] for tensor in graph.outputs), tuple(effects))
