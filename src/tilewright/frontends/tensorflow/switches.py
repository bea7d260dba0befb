"""Rewrites the branches of TensorFlow 1 as If nodes.

There, a Switch sends its data to output 0 if a predicate is false, and to output 1 if it is true. Whatever depends on
the other output does not run, up to a Merge, which passes on whichever of its inputs did. So each edge has *guards*:
the predicates that it depends on, and the value that each must have. A Merge whose inputs disagree on a predicate
ends a branch, and the nodes with that guard are the branch's two arms.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.frontends.tensorflow.dataflow import Edge, Function, TfNode
from tilewright.frontends.tensorflow.frames import MERGES, SWITCHES, passing_data

_FREE_TO_REPEAT = ("Const", "Identity", "IdentityN")  # two branches may share these, after a graph was optimised


class _Guard(NamedTuple):
    predicate: Edge
    value: bool


class _Join(NamedTuple):
    """A Merge at the end of a branch."""

    merge: str
    predicate: Edge
    if_false: Edge
    if_true: Edge


def with_if_nodes(function: Function) -> Function:
    if not any(node.operator in MERGES + SWITCHES for node in function.steps):
        return function
    return replace(function, nodes=_Branches(function).rewritten())


class _Branches:
    def __init__(self, function: Function) -> None:
        self._function = function
        self._guards: dict[str, frozenset[_Guard]] = {}  # of each node
        self._predicates: dict[str, Edge] = {}  # of each Switch
        self._joins: list[_Join] = []
        self._nodes: dict[str, TfNode] = {}  # which the arms share
        for node in function.ordered(with_controls=True):
            self._add(node)

    def rewritten(self) -> dict[str, TfNode]:
        def depth(join: _Join) -> int:
            return len(self._guards[join.merge])

        for _, joins in itertools.groupby(sorted(self._joins, key=depth, reverse=True), depth):  # inner ones first
            for group in self._grouped(joins):
                self._add_if(group)
        return self._nodes

    def _add(self, node: TfNode) -> None:
        self._nodes[node.name] = node
        of_inputs = [self._guards_of(edge) for edge in node.inputs]
        if node.operator in MERGES and of_inputs:
            self._guards[node.name] = frozenset.intersection(*of_inputs)
            self._add_merge(node, of_inputs)
            return
        of_controls = [self._guards.get(name, frozenset()) for name in node.controls]
        self._guards[node.name] = frozenset().union(*of_inputs, *of_controls)
        if node.operator in SWITCHES and len(node.inputs) == 2:
            self._predicates[node.name] = self._origin(node.inputs[1])
            self._nodes[node.name] = passing_data(node)

    def _add_merge(self, merge: TfNode, guards: Sequence[frozenset[_Guard]]) -> None:
        """A Merge of any other form than these stays, and is reported as not supported."""
        if len(guards) == 1:
            self._nodes[merge.name] = replace(merge, operator="Identity")
        elif len(guards) == 2:
            opposed = [guard for guard in guards[0] if _Guard(guard.predicate, not guard.value) in guards[1]]
            if opposed:
                predicate, is_first_true = min(opposed)
                if_false, if_true = reversed(merge.inputs) if is_first_true else merge.inputs
                self._joins.append(_Join(merge.name, predicate, if_false, if_true))

    def _origin(self, edge: Edge) -> Edge:
        while (node := self._function.producer(edge)) is not None and node.operator == "Identity":
            edge = node.inputs[0]
        return edge

    def _guards_of(self, edge: Edge) -> frozenset[_Guard]:
        if edge in self._function.parameters:
            return frozenset()
        if edge.node in self._predicates:
            return self._guards[edge.node] | {_Guard(self._predicates[edge.node], bool(edge.output))}
        return self._guards[edge.node]

    def _arms(self, joins: Sequence[_Join]) -> tuple[list[str], list[Edge]]:
        """Returns the nodes in the arms that end at some Merges, and the edges that they read from outside."""
        inside: dict[str, None] = {}
        outside: dict[Edge, None] = {}
        for value in (False, True):
            guard, seen = _Guard(joins[0].predicate, value), set[str]()
            stack = [join.if_true if value else join.if_false for join in joins]
            while stack:
                if guard not in self._guards_of(edge := stack.pop()):
                    outside[edge] = None
                elif edge.node not in seen:
                    seen.add(edge.node)
                    inside[edge.node] = None
                    stack += self._nodes[edge.node].inputs
        return list(inside), list(outside)

    def _grouped(self, joins: Iterable[_Join]) -> list[list[_Join]]:
        """Returns the Merges of each branch. Those belong together that share work, which must be done only once."""
        leaders: dict[_Join, _Join] = {}
        first_users: dict[tuple[Edge, str], _Join] = {}

        def leader(join: _Join) -> _Join:
            while leaders[join] != join:
                join = leaders[join]
            return join

        for join in joins:
            leaders[join] = join
            for name in self._arms([join])[0]:
                if self._nodes[name].operator not in _FREE_TO_REPEAT:
                    leaders[leader(join)] = leader(first_users.setdefault((join.predicate, name), join))
        groups = defaultdict(list)
        for join in leaders:
            groups[leader(join)].append(join)
        return list(groups.values())

    def _add_if(self, joins: Sequence[_Join]) -> None:
        name, captured = f"<{joins[0].merge}>", tuple(self._arms(joins)[1])
        attributes = {
            "then_branch": Function(captured, self._nodes, tuple(join.if_true for join in joins)),
            "else_branch": Function(captured, self._nodes, tuple(join.if_false for join in joins)),
        }
        self._nodes[name] = TfNode(name, "If", (joins[0].predicate, *captured), attributes, is_stateful=True)
        self._guards[name] = self._guards[joins[0].merge]
        for position, join in enumerate(joins):
            self._nodes[join.merge] = TfNode(join.merge, "Identity", (Edge(name, position),))
