"""Shares a graph between PyTorch and compiled parts, which take turns.

Views and arithmetic on sizes cost nothing, so each side works out for itself those that it reads. A result that is a
view is therefore a real one, with the memory and strides that autograd and the user expect.
"""

from __future__ import annotations

import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

from tilewright.errors import UnsupportedError
from tilewright.frontends.torch.call import is_random, operator_name
from tilewright.frontends.torch.translator import examples_around, label, require_dense

_FREE = {"empty.memory_format", "sym_size.int", "sym_numel"}
# These are not for lack of a handler: they concern PyTorch's own memory, errors and generator.
_PYTORCHS = {
    *("sym_stride.int", "sym_storage_offset"),
    *("_assert_scalar", "_assert_async", "_assert_async.msg"),
    *("higher_order::run_and_save_rng_state", "higher_order::run_with_rng_state"),
}


class Part(NamedTuple):
    turn: int  # odd, as the even ones are PyTorch's
    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]


class Partition:
    def __init__(self, module: GraphModule, handled: Container[str], refused: Mapping[Node, Sequence[str]]) -> None:
        self._module = module
        self._order = {node: n for n, node in enumerate(module.graph.nodes)}
        self._turns: dict[Node, int] = {}
        self._ours: set[Node] = set()
        self._shared: set[Node] = set()
        self.unsupported: dict[str, None] = {}
        latest = 0  # PyTorch's nodes keep their order, for the sake of random numbers and other effects
        for node in self._order:
            lacks = refused.get(node) or _lacks(node, handled)
            self.unsupported.update(dict.fromkeys(lacks))
            turn = max((self._turns[source] for source in node.all_input_nodes), default=0)
            if node.target is operator.getitem:
                for side in (self._ours, self._shared):
                    side.update([node] if node.args[0] in side else [])
            elif node.op == "placeholder":
                pass
            elif lacks or _is_pytorchs(node):
                turn = latest = max(turn + turn % 2, latest)
            elif _is_free(node):
                self._shared.add(node)
            else:
                self._ours.add(node)
                turn |= 1
            self._turns[node] = turn
        theirs = [node for node in self._order if node not in self._ours and node not in self._shared]
        self._theirs = self._with_shared(theirs)
        turns = sorted({self._turns[node] for node in self._ours})
        groups = {turn: self._with_shared(n for n in self._ours if self._turns[n] == turn) for turn in turns}
        read = {source for group in (self._theirs, *groups.values()) for source in _read_by(group)}
        parts = (
            Part(t, _read_by(nodes), nodes, [n for n in nodes if n in read and n in self._ours])
            for t, nodes in groups.items()
        )
        self.parts = [part for part in parts if part.outputs]

    def joined(self, pieces: Sequence[torch.nn.Module]) -> GraphModule:
        """The whole graph, with a call of each piece in place of its part."""
        graph, copies = Graph(), dict[Node, Node]()
        members = {f"tilewright_{part.turn}": piece for part, piece in zip(self.parts, pieces, strict=True)}
        steps: list[tuple[int, Node | Part]] = [(part.turn, part) for part in self.parts]
        steps += [(self._turns[node] + self._turns[node] % 2, node) for node in self._theirs]
        for turn, step in sorted(steps, key=operator.itemgetter(0)):
            if isinstance(step, Part):
                results = graph.call_module(f"tilewright_{turn}", tuple(copies[node] for node in step.inputs))
                copies.update(
                    (node, graph.call_function(operator.getitem, (results, n))) for n, node in enumerate(step.outputs)
                )
            else:
                copies[step] = graph.node_copy(step, copies.__getitem__)
                if step.op == "get_attr":
                    members[step.target] = operator.attrgetter(step.target)(self._module)
        return GraphModule(members, graph)

    def _with_shared(self, nodes: Iterable[Node]) -> list[Node]:
        """The nodes and the shared ones that they need, in order."""
        found = set(nodes)
        pending = list(found)
        while pending:
            new = [source for source in pending.pop().all_input_nodes if source in self._shared and source not in found]
            found.update(new)
            pending += new
        return sorted(found, key=self._order.__getitem__)


def _read_by(nodes: Sequence[Node]) -> list[Node]:
    own = set(nodes)
    return list(dict.fromkeys(source for node in nodes for source in node.all_input_nodes if source not in own))


def _is_pytorchs(node: Node) -> bool:
    name = operator_name(node.target)
    return node.op == "output" or name in _PYTORCHS or (is_random(node.target) and "attention" not in name)


def _is_free(node: Node) -> bool:
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.is_view or operator_name(node.target) in _FREE
    return not isinstance(node.target, torch._ops.HigherOrderOperator)


def _lacks(node: Node, handled: Container[str]) -> list[str]:
    """Why a node cannot be compiled, as far as that shows without translating it."""
    if node.op != "call_function" or node.target is operator.getitem or _is_pytorchs(node):
        return []
    if operator_name(node.target) not in handled:
        return [label(node)]
    try:
        require_dense(node)
    except UnsupportedError as error:
        return [str(error)]
    devices = {x.device.type for x in examples_around(node) if isinstance(x, torch.Tensor)}
    return [f"tensors on {device}" for device in sorted(devices - {"cpu"})]
