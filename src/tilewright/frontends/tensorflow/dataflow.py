"""A TensorFlow graph as plain data, and the order in which its nodes can be translated."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ModelError

MAX_NESTING = 64  # of functions, branches and loops
TOO_DEEP = f"functions, branches and loops are nested more than {MAX_NESTING} deep"


class Edge(NamedTuple):
    """One output of a node."""

    node: str
    output: int = 0

    @staticmethod
    def parse(text: str) -> Edge:
        """Reads "node" or "node:1"."""
        node, _, output = text.rpartition(":")
        return Edge(node, int(output)) if node and output.isdecimal() else Edge(text)

    def __str__(self) -> str:
        return f"{self.node}:{self.output}" if self.output else self.node


@dataclass(frozen=True, eq=False)
class TfNode:
    """Attributes are numbers, text, lists, arrays, the names of types, and `Function`s.

    Those that only repeat the types or the number of the inputs are left out, and defaults are filled in.
    """

    name: str
    operator: str
    inputs: tuple[Edge, ...] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    controls: tuple[str, ...] = ()  # the nodes that must run first
    output_types: tuple[str, ...] = ()
    is_stateful: bool = False  # so that it may give other values for the same inputs
    proto: Any = None  # the NodeDef that it was read from
    kept_outputs: tuple[int, ...] | None = None  # of a branch or loop that has lost some: the numbers of those left

    @property
    def functions(self) -> list[Function]:
        items = (item for value in self.attributes.values() for item in (value if type(value) is list else [value]))
        return [item for item in items if isinstance(item, Function)]

    @property
    def stored(self) -> np.ndarray | None:
        """The value of a constant."""
        value = self.attributes.get("value") if self.operator == "Const" else None
        return value if isinstance(value, np.ndarray) else None

    @property
    def is_weight(self) -> bool:
        """Whether it holds floats that a user may replace or differentiate by. A scalar counts as a setting."""
        return (
            self.stored is not None
            and self.stored.ndim > 0
            and self.stored.size > 0
            and "float" in self.stored.dtype.name
        )

    def unsupported(self, attributes: Iterable[str]) -> str:
        """Returns the message that refuses some of its attributes."""
        settings = [f"{name}={self.attributes[name]!r:.60}" for name in sorted(attributes)]
        return f"these attributes are not supported: {', '.join(settings)}"


def constant_node(name: str, value: np.ndarray, type_name: str) -> TfNode:
    return TfNode(name, "Const", attributes={"value": value, "dtype": type_name}, output_types=(type_name,))


@dataclass(frozen=True, eq=False)
class Function:
    """The part of some nodes that lies between parameters and results. A parameter hides whatever computes it."""

    parameters: tuple[Edge, ...]
    nodes: Mapping[str, TfNode]
    results: tuple[Edge, ...]

    @functools.cached_property
    def steps(self) -> list[TfNode]:
        """The nodes that the results need, each after those that it reads."""
        return self.ordered(with_controls=False)

    @property
    def edges_read(self) -> list[Edge]:
        """The inputs of the steps, and the results. An edge is listed once for each use."""
        return [*(edge for node in self.steps for edge in node.inputs), *self.results]

    def producer(self, edge: Edge) -> TfNode | None:
        return None if edge in self.parameters else self.nodes.get(edge.node)

    def ordered(self, *, with_controls: bool) -> list[TfNode]:
        parameters = set(self.parameters)
        hidden = {edge.node for edge in parameters}

        def needs(node: TfNode) -> Iterator[str]:
            yield from (edge.node for edge in node.inputs if edge not in parameters)
            if with_controls:
                yield from (name for name in node.controls if name in self.nodes and name not in hidden)

        finished: dict[str, TfNode] = {}
        started: set[str] = set()
        stack: list[tuple[TfNode | None, Iterator[str]]] = [(None, needs(TfNode("", "", self.results)))]
        while stack:
            node, remaining = stack[-1]
            name = next((name for name in remaining if name not in finished), None)
            if name is None:
                stack.pop()
                if node is not None:
                    finished[node.name] = node
            elif name in started:
                raise ModelError(f"the graph has a cycle through the node {name!r}")
            elif name not in self.nodes:
                raise ModelError(f"a node reads {name!r}, which the graph lacks")
            else:
                started.add(name)
                stack.append((self.nodes[name], needs(self.nodes[name])))
        return list(finished.values())
