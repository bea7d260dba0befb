"""Writes `torch.no_grad()` and `detach_` as `detach`, the one way to stop a gradient that decomposition keeps."""

from __future__ import annotations

import copy

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

aten = torch.ops.aten


def with_explicit_detaches(module: GraphModule) -> GraphModule:
    """Returns a copy. Its nodes keep their names, so the program's signature still fits."""
    copied = copy.deepcopy(module)
    for original, node in zip(module.graph.nodes, copied.graph.nodes, strict=True):
        node.name = original.name  # copying renames a node such as `input`, which shadows a builtin
    for part in copied.modules():
        if not isinstance(part, GraphModule):
            continue
        for node in part.graph.nodes:
            if node.target is aten.detach_.default:
                node.target = aten.detach.default
            elif node.target is torch.ops.higher_order.wrap_with_set_grad_enabled and not node.args[0]:
                _detach_results(part.get_submodule(node.args[1].target).graph)
        part.recompile()  # a module comes before those inside it, so nothing changes it after this
    return copied


def _detach_results(graph: Graph) -> None:
    def detached(result: Node) -> Node:
        if not isinstance(result.meta.get("val"), torch.Tensor):
            return result
        node = graph.call_function(aten.detach.default, (result,))
        node.meta = dict(result.meta)
        return node

    output = graph.output_node()
    with graph.inserting_before(output):
        output.args = map_arg(output.args, detached)
