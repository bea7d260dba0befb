"""Orders the nodes of a graph so that an update is the last reader of what it changes, and can work in place."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilewright.ir.definitions import Append, Branch, Loop, Scatter
from tilewright.ir.graph import Check, Node, Tensor
from tilewright.ir.kernel import Alias


def original(tensor: Tensor) -> Tensor:
    """The tensor whose memory this one is a view of, or else itself."""
    while isinstance(tensor.node.definition, Alias):
        tensor = tensor.node.inputs[0]
    return tensor


def readers_first(nodes: Sequence[Node], donated: Collection[Tensor]) -> list[Node]:
    """The nodes, with each update of a `donated` input put off until the others have read the old value."""
    order, updatable = list(nodes), set(donated)
    for node in nodes if donated else ():
        if changed := updatable.intersection(map(original, _bases(node))):
            updatable.update(node.outputs)
            first = order.index(node)
            last = max(n for n in range(first, len(order)) if not changed.isdisjoint(map(original, order[n].inputs)))
            order[first : last + 1] = _put_off(node, order[first + 1 : last + 1])
    return order


def _bases(node: Node) -> Sequence[Tensor]:
    """The inputs whose memory a node's results might take."""
    match definition := node.definition:
        case Append() | Scatter():
            return node.inputs[:1]
        case Branch():
            return node.inputs[1:]
        case Loop():
            return node.inputs[2 : 2 + definition.carried]
    return ()


def _put_off(update: Node, following: Sequence[Node]) -> list[Node]:
    """Those of the following nodes that can run before the update, then the update, and then the rest."""
    before, after = [], [update]
    tensors, symbols = set(update.outputs), set(update.definition.binds)
    for n, node in enumerate(following):
        if tensors.isdisjoint(node.inputs) and symbols.isdisjoint(node.symbols):
            before.append(node)
        elif isinstance(node.definition, Check) and not set(node.symbols) <= set(update.definition.binds):
            # It is about more than the update's results, so any later node may rely on it to stay in range.
            return [*before, *after, *following[n:]]
        else:
            after.append(node)
            tensors.update(node.outputs)
            symbols.update(node.definition.binds)
    return before + after
