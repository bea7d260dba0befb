"""The distinct kernels of a graph. Each is scheduled and compiled once, however many nodes use it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tilewright.codegen.kernels import scatter_routine
from tilewright.ir.cost import operations
from tilewright.ir.definitions import Routine, Scatter
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Definition, Graph, Node
from tilewright.ir.kernel import Kernel, SizeParameters

Launchable = Kernel | Routine | Scatter


@dataclass(eq=False)
class LibraryEntry:
    name: str
    definition: Kernel | Routine  # with parameters for its dynamic sizes, so that it does not depend on their names
    updates: bool  # whether its result holds values from the start, as a scatter's does
    nodes: list[Node] = field(default_factory=list)  # that use it


class KernelUse(NamedTuple):
    entry: LibraryEntry
    arguments: Mapping[Expr, Expr]  # the graph's size for each of the entry's parameters


class Library:
    def __init__(self, graph: Graph) -> None:
        self._entries: dict[tuple[Kernel | Routine, bool], LibraryEntry] = {}
        self.uses: dict[Definition, KernelUse] = {}
        for node in _all_nodes(graph):
            if isinstance(node.definition, Launchable):
                self._use_of(node.definition).entry.nodes.append(node)

    @property
    def entries(self) -> list[LibraryEntry]:
        """In order of first use."""
        return list(self._entries.values())

    def _use_of(self, definition: Launchable) -> KernelUse:
        if (use := self.uses.get(definition)) is None:
            parameters = SizeParameters()
            plain = scatter_routine(definition) if isinstance(definition, Scatter) else definition
            general = parameters.kernel(plain) if isinstance(plain, Kernel) else parameters.routine(plain)
            new = LibraryEntry(f"kernel{len(self._entries)}", general, updates=isinstance(definition, Scatter))
            entry = self._entries.setdefault((general, new.updates), new)
            use = self.uses[definition] = KernelUse(entry, parameters.arguments)
        return use


def flops_of(kernel: Kernel) -> Expr:
    return sum((operations(compute) for _, compute in kernel.stages), ZERO)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in node.definition.regions:
            yield from _all_nodes(region)
