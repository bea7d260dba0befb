"""Reduces a graph to the nodes that compute its results, inside its branches and loops too.

Identities go, and so do the values that a loop carries in vain, such as those kept for its gradient. Control edges go
as well. They order effects, and a graph whose variables change has been refused by then, so only assertions are lost.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tilewright.errors import ModelError, UnsupportedError
from tilewright.frontends.tensorflow.dataflow import MAX_NESTING, TOO_DEEP, Edge, Function, TfNode
from tilewright.frontends.tensorflow.dilations import with_dilated_convolutions
from tilewright.frontends.tensorflow.switches import with_if_nodes

IFS = ("If", "StatelessIf")
CASES = ("Case", "StatelessCase")
WHILES = ("While", "StatelessWhile")
# Output n of each is its input n, and it may have these attributes. A variable's handle stands for its value.
_PASSING_ON = {
    "Identity": (),
    "IdentityN": (),
    "RefIdentity": (),
    "Snapshot": (),
    "ReadVariableOp": ("dtype",),
    "PlaceholderWithDefault": ("shape",),
}


def pruned(function: Function) -> Function:
    return _Pruner().function(function, range(len(function.results)))


class _Pruner:
    def __init__(self) -> None:
        self._done: dict[tuple[Function, tuple[int, ...]], Function] = {}
        self._depth = 0

    def function(self, function: Function, wanted: Collection[int]) -> Function:
        """Returns the function with only some of its results, but with all of its parameters."""
        key = function, tuple(sorted(wanted))
        if key not in self._done:
            if max(wanted, default=-1) >= len(function.results):
                raise ModelError(f"result {max(wanted)} of a function is read, but it has {len(function.results)}")
            if self._depth >= MAX_NESTING:
                raise UnsupportedError(TOO_DEEP)
            self._depth += 1
            narrowed = replace(function, results=tuple(function.results[n] for n in key[1]))
            self._done[key] = self._needed(with_dilated_convolutions(_without_identities(with_if_nodes(narrowed))))
            self._depth -= 1
        return self._done[key]

    def _needed(self, function: Function) -> Function:
        read: dict[str, set[int]] = defaultdict(set)

        def note(edges: Sequence[Edge]) -> None:
            for edge in edges:
                if edge not in function.parameters:
                    read[edge.node].add(edge.output)

        note(function.results)
        nodes = {}
        for node in reversed(function.steps):
            if node.name not in read:
                continue
            if node.kept_outputs is None and node.operator in IFS + CASES:
                node = self._branch(_decided(node, function), read[node.name])
            elif node.kept_outputs is None and node.operator in WHILES:
                node = self._loop(node, read[node.name])
            note(node.inputs)
            nodes[node.name] = node
        return replace(function, nodes=nodes)

    def _branch(self, node: TfNode, wanted: Collection[int]) -> TfNode:
        _require_parameters(node, len(node.inputs) - 1)
        arms = {arm: self.function(arm, wanted) for arm in node.functions}
        used = sorted({position for arm in arms.values() for position in _parameters_read(arm)})
        inputs = (node.inputs[0], *(node.inputs[1 + position] for position in used))
        return _with_functions(replace(node, inputs=inputs, kept_outputs=tuple(sorted(wanted))), arms, used)

    def _loop(self, node: TfNode, wanted: Collection[int]) -> TfNode:
        _require_parameters(node, len(node.inputs))
        test, body = node.attributes["cond"], node.attributes["body"]
        live = {*wanted, *_parameters_read(self.function(test, [0]))}
        while more := _parameters_read(self.function(body, live)) - live:
            live |= more
        kept = sorted(live)
        node = replace(node, inputs=tuple(node.inputs[position] for position in kept), kept_outputs=tuple(kept))
        return _with_functions(node, {test: self.function(test, [0]), body: self.function(body, live)}, kept)


def _without_identities(function: Function) -> Function:
    origins: dict[Edge, Edge] = {edge: edge for edge in function.parameters}
    nodes = {}
    for node in function.steps:
        inputs = tuple(origins.get(edge, edge) for edge in node.inputs)
        if node.operator in _PASSING_ON:
            if unknown := node.attributes.keys() - set(_PASSING_ON[node.operator]):
                raise UnsupportedError(f"{node.operator} node {node.name!r}: {node.unsupported(unknown)}")
            for output, origin in enumerate(inputs):
                origins.setdefault(Edge(node.name, output), origin)
        nodes[node.name] = replace(node, inputs=inputs, controls=())
    return Function(function.parameters, nodes, tuple(origins.get(edge, edge) for edge in function.results))


def _decided(branch: TfNode, function: Function) -> TfNode:
    """Returns an If without the arm that a constant rules out, which may hold operators that only training needs."""
    predicate = function.producer(branch.inputs[0]) if branch.operator in IFS else None
    if predicate is None or predicate.stored is None or predicate.stored.shape:
        return branch
    taken = branch.attributes["then_branch" if predicate.stored else "else_branch"]
    return replace(branch, attributes={**branch.attributes, "then_branch": taken, "else_branch": taken})


def _require_parameters(node: TfNode, count: int) -> None:
    if not node.functions or any(len(function.parameters) != count for function in node.functions):
        raise ModelError(f"the functions of {node.name!r} must take its {count} arguments")


def _parameters_read(function: Function) -> set[int]:
    read = set(function.edges_read)
    return {position for position, edge in enumerate(function.parameters) if edge in read}


def _with_functions(node: TfNode, new: dict[Function, Function], parameters: Sequence[int]) -> TfNode:
    """Returns the node with new functions, which keep only the parameters at some positions."""

    def renewed(value: object) -> object:
        if isinstance(value, Function):
            return replace(new[value], parameters=tuple(value.parameters[position] for position in parameters))
        return list(map(renewed, value)) if isinstance(value, list) else value

    return replace(node, attributes={name: renewed(value) for name, value in node.attributes.items()})
