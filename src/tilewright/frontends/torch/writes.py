"""Turns writes in place into new values, while a graph of core ATen operators is being built.

After `y[0] = z`, the value of `y` is `select_scatter(y, z, 0, 0)`, and any view of `y` that is read later is taken
again from that. A write through another kind of view gives that view a new value, and leaves its base unreadable.
"""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node

from tilewright.frontends.torch.expansions import NeedsRetracing

aten = torch.ops.aten
# Each takes the base, the view's new value, and then the view's own arguments.
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}
_WHOLE_VIEWS = (aten.alias.default, aten.detach.default)


def base_of(node: Node) -> Node | None:
    """Returns the node that this one is a view of, if it is a view."""
    source = node.args[0] if node.target is operator.getitem else node
    return node.args[0] if getattr(source.target, "is_view", False) else None


def owner_of(node: Node) -> Node:
    """Returns the node whose memory this one uses."""
    while (base := base_of(node)) is not None:
        node = base
    return node


class Writes:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._newer: dict[Node, Node | None] = {}  # None stands for a value that is unknown
        self._protected: set[Node] = set()

    def protect(self, node: Node) -> None:
        """Leaves any write to this node's memory for PyTorch to work out."""
        self._protected.add(owner_of(node))

    def latest(self, node: Node) -> Node:
        """Returns a node with the value that this one has after the writes so far."""
        views, source = [], node
        while source not in self._newer:
            if (base := base_of(source)) is None:
                return node
            views.append(source)
            source = base
        newest = source
        while newest in self._newer:
            if (newest := self._newer[newest]) is None:
                raise NeedsRetracing(f"{node.name} is read after a write to another view of its memory")
        self._newer[source] = newest  # so that many writes to one tensor take linear time
        for view in reversed(views):
            newest = self._like(view, view.target, (newest, *view.args[1:]), view.kwargs)
        return newest

    def write(self, target: Node, value: Node) -> None:
        owner = owner_of(target)
        if owner.op != "call_function" or owner in self._protected or owner in self._newer:
            raise NeedsRetracing(f"{owner.name} is changed in place")
        value = self._like(target, aten.clone.default, (value,), {})  # which has memory of its own
        while target.target in _SCATTERS or target.target in _WHOLE_VIEWS:
            base, *position = target.args
            if target.target in _SCATTERS:
                value = self._like(base, _SCATTERS[target.target], (base, value, *position), target.kwargs)
            target = base
        self._newer[owner] = None
        self._newer[target] = value

    def _like(self, model: Node, target: object, args: tuple[object, ...], kwargs: dict[str, object]) -> Node:
        """Adds a node whose result has the type, shape and strides of `model`."""
        node = self._graph.call_function(target, args, kwargs)
        node.meta = dict(model.meta)
        return node
