"""Pickles things that hold programs, and users' functions.

Left to itself, pickle would recurse along a graph until the stack ran out. It would also keep each node's serial
number, which means nothing in another process. So a program's nodes go first, in running order, and are made anew.
"""

from __future__ import annotations

import io
import operator
from collections.abc import Sequence
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from tilewright.ir.expr import Expr, walk
from tilewright.ir.graph import Definition, Graph, Node, Origin, Tensor
from tilewright.ir.program import Program


def dumps(value: object) -> bytes:
    """Returns bytes for `pickle.loads`."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        match value:
            case Program():
                nodes = _all_nodes(value)
                expressions = walk(*(e for node in nodes for e in node.definition.uses if isinstance(e, Expr)))
                return _program, (list(expressions), nodes, vars(value))
            case Node():
                return _node, (value.definition, value.inputs, value.origins, [t.contents for t in value.outputs])
            case Tensor():
                return _output, (value.node, operator.indexOf(value.node.outputs, value))
        return super().reducer_override(value)


def _all_nodes(program: Program) -> list[Node]:
    """Returns every node that the program refers to, each after those that it reads or contains."""
    found: set[Node] = set()
    stack = [
        *_nodes_of(program.graph),
        *(tensor.node for tensor in (*program.names, *program.weights, *program.reduce_axes)),
    ]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack += [tensor.node for tensor in node.inputs]
            for region in node.definition.regions:
                stack += _nodes_of(region)
    return sorted(found, key=lambda node: node.serial)


def _nodes_of(graph: Graph) -> list[Node]:
    return [*(tensor.node for tensor in graph.inputs), *graph.nodes]


def _program(expressions: Sequence[Expr], nodes: Sequence[Node], fields: dict[str, Any]) -> Program:
    """The first two arguments only make pickle meet each part before those that use it."""
    return Program(**fields)


def _node(
    definition: Definition,
    inputs: Sequence[Tensor],
    origins: tuple[Origin, ...],
    contents: Sequence[tuple[Expr, ...] | None],
) -> Node:
    node = Node(definition, inputs, origins)
    for tensor, known in zip(node.outputs, contents, strict=True):
        tensor.contents = known
    return node


def _output(node: Node, position: int) -> Tensor:
    return node.outputs[position]
