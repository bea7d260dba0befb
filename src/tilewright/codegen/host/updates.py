"""Decides which scatters and appends work in place, and orders the nodes of a graph so that more of them can."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tilewright.codegen.host.memory import Memory
from tilewright.ir.definitions import Append, Branch, Loop, Scatter
from tilewright.ir.graph import Check, Node, Tensor
from tilewright.ir.kernel import Alias
from tilewright.ir.state import Preserve


def original(tensor: Tensor) -> Tensor:
    """Returns the tensor whose memory this one is a view of, or else itself."""
    while isinstance(tensor.node.definition, Alias):
        tensor = tensor.node.inputs[0]
    return tensor


def can_update_in_place(
    node: Node, dead: Collection[Tensor], memory: Mapping[Tensor, Memory], targets: Mapping[Tensor, Memory]
) -> bool:
    """Says whether a node is a scatter or an append that should write into the memory of its first input.

    No later node reads the `dead` tensors. `targets` has where outputs must end up.
    """
    definition = node.definition
    if not isinstance(definition, Scatter | Append):
        return False
    base, *others = node.inputs
    # Later readers of the base do not mind an append that leaves all of it as it is.
    only_adds = isinstance(definition, Append) and definition.kept == base.shape[definition.axis]
    if base not in memory or base in others or not (base in dead or only_adds):
        return False
    can_be_undone = isinstance(definition, Append) or isinstance(base.node.definition, Preserve)
    if not (memory[base].is_private or (memory[base].is_state and memory[base].users == 1 and can_be_undone)):
        return False
    if node.output in targets and not (memory[base].is_block and targets[node.output].is_block):
        return False  # the result would have to be copied anyway
    if isinstance(definition, Append):
        return memory[base].is_block
    formulas = (*definition.indices, definition.value, definition.condition)
    reads_base = any(definition.operands[0] in formula.sources for formula in formulas)
    return not reads_base


def readers_first(nodes: Sequence[Node], donated: Collection[Tensor]) -> list[Node]:
    """Returns the nodes, with each update of a `donated` input put off until the others have read the old value."""
    order = list(nodes)
    if not donated:
        return order
    updatable = set(donated)
    for node in nodes:
        changed = updatable.intersection(map(original, _bases(node)))
        if not changed:
            continue
        updatable.update(node.outputs)
        first = order.index(node)
        readers = [n for n in range(first, len(order)) if changed.intersection(map(original, order[n].inputs))]
        end = readers[-1] + 1
        order[first:end] = _put_off(node, order[first + 1 : end])
    return order


def _bases(node: Node) -> Sequence[Tensor]:
    """Returns the inputs whose memory a node's results might take."""
    match definition := node.definition:
        case Append() | Scatter() | Preserve():
            return node.inputs[:1]
        case Branch():
            return node.inputs[1:]
        case Loop():
            return node.inputs[2 : 2 + definition.carried]
    return ()


def _put_off(update: Node, following: Sequence[Node]) -> list[Node]:
    """Returns those of the following nodes that can run before the update, then the update, and then the rest."""
    before = []
    after = [update]
    tensors = set(update.outputs)  # what the nodes in `after` define
    symbols = set(update.definition.binds)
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
