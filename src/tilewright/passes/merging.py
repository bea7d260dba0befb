"""Rebuilds a graph in which some computes have absorbed the others."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilewright.ir.definitions import Compute
from tilewright.ir.graph import Definition, Graph, Node, Origin, Tensor, copy, is_effect

Merged = tuple[Definition, Sequence[Tensor], tuple[Origin, ...]]  # its inputs are tensors of the old graph


def with_merged_computes(graph: Graph, merged: Mapping[Node, Merged]) -> Graph:
    """Each compute in `merged` is replaced, every other compute dropped, and the other nodes copied."""
    new = {tensor: tensor for tensor in graph.inputs}
    effects = []
    for node in graph.nodes:
        if node in merged:
            definition, inputs, origins = merged[node]
            made = Node(definition, [new[t] for t in inputs], origins)
        elif isinstance(node.definition, Compute):
            continue
        else:
            made = copy(node, [new[t] for t in node.inputs])
            effects += [made] if is_effect(made) else []
        new.update(zip(node.outputs, made.outputs, strict=True))
    return Graph(graph.inputs, tuple(new[t] for t in graph.outputs), tuple(effects))
