"""The distinct kernels of a graph. Each is scheduled and compiled once, however many nodes use it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from tilewright.ir.cost import operations
from tilewright.ir.definitions import Routine, Scan, Scatter
from tilewright.ir.expr import ZERO, Expr
from tilewright.ir.graph import Definition, Graph, Node
from tilewright.ir.kernel import Kernel, SizeParameters, ordered_kernel
from tilewright.ir.panels import few_rows_condition, with_one_formula
from tilewright.ir.rewrite import substitute
from tilewright.schedule.cpu.few_rows import MAX_FEW_ROWS, few_rows_version
from tilewright.target import Target

Launchable = Kernel | Routine | Scan | Scatter


@dataclass(eq=False)
class LibraryEntry:
    name: str
    definition: Kernel | Routine  # with parameters for its dynamic sizes, so that it does not depend on their names
    nodes: list[Node] = field(default_factory=list)  # that use it


@dataclass(frozen=True)
class KernelUse:
    entry: LibraryEntry
    arguments: Mapping[Expr, Expr]  # the graph's size for each of the entry's parameters
    # A condition on the graph's sizes, and the version to use if it holds.
    few_rows: tuple[Expr, KernelUse] | None = None

    @property
    def versions(self) -> list[KernelUse]:
        return [self] if self.few_rows is None else [self, self.few_rows[1]]


class Library:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._has_versions = target.gpu is None
        self._entries: dict[Kernel | Routine, LibraryEntry] = {}
        self.uses: dict[Definition, KernelUse] = {}
        for node in _all_nodes(graph):
            if isinstance(node.definition, Launchable):
                for use in self._use_of(node.definition).versions:
                    use.entry.nodes.append(node)

    @property
    def entries(self) -> list[LibraryEntry]:
        """In order of first use."""
        return list(self._entries.values())

    def _use_of(self, definition: Launchable) -> KernelUse:
        if (use := self.uses.get(definition)) is None:
            parameters = SizeParameters()
            plain = ordered_kernel(definition) if isinstance(definition, Scan | Scatter) else definition
            general = parameters.kernel(plain) if isinstance(plain, Kernel) else parameters.routine(plain)
            use = self.uses[definition] = self._with_versions(general, parameters.arguments)
        return use

    def _with_versions(self, definition: Kernel | Routine, arguments: Mapping[Expr, Expr]) -> KernelUse:
        if not isinstance(definition, Kernel):
            return KernelUse(self._entry_for(definition), arguments)
        if (condition := few_rows_condition(definition)) is None:
            return KernelUse(self._entry_for(definition), arguments, self._few_rows(definition, arguments))
        many, few = (self._entry_for(with_one_formula(definition, for_few_rows=flag)) for flag in (False, True))
        return KernelUse(many, arguments, (substitute(condition, arguments), KernelUse(few, arguments)))

    def _entry_for(self, definition: Kernel | Routine) -> LibraryEntry:
        return self._entries.setdefault(definition, LibraryEntry(f"kernel{len(self._entries)}", definition))

    def _few_rows(self, kernel: Kernel, arguments: Mapping[Expr, Expr]) -> tuple[Expr, KernelUse] | None:
        version = few_rows_version(kernel) if self._has_versions else None
        if version is None:
            return None
        renamed = {version.parameter if name is version.rows else name: size for name, size in arguments.items()}
        return arguments[version.rows] <= MAX_FEW_ROWS, KernelUse(self._entry_for(version.kernel), renamed)


def flops_of(kernel: Kernel) -> Expr:
    return sum((operations(compute) for _, compute in kernel.stages), ZERO)


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for region in node.definition.regions:
            yield from _all_nodes(region)
